import io
import struct
import zlib

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image

from vitforge.data import decoding
from vitforge.data.decoding import decode
from vitforge.errors import ImageError


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_png_suite_equals_libpng(sample_data):
    paths = sorted((sample_data / "awkward" / "pngsuite").glob("*.png"))
    assert len(paths) == 10
    for path in paths:
        theirs = torchvision.io.decode_image(str(path), "RGB")[:3].permute(1, 2, 0)
        expected = theirs.numpy() >> (8 if theirs.dtype == torch.uint16 else 0)
        assert np.array_equal(decode(path), expected), path.name


def test_one_picture_in_three_orientations(sample_data):
    upright, *turned = (
        np.array(decode(p), float) for p in sorted((sample_data / "awkward" / "exif").glob("*.jpg"))
    )
    assert len(turned) == 2
    # They differ by JPEG noise, and by the orientation's number drawn in the middle.
    assert all(np.abs(picture - upright).mean() < 4 for picture in turned)


def test_heic_from_a_phone_is_turned_once():
    import pillow_heif

    pixels = np.zeros((64, 128, 3), np.uint8)
    pixels[:, :64] = 220
    (exif := Image.Exif())[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(
        stream := io.BytesIO(), exif=exif.tobytes()
    )
    np.testing.assert_allclose(
        np.array(decode(stream.getvalue()))[[10, 110], 32, 0], [220, 0], atol=4
    )


def test_png_named_jpeg_and_one_bit_images(tmp_path):
    Image.new("1", (4, 4), 1).save(tmp_path / "a.JPEG", "PNG")
    assert np.array(decode(tmp_path / "a.JPEG")).min() == 255


def test_alpha_is_dropped_and_its_colour_kept():
    assert decode(Image.new("RGBA", (2, 2), (10, 20, 30, 0))).getpixel((0, 0)) == (10, 20, 30)


def png_claiming(width, height):
    Image.new("L", (1, 1)).save(stream := io.BytesIO(), "PNG")
    data = bytearray(stream.getvalue())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def test_limits_are_read_from_the_header_and_admit_200_megapixels(monkeypatch):
    with pytest.raises(ImageError, match="limit is 256,000,000 pixels"):
        decode(png_claiming(60_000, 60_000))
    Image.new("L", (16_320, 12_240), 77).save(stream := io.BytesIO(), "JPEG")
    assert decode(stream.getvalue()).getpixel((16_319, 12_239)) == (77, 77, 77)
    with pytest.raises(ImageError, match="16320x12240, and the limit is 1,000 pixels"):
        decode(stream.getvalue(), 1000)
    monkeypatch.setattr(decoding, "MAX_BYTES", 1000)
    with pytest.raises(ImageError, match="limit is 1,000"):
        decode(stream.getvalue())

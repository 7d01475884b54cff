"""Deep samples, transparency, and files that are mistyped or damaged."""

import io
import random
import struct
import zlib
from contextlib import closing, suppress

import msgspec
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageDraw

from vitforge.data.decode_pool import DecodePool
from vitforge.data.decoding import decode
from vitforge.data.preprocess import Preprocess
from vitforge.errors import ImageError, InputError, TooLargeError

TONES = [0, 64, 128, 255]
TWELVE_BIT = np.uint16([[0, 1024, 2048, 4095]])
BYTE, TEXT, SHORT, RATIONAL = 1, 2, 3, 5


def saved(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def directory(entries, order="<", data=b""):
    """A TIFF structure, which EXIF also is. Entries are tag: (type, count, up to four bytes)."""
    start = b"II*\0" if order == "<" else b"MM\0*"
    start += struct.pack(order + "I", 8 + len(data)) + data + struct.pack(order + "H", len(entries))
    fields = (struct.pack(order + "HHI4s", tag, *entries[tag]) for tag in sorted(entries))
    return start + b"".join(fields) + bytes(4)


def tiff(samples, bits, order="<", white_is_zero=False, deflate=False, more=None):
    if bits == 12:
        data = int("".join(f"{x:012b}" for x in samples.flat), 2).to_bytes(
            samples.size * 3 // 2, "big"
        )
    else:
        data = samples.astype(order + "u2").tobytes()
    data, is_colour = zlib.compress(data) if deflate else data, samples.ndim == 3
    tags = {256: samples.shape[1], 257: 1, 258: bits, 259: 8 if deflate else 1, 273: 8}
    tags |= {262: 2 if is_colour else int(not white_is_zero), 277: 3 if is_colour else 1}
    tags |= {278: 1, 279: len(data)}
    entries = {tag: (SHORT, 1, struct.pack(order + "H", value)) for tag, value in tags.items()}
    return directory(entries | (more or {}), order, data)


def png(width, height, bits, colour_type, rows):
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each))
        for each in chunks
    )


def sixteen_bit_files(grey):
    colour, solid = np.dstack([grey] * 3), np.full_like(grey, 65535)
    layouts = {0: grey, 2: colour, 4: np.dstack([grey, solid]), 6: np.dstack([colour, solid])}
    for colour_type, samples in layouts.items():
        yield png(4, 1, 16, colour_type, b"\0" + samples.astype(">u2").tobytes())
    for order in "<>":
        for deflate in (False, True):
            yield from (tiff(samples, 16, order, deflate=deflate) for samples in (grey, colour))
    yield b"P5 4 1 65535 " + grey.astype(">u2").tobytes()
    yield b"P6 4 1 65535 " + colour.astype(">u2").tobytes()
    yield b"P3 4 1 65535 " + " ".join(map(str, colour.flat)).encode() + b"\n"


def tones(source, **settings):
    pixels = np.array(decode(source, **settings))
    assert (pixels == pixels[..., :1]).all()
    return pixels[0, :, 0].tolist()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("deflate", [False, True])
def test_grey_tiff_is_scaled_by_its_depth_and_upright(order, bits, deflate):
    samples = TWELVE_BIT << (bits - 12)
    assert tones(tiff(samples, bits, order, deflate=deflate)) == TONES
    assert tones(tiff(samples, bits, order, True, deflate)) == [255 - tone for tone in TONES]


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_fewer_bits_in_a_sixteen_bit_file_need_the_depth(bits):
    for data in sixteen_bit_files(TWELVE_BIT << 4 >> (16 - bits)):
        with pytest.raises(ImageError, match=r"reach only .* --bit-depth"):
            decode(data)
        assert tones(data, bit_depth=bits) == TONES
        assert tones(data, bit_depth=16) == [tone >> (16 - bits) for tone in TONES]


def test_full_range_needs_no_depth_and_does_not_wrap_under_one():
    for data in sixteen_bit_files(TWELVE_BIT << 4):
        assert tones(data) == TONES
        with pytest.raises(ImageError, match="12 bits cannot hold"):
            decode(data, bit_depth=12)


def test_declared_depth_outranks_the_setting():
    assert tones(tiff(TWELVE_BIT, 12), bit_depth=10) == TONES
    assert tones(b"P5 4 1 4095 " + TWELVE_BIT.astype(">u2").tobytes(), bit_depth=10) == TONES


def test_sixteen_bit_planes_are_refused_not_garbled():
    data = tiff(np.dstack([TWELVE_BIT << 4] * 3), 16, more={284: (SHORT, 1, b"\2")})
    with pytest.raises(ImageError, match="separate planes"):
        decode(data)


def ink(colour, under):
    picture = Image.new("RGBA", (40, 40), (*under, 0))
    ImageDraw.Draw(picture).line([0, 20, 40, 20], (*colour, 255), 3)
    return picture


def test_ink_on_transparency_needs_a_background():
    black, with_stamp = ink((0, 0, 0), (0, 0, 0)), ink((9, 9, 20), (0, 0, 0))
    with_stamp.putpixel((3, 3), (255, 0, 0, 255))
    files = (saved(black), saved(black.convert("LA")), saved(black.quantize()), saved(with_stamp))
    for source in (*files, saved(black, "WEBP", lossless=True), black):
        with pytest.raises(ImageError, match="--background"):
            decode(source)
        on_white = np.array(decode(source, background="white"))
        assert (on_white[10] == 255).all() and on_white[20].max() <= 20
        assert np.array(decode(source, background="stored"))[10].max() == 0
    with pytest.raises(ImageError, match="--background"):
        decode(ink((255, 255, 255), (255, 255, 255)))


def test_picture_that_survives_without_alpha_keeps_its_stored_colours():
    pixels = np.array(decode(saved(ink((200, 0, 0), (0, 0, 0)))))
    assert pixels[[10, 20], 0].tolist() == [[0, 0, 0], [200, 0, 0]]


def test_recipe_carries_the_settings_to_every_decoder():
    old = msgspec.json.decode('{"size": [32, 32], "resize": [32, 32]}', type=Preprocess)
    assert (old.bit_depth, old.background) == (None, None)
    recipe = Preprocess((32, 32), (32, 32), bit_depth=12, background="#808080")
    clear, deep = Image.new("RGBA", (4, 4)), Image.fromarray(np.full((4, 4), 2048, np.uint16))
    with closing(DecodePool(recipe)) as pool:
        for data in (saved(clear), saved(deep)):
            assert (recipe(data) == 128).all() and (pool.pixels(data) == 128).all()
    for wrong in ({"bit_depth": 7}, {"background": "whitish"}):
        with pytest.raises(InputError, match="such as"):
            Preprocess((32, 32), (32, 32), **wrong)


MISTYPED = [
    {0x011A: (TEXT, 3, b"72")},
    {0x011A: (TEXT, 2, b"7")},
    {0x011A: (BYTE, 1, b"H")},
    {0x010F: (RATIONAL, 1, struct.pack("<I", 8))},
    {0x0213: (TEXT, 2, b"x")},
    {0x8769: (TEXT, 2, b"x")},
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("tag", MISTYPED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_mistyped_exif_does_not_stop_the_picture_being_turned(tag, format):
    exif = b"Exif\0\0" + directory({0x0112: (SHORT, 1, b"\6"), 0x0128: (SHORT, 1, b"\2")} | tag)
    pixels = np.zeros((16, 32), np.uint8)
    pixels[:, :16] = 200
    picture = decode(saved(Image.fromarray(pixels), format, exif=exif))
    np.testing.assert_allclose(np.array(picture)[[4, 28], 8, 0], [200, 0], atol=4)
    assert decode(picture).size == (16, 32)


def test_unreadable_exif_and_a_tiffs_resolution_are_passed_over():
    assert tones(saved(Image.fromarray(np.uint8([TONES])), exif=b"Exif\0\0nonsense")) == TONES
    more = {282: (TEXT, 3, b"72"), 283: (TEXT, 3, b"72"), 296: (SHORT, 1, b"\3")}
    assert tones(tiff(TWELVE_BIT, 12, more=more)) == TONES


def heic(picture):
    pillow_heif.from_pillow(picture).save(stream := io.BytesIO())
    return stream.getvalue()


def test_avif_and_heic_under_their_shared_brand():
    picture = Image.new("RGB", (64, 64), (204, 51, 0))
    for data in (saved(picture, "AVIF"), heic(picture)):
        found = decode(data[:8] + b"mif1" + data[12:]).getpixel((8, 8))
        np.testing.assert_allclose(found, (204, 51, 0), atol=4)


@pytest.mark.parametrize("size", [(1, 250_000_000), (250_000_000, 1), (2, 1_000_001)])
def test_thin_picture_is_refused_from_its_header(size):
    with pytest.raises(TooLargeError, match="1,000,000 a side"):
        decode(png(*size, 8, 0, b""))


@pytest.mark.filterwarnings("ignore")
def test_mutated_files_give_pixels_or_an_image_error():
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, 4), np.uint8)
    clear, solid = Image.fromarray(noise), Image.fromarray(noise[..., :3])
    exif = b"Exif\0\0" + directory({0x0112: (SHORT, 1, b"\6")} | MISTYPED[3])
    originals = [
        *(saved(solid, format, exif=exif) for format in ("JPEG", "PNG", "WEBP")),
        *(saved(clear, format) for format in ("PNG", "WEBP", "AVIF", "TIFF", "GIF")),
        *(saved(solid, format) for format in ("BMP", "PPM")),
        *(saved(solid, "TIFF", compression="tiff_lzw"), heic(solid), tiff(TWELVE_BIT, 12)),
        *sixteen_bit_files(TWELVE_BIT << 4),
    ]
    recipe, draw, decoded = Preprocess((32, 32), (32, 32)), random.Random(0), 0
    for original in originals * 60:
        data = bytearray(original)
        for _ in range(draw.randint(1, 4)):
            # Most changes go near the start, where the headers are.
            at = draw.randrange(min(len(data), draw.choice([40, 200, len(data)])))
            data[at : at + draw.choice([1, 1, 1, 0, 9])] = [
                draw.choice([0, 255, draw.randrange(256)])
            ]
        with suppress(ImageError):
            pixels = recipe(bytes(data[: draw.choice([None] * 9 + [at])]), max_pixels=1_000_000)
            assert (pixels.shape, pixels.dtype) == ((32, 32, 3), np.uint8)
            decoded += 1
    assert 100 < decoded < len(originals) * 60

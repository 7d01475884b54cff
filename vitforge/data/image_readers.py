"""Choose the Pillow reader for a file's bytes, and open its header.

Image.open is passed over because its pixel limit, which is below a 200-megapixel phone's, can be
raised only for the whole process.
"""

import io
import struct

from PIL import Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

# Named so that Pillow never reaches a decoder that starts another program, as EPS does.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1


def open_image(data: bytes) -> Image.Image:
    """The image, not yet decoded."""
    Image.init()
    if data[4:8] == b"ftyp":
        # AVIF and HEIC share a container, whose first box lists the formats that it conforms to.
        brands = data[8 : min(int.from_bytes(data[:4], "big"), 256)]
        if b"avif" in brands or b"avis" in brands:
            return Image.OPEN["AVIF"][0](io.BytesIO(data), "")
        from pillow_heif import HeifImageFile

        return HeifImageFile(io.BytesIO(data), "")
    for name in FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader and accepts and accepts(data[:16]) is True:
            if name == "JPEG":
                return _open_jpeg(data)
            return (_Tiff if name == "TIFF" else reader)(io.BytesIO(data), "")
    raise UnidentifiedImageError


def _open_jpeg(data: bytes) -> Image.Image:
    stream = io.BytesIO(data)
    try:
        return JpegImagePlugin.jpeg_factory(stream, "")
    except SyntaxError:
        return _JpegWithoutResolution(io.BytesIO(data), "")
    except Image.DecompressionBombError:
        return _open_large_jpeg(data, frame_end=stream.tell())


def _open_large_jpeg(data: bytes, frame_end: int) -> Image.Image:
    """Pillow 13.1 applies its pixel limit as soon as it has read a JPEG's frame header.

    So it is shown a header of one row, and then given the real size and bytes. That header holds
    its own length (2 bytes), the sample depth (1), height (2), width (2), and n channels (1 + 3n).
    """
    lengths = (8 + 3 * channels for channels in (1, 3, 4))
    length = next(n for n in lengths if data.startswith(n.to_bytes(2, "big"), frame_end - n))
    height, width = struct.unpack_from(">HH", data, at := frame_end - length + 3)
    image = _JpegWithoutResolution(io.BytesIO(data[:at] + b"\0\1" + data[at + 2 :]), "")
    image._size, image.fp = (width, height), io.BytesIO(data)
    return image


class _JpegWithoutResolution(JpegImagePlugin.JpegImageFile):
    """For a JPEG that Pillow refuses only because its EXIF resolution has the wrong type."""

    def _read_dpi_from_exif(self) -> None:
        """The resolution has no bearing on the pixels, so it is left unread."""


class _Tiff(TiffImagePlugin.TiffImageFile):
    """Also opens a TIFF with a mistyped resolution, and every 12- and 16-bit grey one."""

    def _setup(self) -> None:
        tags = self.tag_v2
        for tag in (Tag.XResolution, Tag.YResolution):
            tags.pop(tag, None)
        bits, shades = tags.get(Tag.BitsPerSample), tags.get(Tag.PhotometricInterpretation)
        if bits not in ((12,), (16,)) or shades not in (WHITE_IS_ZERO, _BLACK_IS_ZERO):
            super()._setup()
            return
        # Pillow's table of layouts lists only some of these, though their samples unpack alike.
        # It is shown one that it lists, and bit_depth.py inverts the shades where needed.
        byte_order = tags._prefix
        tags[Tag.PhotometricInterpretation] = _BLACK_IS_ZERO
        tags._prefix = TiffImagePlugin.II if bits == (12,) else byte_order
        super()._setup()
        tags[Tag.PhotometricInterpretation], tags._prefix = shades, byte_order

"""Turn an image file, its bytes or an in-memory picture into upright 8-bit RGB."""

import io
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from vitforge.errors import ImageError, ReadError, TooLargeError


class Encoded(NamedTuple):
    """A file's bytes, and what messages call it."""

    name: str
    data: bytes


UNNAMED = "The input"
ImageInput = str | os.PathLike[str] | bytes | Encoded | Image.Image | NDArray[np.uint8]

# Named so that Pillow never reaches a decoder that starts another program, as EPS does.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
MAX_PIXELS, MAX_BYTES = 256_000_000, 1 << 30
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error),
    *(KeyError, TypeError, ZeroDivisionError, Image.DecompressionBombError),
)
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif"}
    | {".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".pbm"}
)


def encoded(source: ImageInput) -> ImageInput:
    """A path or bytes as Encoded. A picture that is already in memory stays as it is."""
    if isinstance(source, bytes):
        return Encoded(UNNAMED, source)
    return read_file(source, os.fspath(source)) if isinstance(source, str | os.PathLike) else source


def read_file(path: str | os.PathLike[str], name: str) -> Encoded:
    try:
        with open(path, "rb") as file:
            check_size(name, size := os.fstat(file.fileno()).st_size)
            return Encoded(name, file.read(size))
    except OSError as error:
        raise ReadError(f"{name} cannot be read: {error.strerror}.") from error


def decode(source: ImageInput, max_pixels: int = MAX_PIXELS) -> Image.Image:
    """Alpha is dropped and the stored colours are kept, as in the pipelines that train models."""
    source = encoded(source)
    with _explained(source.name if isinstance(source, Encoded) else UNNAMED):
        if isinstance(source, Image.Image):
            return _to_rgb(ImageOps.exif_transpose(source))
        if isinstance(source, np.ndarray):
            return _from_array(source)
        if not isinstance(source, Encoded):
            raise ValueError(f"a {type(source).__name__} is not a path, bytes, image or array")
        image = read_header(source, max_pixels)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def read_header(source: Encoded, max_pixels: int) -> Image.Image:
    """The image, held to our limits but not yet decoded.

    Image.open is passed over because its pixel limit, which is below a 200-megapixel phone's, can
    be raised only for the whole process.
    """
    check_size(source.name, len(source.data))
    with _explained(source.name):
        image = _reader_for(source.data[:16])(io.BytesIO(source.data), "")
    if image.width * image.height > max_pixels:
        raise TooLargeError(
            f"{source.name} is {image.width}x{image.height}, and the limit is {max_pixels:,} "
            "pixels. Scale it down."
        )
    return image


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise TooLargeError(
            f"{name} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Scale it down."
        )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except UnidentifiedImageError as error:
        raise ImageError(
            f"{name} is not an image in one of {', '.join(FORMATS)} or HEIC."
        ) from error
    except _DECODING_ERRORS as error:
        raise ImageError(f"{name} cannot be decoded: {str(error).strip()}") from error


def _reader_for(prefix: bytes) -> Callable[[BinaryIO, str], Image.Image]:
    Image.init()
    if prefix[4:8] == b"ftyp" and prefix[8:11] != b"avi":
        from pillow_heif import HeifImageFile

        return HeifImageFile
    for reader, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(prefix) is True:
            return reader
    raise UnidentifiedImageError


def _from_array(pixels: NDArray[Any]) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"an array must be uint8 RGB [H, W, 3], not {pixels.dtype} {pixels.shape}")
    return Image.fromarray(pixels)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        # Pillow's own conversion clips at 255, which turns nearly every 16-bit picture white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit samples have no fixed range. Save it with 8 or 16 bits")
    elif image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a transparent palette draws a warning
    return image if image.mode == "RGB" else image.convert("RGB")

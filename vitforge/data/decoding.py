"""Turn an image file, its bytes or an in-memory picture into upright 8-bit RGB."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from vitforge.data.bit_depth import load_eight_bit
from vitforge.data.image_readers import FORMATS, open_image
from vitforge.data.transparency import opaque_rgb
from vitforge.errors import ImageError, ReadError, TooLargeError


class Encoded(NamedTuple):
    """A file's bytes, and what messages call it."""

    name: str
    data: bytes


UNNAMED = "The input"
ImageInput = str | os.PathLike[str] | bytes | Encoded | Image.Image | NDArray[np.uint8]

MAX_PIXELS, MAX_BYTES = 256_000_000, 1 << 30
# Every row costs memory of its own, so a count of pixels alone does not bound a thin picture.
MAX_PIXELS_PER_SIDE = 1_000_000
# What makes a picture upright, for each EXIF orientation that is not.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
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


def decode(
    source: ImageInput,
    max_pixels: int = MAX_PIXELS,
    *,
    bit_depth: int | None = None,
    background: str | None = None,
) -> Image.Image:
    """The picture, or an ImageError. Preprocess describes `bit_depth` and `background`."""
    source = encoded(source)
    with _explained(source.name if isinstance(source, Encoded) else UNNAMED):
        if isinstance(source, np.ndarray):
            return _from_array(source)
        if isinstance(source, Encoded):
            image, reopen = read_header(source, max_pixels), partial(open_image, source.data)
        elif isinstance(source, Image.Image):
            image, reopen = source, None
        else:
            raise ValueError(f"a {type(source).__name__} is not a path, bytes, image or array")
        picture = opaque_rgb(load_eight_bit(image, bit_depth, reopen), background)
        # ImageOps.exif_transpose would also write the EXIF back, which fails on a mistyped tag.
        if (turn := _TURNS.get(orientation(image))) is not None:
            picture = picture.transpose(turn)
            picture.info = {}  # without its orientation, it cannot be turned a second time
        return picture


def orientation(image: Image.Image) -> int:
    """The EXIF orientation. As in a viewer, a picture whose EXIF cannot be read is upright."""
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def read_header(source: Encoded, max_pixels: int) -> Image.Image:
    """The image, held to our limits but not yet decoded."""
    check_size(source.name, len(source.data))
    with _explained(source.name):
        image = open_image(source.data)
    if image.width * image.height > max_pixels or max(image.size) > MAX_PIXELS_PER_SIDE:
        raise TooLargeError(
            f"{source.name} is {image.width}x{image.height}, and the limit is {max_pixels:,} "
            f"pixels, with {MAX_PIXELS_PER_SIDE:,} a side. Scale it down."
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
    except Exception as error:  # a damaged file can make a decoder raise anything
        cause = str(error).strip() or type(error).__name__
        raise ImageError(f"{name} cannot be decoded: {cause}") from error


def _from_array(pixels: NDArray[Any]) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ValueError(f"an array must be uint8 RGB [H, W, 3], not {pixels.dtype} {pixels.shape}")
    return Image.fromarray(pixels)

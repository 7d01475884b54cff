"""Masks, which hold a class index for each pixel, and how they are drawn."""

import colorsys
import io
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# uint8 [height, width], or uint16 where there are more than 255 classes.
Mask = NDArray[np.unsignedinteger[Any]]

_PIXELS_PER_COUNT = 1 << 18
_GOLDEN_RATIO = 0.618034


def pixel_counts(mask: Mask, classes: int) -> NDArray[np.int64]:
    """How many pixels each class has. Values that are no class are left out."""
    flat, counts = mask.reshape(-1), np.zeros(classes, np.int64)
    for start in range(0, len(flat), _PIXELS_PER_COUNT):  # bincount copies its input to 64 bits
        counts += np.bincount(flat[start : start + _PIXELS_PER_COUNT], minlength=classes)[:classes]
    return counts


@cache
def palette(classes: int) -> NDArray[np.uint8]:
    """An RGB colour for each class, unlike its neighbours', and then black for any other value."""
    colours = [
        colorsys.hsv_to_rgb((0.6 + n * _GOLDEN_RATIO) % 1, (0.85, 0.55)[n // 3 % 2], 1 - n % 3 / 6)
        for n in range(classes)
    ]
    return (255 * np.array([*colours, (0, 0, 0)])).astype(np.uint8)


def as_png(mask: Mask, classes: int) -> bytes:
    """A palette PNG whose values are the class indices. A uint16 mask is a 16-bit grey one."""
    image = _with_palette(mask, classes) if mask.dtype == np.uint8 else Image.fromarray(mask)
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def laid_over(picture: Image.Image, mask: Mask, classes: int) -> Image.Image:
    """The RGB picture, tinted by the mask's colours. The mask is stretched to fit."""
    if mask.shape != (picture.height, picture.width):
        mask = np.asarray(Image.fromarray(mask).resize(picture.size, Image.Resampling.NEAREST))
    if mask.dtype == np.uint8:
        colours = _with_palette(mask, classes).convert("RGB")
    else:
        colours = Image.fromarray(palette(classes)[np.minimum(mask, classes)])
    return Image.blend(picture, colours, 0.5)


def as_jpeg(picture: Image.Image) -> bytes:
    """With none of the metadata of the file that it came from."""
    picture.save(file := io.BytesIO(), "JPEG", quality=85, comment=b"")
    return file.getvalue()


def _with_palette(mask: Mask, classes: int) -> Image.Image:
    image = Image.fromarray(mask)
    # With fewer than 256 colours, Pillow would write fewer bits and lose the ignore index.
    image.putpalette(palette(classes).take(range(256), axis=0, mode="clip").tobytes())
    return image

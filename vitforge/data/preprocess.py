"""The one recipe that turns a picture into an engine's input."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitforge.data.bit_depth import BIT_DEPTHS
from vitforge.data.decoding import MAX_PIXELS, ImageInput, decode
from vitforge.data.transparency import check_background
from vitforge.errors import InputError

Pixels = NDArray[np.uint8]

INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
MIN_SIDE, MAX_SIDE = 32, 4096
# A very long, thin picture that would resize to more than this many times the crop's area has
# only its cropped region resized.
_MAX_RESIZED_CROPS = 64


@dataclass(frozen=True)
class Preprocess:
    """Resize to `resize`, then crop the centre to `size`; both are (height, width).

    `fit="cover"` keeps the aspect ratio and `"squash"` does not. `mean` and `std` are on the 0..1
    scale and are applied inside the graph. An odd margin is halved by `crop_offset`: torchvision
    rounds to even, and transformers down.

    `bit_depth` is how many bits the samples of a 16-bit file use. `background` is the colour under
    transparency, or "stored" for the file's own. Where one is None, a picture that would be lost
    without it is an ImageError.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    fit: Literal["cover", "squash"] = "cover"
    interpolation: str = "bicubic"
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[float, float, float] = (0.229, 0.224, 0.225)
    crop_offset: Literal["round", "floor"] = "round"
    bit_depth: int | None = None
    background: str | None = None

    def __post_init__(self) -> None:
        if not all(MIN_SIDE <= side <= MAX_SIDE for side in self.size):
            raise InputError(
                f"Size {self.size} is out of range. Use {MIN_SIDE} to {MAX_SIDE} a side."
            )
        if not all(s <= r <= 4 * s for s, r in zip(self.size, self.resize, strict=True)):
            raise InputError(
                f"A {self.size} crop cannot be cut from a picture resized to {self.resize}. "
                "Resize to between one and four times the size."
            )
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(
                f"Interpolation {self.interpolation!r} is unknown. Use one of {INTERPOLATIONS}."
            )
        if not (all(0 <= m <= 1 for m in self.mean) and all(0 < s <= 1 for s in self.std)):
            raise InputError(
                f"Mean {self.mean} and std {self.std} must be on the 0..1 scale, and std above 0. "
                "Divide 0..255 values by 255."
            )
        if self.bit_depth is not None and self.bit_depth not in BIT_DEPTHS:
            raise InputError(f"The bit depth is 8 to 16, such as 12, not {self.bit_depth!r}.")
        if self.background is not None:
            check_background(self.background)

    def __call__(self, source: ImageInput, max_pixels: int = MAX_PIXELS) -> Pixels:
        """uint8 [H, W, 3], equal to torchvision's and timm's Pillow pipelines."""
        image = decode(source, max_pixels, bit_depth=self.bit_depth, background=self.background)
        return self.fit_image(image)

    def fit_image(self, image: Image.Image) -> Pixels:
        """The same, of an image that is already decoded."""
        resample = Image.Resampling[self.interpolation.upper()]
        (height, width), (rows, columns, top, left) = self.size, self.geometry(image.size)
        if rows * columns > _MAX_RESIZED_CROPS * height * width:
            across, down = image.width / columns, image.height / rows
            right, bottom = (left + width) * across, (top + height) * down
            box = (left * across, top * down, min(right, image.width), min(bottom, image.height))
            return np.array(image.resize((width, height), resample, box))
        resized = image.resize((columns, rows), resample)
        return np.array(resized.crop((left, top, left + width, top + height)))

    def geometry(self, width_and_height: tuple[int, int]) -> tuple[int, int, int, int]:
        """The rows and columns that a picture is resized to, and the top and left of its crop."""
        rows, columns = self._resized(*reversed(width_and_height))
        halve: Callable[[float], int] = round if self.crop_offset == "round" else math.floor
        return rows, columns, halve((rows - self.size[0]) / 2), halve((columns - self.size[1]) / 2)

    def normalise(self, pixels: Pixels) -> NDArray[np.float32]:
        """uint8 [N, H, W, 3] -> the conventional float32 [N, 3, H, W]."""
        mean, std = (np.array(values, np.float32) for values in (self.mean, self.std))
        return np.ascontiguousarray(((pixels / np.float32(255) - mean) / std).transpose(0, 3, 1, 2))

    def __str__(self) -> str:
        resize, size = ("x".join(map(str, pair)) for pair in (self.resize, self.size))
        return (
            f"{self.interpolation} resize to {self.fit} {resize}, centre crop {size}, "
            f"mean {self.mean}, std {self.std}"
            + (f", {self.bit_depth}-bit samples" if self.bit_depth else "")
            + (f", {self.background} background" if self.background else "")
        )

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.resize
        if self.fit == "squash":
            return rows, columns
        if rows == columns:  # torchvision truncates the long side; timm, below, rounds it
            short = min(height, width)
            return rows * height // short, columns * width // short
        ratio = min(height / rows, width / columns)
        return round(height / ratio), round(width / ratio)


def resize_for_crop(size: tuple[int, int], crop_fraction: float) -> tuple[int, int]:
    """The resize target at which a `size` crop keeps `crop_fraction` of each side."""
    if not 0.25 <= crop_fraction <= 1:
        raise InputError(
            f"The crop is a fraction from 0.25 to 1, such as 0.875, not {crop_fraction}."
        )
    return math.floor(size[0] / crop_fraction), math.floor(size[1] / crop_fraction)

"""The one recipe that turns a picture into an engine's input."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from vitforge.data import resizing
from vitforge.data.bit_depth import BIT_DEPTHS
from vitforge.data.decoding import MAX_PIXELS, ImageInput, decode
from vitforge.data.geometry import margin_before, scaled
from vitforge.data.transparency import check_background
from vitforge.errors import InputError
from vitforge.options import CropOffset, GreyFormula, Placement, Resizer, Rounding

Pixels = NDArray[np.uint8]

MIN_SIDE, MAX_SIDE = 32, 4096
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Fills that are no colour, by NumPy's names: the picture's mirror image, and its last pixel.
PICTURE_FILLS = ("reflect", "edge")
# A very long, thin picture that would resize to more than this many times the crop's area has
# only its cropped region resized.
_MAX_RESIZED_CROPS = 64
# One that padding first would make more than this many times as large is resized first.
_MAX_PADDED_GROWTH = 16


@dataclass(frozen=True)
class Preprocess:
    """Resize to `resize`, then crop or pad to `size`; both are (height, width).

    `fit` is "cover" to keep the aspect ratio and crop, "letterbox" to keep it and pad, and "squash"
    not to keep it. `rounding` says whose arithmetic gives the side that the aspect ratio decides.
    An odd margin is halved by `crop_offset` where it is cut (torchvision rounds to even, and
    transformers down) and by `placement` where it is padded with `fill`. `pad_first` pads a
    letterbox before resizing it; only then can `placement` be "equal", which drops an odd pixel.

    `channels` is the order that the model takes. `mean` and `std` are in that order and on the
    0..1 scale, and are applied inside the graph. Grey is given three times over. It is made by
    `grey_formula`, before resizing unless `grey_last`.

    Fields that 0.1.0 lacked are None at their usual value, which keeps jobs' fingerprints: Pillow's
    resizing with antialiasing, RGB, and black padding whose odd pixel goes after the picture.

    `bit_depth` is how many bits the samples of a 16-bit file use. `background` is the colour under
    transparency, or "stored" for the file's own. Where one is None, a picture that would be lost
    without it is an ImageError.
    """

    size: tuple[int, int]
    resize: tuple[int, int]
    fit: Literal["cover", "squash", "letterbox"] = "cover"
    interpolation: str = "bicubic"
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    crop_offset: CropOffset = "round"
    bit_depth: int | None = None
    background: str | None = None
    resizer: Resizer | None = None
    antialias: bool | None = None
    rounding: Rounding | None = None
    placement: Placement | None = None
    fill: str | None = None
    pad_first: bool | None = None
    channels: Literal["bgr", "grey"] | None = None
    grey_formula: GreyFormula | None = None
    grey_last: bool | None = None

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
        if self.interpolation not in (filters := resizing.FILTERS[self.resizer or "pillow"]):
            raise InputError(
                f"Interpolation {self.interpolation!r} is unknown to {self.resizer or 'pillow'}. "
                f"Use one of {filters}, or another --resizer."
            )
        if self.antialias is False and self.resizer not in resizing.TENSOR_RESIZERS:
            raise InputError("Only torchvision's tensor resizers can turn antialiasing off.")
        if self.placement == "equal" and not self.pad_first:
            raise InputError("Equal margins fill the input only with --pad-first.")
        if self.pad_first and tuple(self.resize) != tuple(self.size):
            raise InputError(
                "A picture that is padded first is not cropped. Drop --resize or --crop."
            )
        if self.fill not in (None, *PICTURE_FILLS):
            fill_colour(self.fill)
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
        """uint8 [H, W, 3], with the channels in the order that the model takes them."""
        image = decode(source, max_pixels, bit_depth=self.bit_depth, background=self.background)
        return self.fit_image(image)

    def fit_image(self, image: Image.Image) -> Pixels:
        """The same, of an image that is already decoded."""
        grey_formula = self.grey_formula or "pillow"
        if self.channels == "grey" and not self.grey_last:
            image = resizing.to_grey(image, grey_formula)
        pixels = self._fitted(image)
        if self.channels == "grey" and self.grey_last:
            pixels = np.asarray(resizing.to_grey(Image.fromarray(pixels), grey_formula))
        if self.channels == "grey":
            return np.repeat(pixels[..., None], 3, axis=2)
        return np.array(pixels[..., ::-1] if self.channels == "bgr" else pixels, order="C")

    def geometry(self, width_and_height: tuple[int, int]) -> tuple[int, int, int, int]:
        """The rows and columns that a picture is resized to, and the top and left of its crop.

        The top or left is negative where the input starts with padding. With `pad_first`, the
        picture's edges fall between pixels, and these are the nearest whole numbers.
        """
        rows, columns = self._resized(*reversed(width_and_height))
        top, left = (
            margin_before(have - want, self.crop_offset)
            if have >= want
            else -margin_before(want - have, self.placement or "floor")
            for have, want in zip((rows, columns), self.size, strict=True)
        )
        return rows, columns, top, left

    def as_rgb(self, pixels: Pixels) -> Pixels:
        """This recipe's pixels in the order for showing them."""
        return pixels[..., ::-1] if self.channels == "bgr" else pixels

    def require_libraries(self) -> None:
        """Raise UnavailableError now, and not at the first image, if one is not installed."""
        if "opencv" in (self.resizer, self.grey_formula):
            resizing.opencv()

    def normalise(self, pixels: Pixels) -> NDArray[np.float32]:
        """uint8 [N, H, W, 3] -> the conventional float32 [N, 3, H, W]."""
        mean, std = (np.array(values, np.float32) for values in (self.mean, self.std))
        return np.ascontiguousarray(((pixels / np.float32(255) - mean) / std).transpose(0, 3, 1, 2))

    def __str__(self) -> str:
        resize, size = ("x".join(map(str, pair)) for pair in (self.resize, self.size))
        how = f"{self.interpolation} resize" + (f" by {self.resizer}" if self.resizer else "")
        padding = f"{self.fill or 'black'} padding" + (" first" if self.pad_first else "")
        parts = (
            f"{how} to {self.fit} {resize}",
            self.antialias is False and "no antialiasing",
            self.rounding and f"{self.rounding} rounding",
            self.fit == "letterbox" and padding,
            self.placement == "corner" and "at the top left",
            (self.fit != "letterbox" or resize != size) and f"centre crop {size}",
            {None: None, "bgr": "BGR", "grey": "grey"}[self.channels],
            f"mean {self.mean}, std {self.std}",
            self.bit_depth and f"{self.bit_depth}-bit samples",
            self.background and f"{self.background} background",
        )
        return ", ".join(str(part) for part in parts if part)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        rows, columns = self.resize
        if self.fit == "squash":
            return rows, columns
        rounding = self.rounding or usual_rounding(self.fit, self.resize)
        return scaled((height, width), (rows, columns), rounding, covers=self.fit == "cover")

    def _fitted(self, image: Image.Image) -> Pixels:
        """uint8 [H, W, 3], or [H, W] of a grey picture."""
        (height, width), (rows, columns, top, left) = self.size, self.geometry(image.size)
        if self.pad_first and height * width <= _MAX_PADDED_GROWTH * rows * columns:
            return self._resize(self._padded_to_aspect(image), height, width)
        if rows * columns > _MAX_RESIZED_CROPS * height * width:
            across, down = image.width / columns, image.height / rows
            right, bottom = (left + width) * across, (top + height) * down
            box = (left * across, top * down, min(right, image.width), min(bottom, image.height))
            if self.resizer is None:
                resample = Image.Resampling[self.interpolation.upper()]
                return np.asarray(image.resize((width, height), resample, box))
            whole = (*map(math.floor, box[:2]), *map(math.ceil, box[2:]))
            return self._resize(image.crop(whole), height, width)  # type: ignore[arg-type]
        resized = self._resize(image, rows, columns)
        kept = resized[max(top, 0) : top + height, max(left, 0) : left + width]
        return self._padded(kept, height, width, max(-top, 0), max(-left, 0))

    def _resize(self, image: Image.Image, rows: int, columns: int) -> Pixels:
        resizer, antialias = self.resizer or "pillow", self.antialias is not False
        return resizing.resize(image, rows, columns, resizer, self.interpolation, antialias)

    def _padded_to_aspect(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        rows, columns = scaled((height, width), (image.height, image.width), "timm", covers=True)
        top, left = (
            margin_before(spare, self.placement or "floor")
            for spare in (rows - image.height, columns - image.width)
        )
        if self.placement == "equal":
            rows, columns = image.height + 2 * top, image.width + 2 * left
        return Image.fromarray(self._padded(np.asarray(image), rows, columns, top, left))

    def _padded(self, pixels: Pixels, height: int, width: int, top: int, left: int) -> Pixels:
        rows, columns = pixels.shape[:2]
        if (rows, columns) == (height, width):
            return pixels
        if self.fill in PICTURE_FILLS:
            margins = [(top, height - rows - top), (left, width - columns - left), (0, 0)]
            mode: Any = self.fill
            return np.pad(pixels, margins[: pixels.ndim], mode)
        mode = "RGB" if pixels.ndim == 3 else "L"
        colour = ImageColor.getcolor(self.fill or "black", mode)
        canvas = np.full((height, width, *pixels.shape[2:]), colour, np.uint8)
        canvas[top : top + rows, left : left + columns] = pixels
        return canvas


def usual_rounding(fit: str, resize: tuple[int, int]) -> Rounding:
    """What a `rounding` of None means: timm's own code, which leaves squares to torchvision."""
    return "torchvision" if fit == "cover" and resize[0] == resize[1] else "timm"


def fill_colour(fill: Any) -> str:
    """`#rrggbb`, from a grey level, three levels, or a colour's name."""
    try:
        if isinstance(fill, str):
            is_numbers = fill.replace(",", "").replace(" ", "").isdecimal()
            fill = [int(n) for n in fill.split(",")] if is_numbers else ImageColor.getrgb(fill)
        return "#" + bytes(np.broadcast_to(fill, 3).tolist()).hex()
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The fill {fill!r} is not a level from 0 to 255, three such as 124,116,104, a "
            f"colour's name, or {' or '.join(PICTURE_FILLS)}."
        ) from error


def resize_for_crop(size: tuple[int, int], crop_fraction: float) -> tuple[int, int]:
    """The resize target at which a `size` crop keeps `crop_fraction` of each side."""
    if not 0.25 <= crop_fraction <= 1:
        raise InputError(
            f"The crop is a fraction from 0.25 to 1, such as 0.875, not {crop_fraction}."
        )
    return math.floor(size[0] / crop_fraction), math.floor(size[1] / crop_fraction)

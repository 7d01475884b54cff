"""Find the recipe that gives a user's transform's very pixels, by showing it made-up pictures.

Plain colours show its channels and normalisation, and ramps show how far it scales a picture.
The rest is searched for. Its code is never inspected, so any function will do.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitforge.data.preprocess import PICTURE_FILLS, Preprocess
from vitforge.data.probes import make_probes
from vitforge.data.recipe_options import as_flags, options_for
from vitforge.data.recipe_search import Fields, RecipeSearch
from vitforge.data.transforms import Transform, apply_transform
from vitforge.errors import InputError

# The root mean square difference at which the search stops, in 8-bit levels: one sample in ten
# thousand, or three of a small picture's, may be rounded the other way.
_TOLERANCE, _STRAY_SAMPLES = 0.01, 3.5
# The recipe is accepted only with none, since a single one can move Swin-T's logits by over 1e-4.
_FLOAT_NOISE = 0.001
_BUDGET = 400
# This many calls catch 96% of augmentations that fire on one picture in twenty.
_REPEATS = 64
_INSTEAD = "Give your validation transform, or drop it and state a recipe with --preprocess."


def transform_size(transform: Transform) -> tuple[int, int]:
    """The (height, width) of what it returns, which must not depend on the picture."""
    pictures = (Image.new("RGB", shape) for shape in ((640, 480), (375, 500), (900, 300)))
    first, *others = sorted({apply_transform(transform, image).shape[1:] for image in pictures})
    if others:
        raise InputError(
            f"The transform's size depends on the picture ({first} and {others[-1]}), and an "
            "engine takes one size. Make it crop, squash or pad to one, or drop it and give "
            "--size and --preprocess."
        )
    return first[0], first[1]


def recipe_of_transform(transform: Transform, fixed: Fields) -> Preprocess:
    """`fixed` are the fields that the user has also stated. Raises InputError if there is none."""
    size = transform_size(transform)
    _require_repeatable(transform, size)
    evidence = _TransformEvidence(transform, size)
    starts = evidence.starts()
    search = RecipeSearch(evidence, size, starts, fixed)
    found = search.run([evidence.colours | each for each in starts], (0, 1), range(8), _BUDGET)
    closest = as_flags(options_for(found.recipe))
    is_exact = found.error * evidence.tolerance <= _FLOAT_NOISE
    if is_exact and found.recipe.resizer != "torchvision-v1":
        return found.recipe
    if found.matches:
        raise InputError(
            "The transform resizes in floating point, as torchvision's v1 does to tensors, and a "
            "few samples of each picture cannot be rounded as it rounds them. Resize with "
            f"transforms.v2, or before making a tensor. Or drop it and accept `{closest}`."
        )
    difference = f"differs by {found.error * evidence.tolerance:.2g} of 255 levels"
    if evidence.has_fractions(0):
        raise InputError(
            "The transform's pixels fall between the 256 levels that an engine takes, as they do "
            "when it resizes or pads after ToTensor or Normalize. Do those to the 8-bit picture "
            f"first. Or drop the transform and accept `{closest}`, which {difference}."
        )
    raise InputError(
        "No recipe gives the transform's pixels"
        + (
            " and agrees with the other options"
            if fixed.keys() - {"bit_depth", "background"}
            else ""
        )
        + f". The closest, `{closest}`, {difference}. A recipe is one resize, a centre crop or "
        "padding, and a normalisation. Apply any other step to your pictures beforehand, or drop "
        "the transform and give those options."
    )


def _require_repeatable(transform: Transform, size: tuple[int, int]) -> None:
    picture = Image.fromarray(make_probes((size[0] + 41, size[1] + 90), 1)[0])
    first = apply_transform(transform, picture)
    for _ in range(_REPEATS):
        if not np.array_equal(apply_transform(transform, picture), first, equal_nan=True):
            raise InputError(
                f"The transform is random: it gave two results for one picture. {_INSTEAD}"
            )


class _TransformEvidence:
    """The transform's results, as 8-bit levels, on pictures of any shape."""

    def __init__(self, transform: Transform, size: tuple[int, int]) -> None:
        self._transform, self._size = transform, size
        self.tolerance = max(_TOLERANCE, (_STRAY_SAMPLES / (3 * size[0] * size[1])) ** 0.5)
        self._seen: dict[int, tuple[Image.Image, NDArray[np.float32]]] = {}
        self._black, self._white = (self._centre(colour) for colour in ("black", "white"))
        self.colours = self._colours()
        self._scene = Image.fromarray(make_probes((256, 256), 1)[0])

        side = max(size)
        wide, tall = (2 * side + 58, side + 75), (side + 102, 2 * side + 1)
        checks = [(side // 2 + 3, side // 3), size[::-1], (500, 500), (1601, 1200), (97, 700)]
        # Libraries round a side differently only at a few shapes, mostly where it ends in a half.
        longs = sorted({2 * side, 448, 480, 500, 512, 600, 640})
        rest = [(long, short) for long in longs for short in range(long // 2, long)]
        rest += [(long, long * 3 // 4) for long in range(100, 800)]
        self.shapes = [wide, tall, *checks, (1000, 230), *rest, *(s[::-1] for s in rest[::3])]

    def errors(self, recipe: Preprocess, pictures: Sequence[int]) -> NDArray[np.float64]:
        errors = []
        for picture, theirs in map(self._case, pictures):
            ours = recipe.normalise(recipe.fit_image(picture)[None])[0]
            is_comparable = ours.shape == theirs.shape
            gaps = self._levels(ours) - self._levels(theirs) if is_comparable else np.inf
            errors.append(np.sqrt(np.mean(np.square(gaps))) / self.tolerance)
        return np.array(errors)

    def has_fractions(self, picture: int) -> bool:
        levels = self._levels(self._case(picture)[1])
        return bool(np.abs(levels - np.rint(levels)).max() > 0.05)

    def starts(self) -> list[Fields]:
        """Each way to fit a picture, at the scale that the transform shows for it."""
        height, width = self._size
        wide, tall = (6 * width, 4 * height), (4 * width, 6 * height)
        cropped = self._scaled_side(wide, 0), self._scaled_side(tall, 1)
        padded = self._scaled_side(tall, 0), self._scaled_side(wide, 1)
        starts: list[Fields] = [
            {"fit": fit, "resize": cropped, "pad_first": False} for fit in ("squash", "cover")
        ]
        # Wherever a wide picture is placed, the last row is padding.
        last = self._levels(self._apply(Image.new("RGB", wide, "white")))[:, -1, width // 2]
        colour = np.rint(np.nan_to_num(last)).clip(0, 255).astype(int).tolist()
        for fill in (colour[::-1] if self.colours["channels"] == "bgr" else colour, *PICTURE_FILLS):
            letterbox = {"fit": "letterbox", "fill": fill, "resize": padded, "pad_first": False}
            starts += [letterbox, letterbox | {"placement": "corner"}]
            starts.append(letterbox | {"resize": self._size, "pad_first": True})
        return starts

    def _apply(self, picture: Image.Image) -> NDArray[np.float32]:
        return apply_transform(self._transform, picture)

    def _centre(self, colour: str) -> NDArray[np.float64]:
        height, width = self._size
        plain = Image.new("RGB", (width, height), colour)
        return self._apply(plain)[:, height // 2, width // 2].astype(float)

    def _levels(self, values: NDArray[Any]) -> NDArray[Any]:
        black, step = (x.reshape(3, 1, 1) for x in (self._black, self._step))
        return (values - black) / step

    def _colours(self) -> Fields:
        gain = self._white - self._black
        if not np.all(np.isfinite(gain) & (gain > 0)):
            raise InputError(
                "The transform does not normalise every picture by one fixed mean and std, which "
                f"is all that an engine can do. {_INSTEAD}"
            )
        red = (self._centre("red") - self._black) / gain
        channels = "grey" if np.ptp(red) < 0.01 else "bgr" if red[2] > red[0] else "rgb"
        if channels == "grey":
            # torchvision's formula makes white 254, which puts pure green at 149/254, not 150/255.
            green = (self._centre("lime") - self._black) / gain
            gain = gain * 255 / 254 if abs(green[0] - 149 / 254) < 2e-4 else gain
        self._step = gain / 255
        mean, std = (tuple(map(_as_written, values)) for values in (-self._black / gain, 1 / gain))
        return {"channels": channels, "mean": mean, "std": std}

    def _scaled_side(self, shape: tuple[int, int], axis: int) -> int:
        """What the rows (axis 0) or columns of a picture become, from how steep a ramp gets."""
        length = shape[1 - axis]
        ramp = np.rint(np.arange(length) * 255 / length).astype(np.uint8)
        pixels = np.broadcast_to(np.expand_dims(ramp, 1 - axis), shape[::-1])
        levels = self._levels(self._apply(Image.fromarray(pixels.copy()).convert("RGB")))[0]
        line = np.take(levels, levels.shape[1 - axis] // 2, 1 - axis)[4:-4]
        slope = np.polyfit(np.arange(len(line)), np.nan_to_num(line), 1)[0]
        side = self._size[axis]
        return int(np.clip(round(255 / max(slope, 1e-6)), side, 4 * side))

    def _case(self, number: int) -> tuple[Image.Image, NDArray[np.float32]]:
        if number not in self._seen:
            # Noise gives detail at the finest scale, where the resizing filters differ most.
            pixels = np.asarray(self._scene.resize(self.shapes[number]))
            noise = np.random.default_rng(number).integers(-24, 25, pixels.shape, np.int16)
            picture = Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8))
            self._seen[number] = picture, self._apply(picture)
        return self._seen[number]


def _as_written(value: float) -> float:
    """A measured mean or std without its float32 noise, on the 0..1 scale or the 0..255 one."""
    for digits in range(7):
        for scale in (1, 255) if digits > 1 else (1,):
            short = round(value * scale, digits - 2 if scale == 255 else digits) / scale
            if abs(short - value) <= 4e-7 * abs(value) + 1e-9:
                return float(short) + 0.0
    return float(f"{value:.7g}")

"""Where a picture lands in an engine's input. Libraries agree on this to within one pixel."""

import math
from collections.abc import Callable

# The length of `side` once the picture is scaled so that `ruling` becomes `target`. The middle
# three are equal on paper. In floating point they part where the answer ends in a half, as it
# does for a 640x430 picture at 224, so each keeps its library's order of operations.
SCALED_SIDES: dict[str, Callable[[int, int, int], int]] = {
    "torchvision": lambda side, ruling, target: side * target // ruling,
    "albumentations": lambda side, ruling, target: round(side * (target / ruling)),
    "pillow": lambda side, ruling, target: round(side / ruling * target),
    "timm": lambda side, ruling, target: round(side / (ruling / target)),
    "mmcv": lambda side, ruling, target: int(side * (target / ruling) + 0.5),
    "truncate": lambda side, ruling, target: int(side * (target / ruling)),
}


def scaled(
    shape: tuple[int, int], box: tuple[int, int], rounding: str, *, covers: bool
) -> tuple[int, int]:
    """`shape` at its own aspect ratio, just covering `box` or just inside it. Rows come first."""
    is_taller = shape[0] * box[1] > shape[1] * box[0]
    axis = int(is_taller == covers)
    rows, columns = (SCALED_SIDES[rounding](side, shape[axis], box[axis]) for side in shape)
    return max(rows, 1), max(columns, 1)


def margin_before(spare: int, rule: str) -> int:
    """How many of `spare` pixels go above the picture, or to its left."""
    if rule == "corner":
        return 0
    return round(spare / 2) if rule == "round" else math.floor(spare / 2)

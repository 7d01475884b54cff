"""Choose a model's preprocessing.

The user's options come first, then the checkpoint's metadata, and last the usual settings of the
library that it came from.
"""

import logging
from fractions import Fraction
from typing import Any

from vitforge.data.preprocess import Preprocess, resize_for_crop
from vitforge.errors import InputError
from vitforge.models.base import ModelConfig
from vitforge.models.loading.metadata import Metadata
from vitforge.options import ExportOptions

log = logging.getLogger(__name__)

# The short side that torchvision resizes to for its published Swin-S and Swin-B. The key is the
# first stage's head count and the third stage's depth.
_TORCHVISION_SHORT_SIDES = {(3, 18): 246, (4, 18): 238}


def choose_preprocess(
    origin: str, config: ModelConfig, metadata: Metadata, options: ExportOptions
) -> Preprocess:
    _refuse_unfollowed(metadata, options)
    given = {key: getattr(options, key) for key in ("crop", "interpolation", "mean", "std")}
    said = metadata.recipe | {key: value for key, value in given.items() if value is not None}
    stated_size = metadata.recipe.get("size", config.size)
    recipe = _usual(origin, config, stated_size) | said
    recipe.pop("size", None)
    resize = resize_for_crop(config.size, recipe.pop("crop"))
    if (stated := recipe.pop("resize", None)) and options.crop is None:
        # At another --size, the crop keeps the same share of each side.
        sides = zip(config.size, stated, stated_size, strict=True)
        rows, columns = (side * resized // cropped for side, resized, cropped in sides)
        resize = (rows, columns)
    if options.resize is not None:
        rows, columns = (side * options.resize // min(config.size) for side in config.size)
        resize = (rows, columns)
    if options.resize is not None or options.crop not in (None, 1):
        recipe["fit"] = "cover"
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in recipe.items()}
    fields |= {"bit_depth": options.bit_depth, "background": options.background}
    preprocess = Preprocess(config.size, resize, **fields)
    is_known = {"mean", "std"} <= said.keys() and (
        {"crop", "resize"} & said.keys() or options.resize
    )
    if not is_known and not options.random_weights:
        log.warning(
            "The weights do not state all their preprocessing, so %s's usual is assumed: %s. "
            "--size, --resize, --crop, --interpolation, --mean and --std change it.",
            origin,
            preprocess,
        )
    return preprocess


def _usual(origin: str, config: ModelConfig, trained_size: tuple[int, int]) -> dict[str, Any]:
    is_large = trained_size == (384, 384)
    if origin == "timm":
        return {"crop": 1 if is_large else 0.9}
    if origin == "torchvision":
        short_side = _TORCHVISION_SHORT_SIDES.get((config.heads[0], max(config.depths)), 232)
        return {"crop": Fraction(224, short_side)}
    if origin == "transformers" or is_large:
        return {"crop": 1, "fit": "squash"}
    return {"crop": 0.875}


def _refuse_unfollowed(metadata: Metadata, options: ExportOptions) -> None:
    """Preprocessing that we cannot do is replaced only by the user's own choice."""
    needed = [key for key in metadata.unfollowed if getattr(options, key) is None]
    if options.resize is not None and "crop" in needed:
        needed.remove("crop")
    if needed:
        flags = ", ".join("--resize or --crop" if key == "crop" else f"--{key}" for key in needed)
        raise InputError(
            f"The checkpoint's preprocessing has {metadata.unfollowed[needed[0]]}, and vitforge "
            f"cannot follow that. Say what to do in its place with {flags}, and check the "
            "accuracy on labelled images."
        )

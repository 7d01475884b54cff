"""Choose a model's preprocessing and class names.

The user's options come first, then the checkpoint's metadata, and last the usual settings of the
library that it came from.
"""

import logging
import os
from fractions import Fraction
from pathlib import Path
from typing import Any

from vitforge.data.classes import Classes, read_classes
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
    given = {key: getattr(options, key) for key in ("crop", "interpolation", "mean", "std")}
    said = metadata.recipe | {key: value for key, value in given.items() if value is not None}
    recipe = _usual(origin, config, metadata.recipe.get("size", config.size)) | said
    recipe.pop("size", None)
    resize = resize_for_crop(config.size, recipe.pop("crop"))
    if options.resize is not None:
        rows, columns = (side * options.resize // min(config.size) for side in config.size)
        resize = (rows, columns)
    if options.resize is not None or options.crop not in (None, 1):
        recipe["fit"] = "cover"
    fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in recipe.items()}
    preprocess = Preprocess(config.size, resize, **fields)
    is_known = {"mean", "std"} <= said.keys() and ("crop" in said or options.resize)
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


def choose_classes(count: int, metadata: Metadata, options: ExportOptions) -> Classes:
    if isinstance(options.classes, str | os.PathLike):
        return read_classes(Path(options.classes), count)
    names = tuple(map(str, options.classes or metadata.class_names or ()))
    if names and len(names) != count:
        raise InputError(
            f"There are {len(names):,} class names, but the model has {count:,} outputs. "
            "Give one name an output, with --classes."
        )
    if count != 1000 or options.random_weights:
        return Classes(names) if names else Classes.numbered(count)
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    imagenet = Classes(tuple(info.label_descriptions()), tuple(info.label_names()))
    if names:  # libraries spell a few of ImageNet's names differently
        agreeing = sum(a == b for a, b in zip(names, imagenet.names, strict=True))
        return Classes(names, imagenet.synsets if agreeing > 0.9 * count else ())
    if not metadata.is_imagenet:
        log.warning("Taking the 1,000 outputs for ImageNet's classes; --classes changes that.")
    return imagenet

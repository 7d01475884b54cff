"""Choose a model's preprocessing, which is never guessed.

The user's word comes first: a transform, options, or saved outputs. Then comes the checkpoint's.
Only a stock ImageNet model, and one with random weights, may take its library's usual recipe.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge.data.output_recipe import recipe_of_outputs
from vitforge.data.preprocess import Preprocess
from vitforge.data.recipe_options import make_recipe, require_relevant
from vitforge.data.saved_outputs import SavedOutputs, read_saved_outputs
from vitforge.data.transform_recipe import recipe_of_transform, transform_size
from vitforge.data.transforms import Transform, apply_transform
from vitforge.errors import InputError
from vitforge.models.base import ModelConfig
from vitforge.models.loading.metadata import Metadata
from vitforge.models.swin_v2.config import SwinV2Config
from vitforge.options import ExportOptions
from vitforge.outputs import Outputs

log = logging.getLogger(__name__)

# The short side that torchvision resizes to for its published Swin-S and Swin-B. The key is the
# first stage's head count and the third stage's depth.
_TORCHVISION_SHORT_SIDES = {(3, 18): 246, (4, 18): 238}
# What a recipe with no name must state, and the options that state it.
_ESSENTIALS = {
    "crop": "--resize or --crop",
    "interpolation": "--interpolation",
    "mean": "--mean",
    "std": "--std",
}
_WAYS = """Say how your validation code prepares a picture, in one of these ways:
  --expect FILE      its outputs for some of your images, from which deploy finds the recipe
  transform=         in Python, the transform itself; a script may return (module, transform)
  --preprocess NAME  timm, torchvision or microsoft for that library's centre crop; crop for
                     Resize(256) and CenterCrop(224); squash for Resize((H, W)); or letterbox.
                     --resizer, --channels and others adjust it"""


class UnstatedRecipeError(InputError):
    """Neither the user nor the checkpoint says all of how pictures are prepared."""


def input_size(options: ExportOptions) -> tuple[int, int] | None:
    """The (height, width) that the options or their transform fix."""
    if options.transform is None:
        return options.size
    size = transform_size(options.transform)
    if options.size and tuple(options.size) != size:
        raise InputError(f"The transform gives {size}, but --size is {options.size}. Drop --size.")
    return size


def choose_preprocess(
    origin: str,
    config: ModelConfig,
    metadata: Metadata,
    options: ExportOptions,
    *,
    is_stock: bool,
    is_live: bool,
    run: Callable[[NDArray[np.float32]], Outputs],
) -> Preprocess:
    """`is_stock` says that the model ends in its library's own 1000-class linear head.

    `is_live` says that it was given as a module. `run` gives its outputs for a normalised
    [N, 3, H, W].
    """
    stored = metadata.recipe
    if is_live and metadata.library == "timm" and not is_stock and options.preprocess != "timm":
        # A module keeps the pretrained_cfg that it was created with, however it is then trained.
        stored = {key: stored[key] for key in ("size", "channels") if key in stored}
    fixed = _fixed(config, metadata, options)
    if options.transform:
        recipe = _of_transform(options.transform, metadata, fixed)
        if options.expect:
            recipe_of_outputs(
                _saved(options), run, config.size, _decoding(options), recipe, is_binding=True
            )
    elif options.expect:
        stated = None
        with suppress(UnstatedRecipeError):
            stated = _stated(origin, config, metadata, stored, options, is_stock)
        # The saved outputs overrule a checkpoint, but contradict a user who gave a whole recipe.
        is_binding = bool(options.preprocess) or not _missing(options.recipe)
        if is_binding:
            fixed = _fixed(config, metadata, ExportOptions(**_decoding(options)))
        recipe = recipe_of_outputs(
            _saved(options), run, config.size, fixed, stated, is_binding=is_binding
        )
    else:
        recipe = _stated(origin, config, metadata, stored, options, is_stock)
    _require_colours(recipe, metadata)
    recipe.require_libraries()
    return recipe


def _saved(options: ExportOptions) -> SavedOutputs:
    return read_saved_outputs(Path(options.expect or ""), list(map(Path, options.expect_folders)))


def _fixed(config: ModelConfig, metadata: Metadata, options: ExportOptions) -> dict[str, Any]:
    """The fields that a search for the recipe may not change."""
    given = _given(options, metadata)
    name = given.pop("preprocess", None)
    named = _usual(name, config, config.size) if name else {}
    if name in ("crop", "squash", "letterbox") or "resize" in given:
        named.pop("crop", None)
    takes = {"channels": "grey"} if metadata.recipe.get("channels") == "grey" else {}
    if metadata.takes_bgr:
        takes = {"channels": "rgb"}
    return named | takes | given | _decoding(options)


def _of_transform(transform: Transform, metadata: Metadata, fixed: dict[str, Any]) -> Preprocess:
    if not metadata.takes_bgr:
        return recipe_of_transform(transform, fixed)
    return recipe_of_transform(lambda image: apply_transform(transform, image)[::-1], fixed)


def _missing(fields: dict[str, Any]) -> list[str]:
    """The options that would make a whole recipe of these fields."""
    said = {"crop" if key == "resize" else key for key in fields}
    return [flags for key, flags in _ESSENTIALS.items() if key not in said]


def _stated(
    origin: str,
    config: ModelConfig,
    metadata: Metadata,
    stored: dict[str, Any],
    options: ExportOptions,
    is_stock: bool,
) -> Preprocess:
    """The options, over the checkpoint's `stored` recipe, over the named or the usual one."""
    given, stored = _given(options, metadata), dict(stored)
    trained_size, name = stored.pop("size", config.size), given.pop("preprocess", None)
    if name is None:
        _refuse_unfollowed(metadata, options)
        name = stored.get("preprocess")
    elif "size" in metadata.unfollowed and not options.size:
        _refuse_unfollowed(metadata, options)
    elif name != stored.get("preprocess", metadata.library):
        # A named recipe replaces the checkpoint's resizing. Its colours are still the model's.
        stored = {key: stored[key] for key in ("channels", "mean", "std") if key in stored}
    stored.pop("preprocess", None)

    missing = [] if name else _missing(stored | given)
    if missing and not (is_stock or options.random_weights):
        raise UnstatedRecipeError(_unstated(missing, bool(given), metadata))

    if "resize" in stored:  # at another --size, the crop keeps the same share of each side
        sides = zip(config.size, stored["resize"], trained_size, strict=True)
        stored["resize"] = [side * resized // cropped for side, resized, cropped in sides]
    fields = _usual(name or origin, config, trained_size) | stored | given
    if "crop" in given:
        fields.pop("resize", None)
    if name not in ("squash", "letterbox") and ("resize" in given or given.get("crop", 1) != 1):
        fields["fit"] = "cover"
    recipe = make_recipe(config.size, fields | _decoding(options))
    require_relevant(given, recipe)
    if missing and not options.random_weights and not options.expect:
        log.warning(
            "The weights have a stock ImageNet head, so %s's preprocessing for those is used: %s. "
            "If you trained them another way, give --preprocess or --expect.",
            *(origin, recipe),
        )
    return recipe


def _given(options: ExportOptions, metadata: Metadata) -> dict[str, Any]:
    given = options.recipe
    if metadata.takes_bgr and given.get("channels") == "bgr":
        # The stem of such a model has been turned round to take RGB.
        del given["channels"]
        given |= {key: np.flip(given[key]) for key in ("mean", "std") if key in given}
    return given


def _decoding(options: ExportOptions) -> dict[str, Any]:
    return {"bit_depth": options.bit_depth, "background": options.background}


def _usual(name: str, config: ModelConfig, trained_size: tuple[int, int]) -> dict[str, Any]:
    """A named recipe, or the one that a library uses for its ImageNet models."""
    if name in ("squash", "letterbox"):
        return {"crop": 1, "fit": name}
    if name == "crop":
        return {"crop": 0.875, "fit": "cover"}
    is_large = trained_size == (384, 384)
    bicubic = {"interpolation": "bicubic"}
    if name == "timm":
        return bicubic | {"crop": 1 if is_large else 0.9}
    if name == "torchvision" and isinstance(config, SwinV2Config):
        return bicubic | {"crop": Fraction(256, 272 if config.width == 128 else 260)}  # B; T and S
    if name == "torchvision":
        short_side = _TORCHVISION_SHORT_SIDES.get((config.heads[0], max(config.depths)), 232)
        return bicubic | {"crop": Fraction(224, short_side)}
    if name == "transformers" or is_large:
        return bicubic | {"crop": 1, "fit": "squash"}
    return bicubic | {"crop": 0.875}


def _unstated(missing: list[str], is_partly_given: bool, metadata: Metadata) -> str:
    is_stale = metadata.library == "timm" and "crop" in metadata.recipe
    return (
        "Nothing states this model's preprocessing"
        + (" in full" if len(missing) < len(_ESSENTIALS) or is_partly_given else "")
        + ", and a wrong guess would change its answers unseen. "
        + ("Its pretrained_cfg says only how it was before fine-tuning. " if is_stale else "")
        + f"{_WAYS}\nOr add {', '.join(missing)}."
    )


def _refuse_unfollowed(metadata: Metadata, options: ExportOptions) -> None:
    """Preprocessing that we cannot do is replaced only by the user's own choice."""
    needed = [key for key in metadata.unfollowed if getattr(options, key) is None]
    if "crop" in needed and (options.resize is not None or options.preprocess):
        needed.remove("crop")
    if not needed:
        return
    if "size" in needed:
        remedy = "An engine takes one size, so choose it with --size H W, and say how pictures are "
        remedy += "fitted to it with --preprocess squash or letterbox (or --resize or --crop)"
    else:
        flags = ", ".join(_ESSENTIALS.get(key, f"--{key}") for key in needed)
        remedy = f"Say what to do in its place with --preprocess, or with {flags}"
    raise UnstatedRecipeError(
        f"The checkpoint's preprocessing has {metadata.unfollowed[needed[0]]}, and vitforge "
        f"cannot follow that. {remedy}. Then check the accuracy on labelled images."
    )


def _require_colours(recipe: Preprocess, metadata: Metadata) -> None:
    if metadata.recipe.get("channels") != "grey":
        return
    if recipe.channels != "grey":
        raise InputError("The model takes one channel, so its pictures must be grey, not colour.")
    if len(set(recipe.mean)) > 1 or len(set(recipe.std)) > 1:
        raise UnstatedRecipeError(
            "The model takes one channel, so the mean and std of three colours cannot be its own. "
            "Give one number each with --mean and --std."
        )

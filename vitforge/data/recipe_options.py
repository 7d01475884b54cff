"""Make a recipe from options, and say which options give a recipe."""

import shlex
from typing import Any

import numpy as np

from vitforge.data.preprocess import (
    PICTURE_FILLS,
    Preprocess,
    fill_colour,
    resize_for_crop,
    usual_rounding,
)
from vitforge.errors import InputError

_LETTERBOX_ONLY = ("placement", "fill", "pad_first")
_GREY_ONLY = ("grey_formula", "grey_last")
# Preprocess stores these values as None.
_USUAL = {
    "resizer": "pillow",
    "antialias": True,
    "channels": "rgb",
    "grey_formula": "pillow",
    "placement": "floor",
    "fill": "#000000",
    "pad_first": False,
    "grey_last": False,
}


def make_recipe(size: tuple[int, int], fields: dict[str, Any]) -> Preprocess:
    """`fields` are those of Preprocess, in any form that options take, with `crop` or `resize`.

    What they leave out is as the resizer's own library does it. Recipes that are the same thing
    come out equal, however they were stated.
    """
    given = {name: value for name, value in fields.items() if value is not None}
    fields = _conventions(given) | given
    crop, resize = fields.pop("crop", 1), fields.pop("resize", None)
    if resize is None:
        resize = resize_for_crop(size, crop)
    elif isinstance(resize, int):  # the side that is shorter in the crop, or a letterbox's longer
        ruling = max(size) if fields.get("fit") == "letterbox" else min(size)
        resize = [side * resize // ruling for side in size]
    for name in fields.keys() & {"mean", "std"}:
        fields[name] = tuple(np.broadcast_to(fields[name], 3).astype(float).tolist())
    if fields.get("fill") not in (None, *PICTURE_FILLS):
        fields["fill"] = fill_colour(fields["fill"])

    fit = fields.get("fit", "cover")
    is_usual = fields.get("rounding") == usual_rounding(fit, resize)
    unused = [name for name, value in _USUAL.items() if fields.get(name) == value]
    unused += _LETTERBOX_ONLY if fit != "letterbox" else ()
    unused += _GREY_ONLY if fields.get("channels") != "grey" else ()
    if fit == "squash" or fields.get("pad_first") or is_usual:
        unused.append("rounding")
    kept = {name: value for name, value in fields.items() if name not in unused}
    return Preprocess((size[0], size[1]), (resize[0], resize[1]), **kept)


def require_relevant(given: dict[str, Any], recipe: Preprocess) -> None:
    """Refuse an option that would change nothing, since its user expects another recipe."""
    for names, applies, needs in (
        (_LETTERBOX_ONLY, recipe.fit == "letterbox", "--preprocess letterbox"),
        (_GREY_ONLY, recipe.channels == "grey", "--channels grey"),
    ):
        idle = {n: given[n] for n in names if given.get(n) not in (None, False, _USUAL[n])}
        if idle and not applies:
            raise InputError(f"{as_flags(idle)} has no effect without {needs}. Add it.")


def options_for(recipe: Preprocess) -> dict[str, Any]:
    """Keywords of `export` that give `recipe` at its size, whatever the checkpoint states."""
    (rows, columns), (height, width) = recipe.resize, recipe.size
    options: dict[str, Any] = {
        "preprocess": "crop" if recipe.fit == "cover" else recipe.fit,
        "resize": rows if (rows, height) == (columns, width) else (rows, columns),
        **{name: getattr(recipe, name) for name in ("interpolation", "mean", "std")},
    }
    if recipe.fit != "cover" and recipe.resize == recipe.size:
        del options["resize"]  # so that it follows a later --size
    for name in ("resizer", "channels", "pad_first"):
        if getattr(recipe, name):
            options[name] = getattr(recipe, name)
    fields = {k: v for k, v in options.items() if k != "preprocess"} | {"fit": recipe.fit}
    plain = make_recipe(recipe.size, fields | {"pad_first": recipe.pad_first})
    usual = _USUAL | {"rounding": usual_rounding(recipe.fit, recipe.resize)}
    for name in ("antialias", "rounding", "crop_offset", *_LETTERBOX_ONLY, *_GREY_ONLY):
        if (value := getattr(recipe, name)) != getattr(plain, name):
            options[name] = usual[name] if value is None else value
    return options


def as_flags(options: dict[str, Any]) -> str:
    """Keywords as they are typed on the command line."""
    words: list[str] = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple | list):
            numbers = [str(number) for number in value]
            words += [f"--{flag}", *(["x".join(numbers)] if name == "resize" else numbers)]
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def _conventions(fields: dict[str, Any]) -> dict[str, Any]:
    resizer, is_letterbox = fields.get("resizer", "pillow"), fields.get("fit") == "letterbox"
    usual: dict[str, str | None]
    if resizer == "opencv":  # as albumentations does; YOLO's letterbox is the same
        usual = {"rounding": "albumentations", "crop_offset": "floor", "grey_formula": "opencv"}
    elif resizer != "pillow":
        usual = {"rounding": "torchvision" if is_letterbox else None, "grey_formula": "torchvision"}
    elif is_letterbox and not fields.get("pad_first"):  # as ImageOps.pad does
        usual = {"rounding": "pillow", "placement": "round", "interpolation": "bicubic"}
    else:
        usual = {}
    return {"interpolation": "bilinear"} | {k: v for k, v in usual.items() if v}

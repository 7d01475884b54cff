"""What training scripts store beside the weights: Microsoft's, Lightning's and users' own."""

from typing import Any

from torch import Tensor

from vitforge.models.loading.metadata.record import (
    Metadata,
    colours,
    pair,
    present,
    section,
    unusual_head,
)

# Where scripts keep their settings, besides the checkpoint's top level.
_SECTIONS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams", "args", "config", "meta")
_CLASS_FIELDS = (
    "classes",
    "class_names",
    "class_to_idx",
    "idx_to_class",
    "label_names",
    "id2label",
    "label2id",
)


def read_microsoft(config: dict[str, Any]) -> Metadata:
    data, test = section(config, "DATA"), section(config, "TEST")
    recipe = present(size=pair(data.get("IMG_SIZE")), interpolation=data.get("INTERPOLATION"))
    if "CROP" in test:
        recipe["preprocess"] = "microsoft"
        recipe |= {"crop": 0.875, "fit": "cover"} if test["CROP"] else {"crop": 1, "fit": "squash"}
    changes = present(QK_SCALE=section(config, "MODEL", "SWIN").get("QK_SCALE"))
    return Metadata(changes=changes, recipe=recipe)


def read_own_script(trainer: dict[str, Any]) -> Metadata:
    """Class names, the task, the size and the recipe, under the names usual for them."""
    names: dict[str, Any] = {}
    recipe: dict[str, Any] = {}
    head = None
    for where, fields in {"": trainer, **{f"{s}.": section(trainer, s) for s in _SECTIONS}}.items():
        for key in _CLASS_FIELDS:
            # A number here is a count of classes, and a string is a path on another machine.
            if not isinstance(fields.get(key), int | str | None):
                names[where + key] = fields[key]
        labels = fields.get("labels")
        if isinstance(labels, list) and {type(label) for label in labels} == {str}:
            names[f"{where}labels"] = labels
        head = head or _head(fields)
        recipe = _recipe(fields, is_command_line=where == "args.") | recipe
    # timm's trainer stores crop_pct even when it is None, which means timm's usual recipe.
    if isinstance(trainer.get("arch"), str) and "crop_pct" in section(trainer, "args"):
        recipe["preprocess"] = "timm"
    return Metadata(recipe=recipe, class_names=names, head=head)


def _head(fields: dict[str, Any]) -> str | None:
    tasks = [fields.get(key) for key in ("task", "task_type", "problem_type")]
    flags = [key for key, value in fields.items() if value is True]
    return next(filter(None, map(unusual_head, tasks + flags)), None)


def _recipe(fields: dict[str, Any], is_command_line: bool) -> dict[str, Any]:
    sizes = [fields.get("img_size"), fields.get("image_size")]
    # Among a module's own arguments, a bare `input_size` is as often a layer's width.
    if is_command_line or not isinstance(fields.get("input_size"), int):
        sizes.append(fields.get("input_size"))
    size = next((size for size in sizes if isinstance(size, int | list | tuple)), None)
    recipe = present(size=pair(size))
    if isinstance(fields.get("crop_pct"), float):
        recipe["crop"] = fields["crop_pct"]
    if fields.get("interpolation") in ("bilinear", "bicubic"):
        recipe["interpolation"] = fields["interpolation"]
    stated = {key: fields.get(key) for key in ("mean", "std")}
    if all(isinstance(value, list | tuple | Tensor) for value in stated.values()):
        for key, value in stated.items():
            recipe[key] = colours(value.flatten().tolist() if isinstance(value, Tensor) else value)
    return recipe

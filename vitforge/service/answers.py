"""A prediction as plain data and files, in the one form that jobs and the server both give."""

import io
from typing import Any

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.decoding import Encoded, decode
from vitforge.data.masks import Mask, as_jpeg, as_png, laid_over
from vitforge.outputs import Outputs, value_count
from vitforge.tasks.results import Prediction
from vitforge.tasks.table import task_of

# The fields that are files, and the end of each one's name.
SUFFIXES = {"mask": ".png", "overlay": ".overlay.jpg", "arrays": ".npz"}
# A job writes named outputs with more values than this to a file, and not into their row.
MAX_VALUES_PER_ROW = 1 << 16
# An overlay is for looking at, so a larger picture is scaled down to this many pixels a side.
OVERLAY_SIDE = 4096


def answer_fields(model: ModelSpec, overlay: bool = False, in_rows: bool = False) -> list[str]:
    """The fields of the model's answers. `in_rows` is for a job, where a row must stay small."""
    task = task_of(model)
    if (
        "outputs" in task.fields
        and in_rows
        and value_count(model.output_shapes) > MAX_VALUES_PER_ROW
    ):
        return ["arrays"]
    return [*task.fields, "overlay"] if overlay and task.has_masks else list(task.fields)


def answer(
    model: ModelSpec, prediction: Prediction, fields: list[str], image: Encoded | None
) -> dict[str, Any]:
    """Those of `fields` that are files are bytes. `image` is needed only for an overlay."""
    mask, outputs, found = prediction.mask, prediction.outputs or {}, dict[str, Any]()
    for name in fields:
        if name == "mask" and mask is not None:
            found[name] = as_png(mask, len(model.classes.names))
        elif name == "overlay" and mask is not None and image:
            found[name] = _overlay(model, image, mask)
        elif name == "arrays":
            found[name] = _as_npz(outputs)
        elif name == "outputs":
            found[name] = {key: values.tolist() for key, values in outputs.items()}
        else:
            value = getattr(prediction, name)
            found[name] = value.tolist() if isinstance(value, np.ndarray) else value
    return found


def _overlay(model: ModelSpec, image: Encoded, mask: Mask) -> bytes:
    recipe = model.preprocess
    picture = decode(image, mask.size, bit_depth=recipe.bit_depth, background=recipe.background)
    picture.thumbnail((OVERLAY_SIDE, OVERLAY_SIDE))
    return as_jpeg(laid_over(picture, mask, len(model.classes.names)))


def _as_npz(outputs: Outputs) -> bytes:
    arrays: dict[str, Any] = outputs
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()

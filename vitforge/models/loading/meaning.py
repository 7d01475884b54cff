"""Decide what a model's outputs mean: its task, and so how many class names it needs."""

import logging
import math

from vitforge.errors import InputError
from vitforge.models.loading.metadata import Metadata
from vitforge.names import OUTPUT, TaskName

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]

_STATED: dict[str | None, TaskName] = {
    "multi-label": "multilabel",
    "regression": "regression",
    "segmentation": "segmentation",
}


def stated_task(given: TaskName | None, metadata: Metadata) -> TaskName | None:
    return given or _STATED.get(metadata.head)


def is_linear_head(metadata: Metadata) -> bool:
    """False where the checkpoint names a kind of head that its tensors alone do not describe."""
    return metadata.head is None or metadata.head in _STATED


def choose_task(stated: TaskName | None, shapes: Shapes, last_operator: str = "") -> TaskName:
    """`last_operator` is the ONNX operator that a head of the model's own ends in."""
    shape = shapes.get(OUTPUT, ())
    task = stated or _evident_task(shape, last_operator)
    if task == "classification" and shape == (1,):
        return "multilabel"
    axes, form = (3, "[classes, rows, columns]") if task == "segmentation" else (1, "a vector")
    if task != "tensors" and len(shape) != axes:
        raise InputError(
            f"For {task}, the model must give each image {form}, but it gives {list(shape)}. "
            "Name another --task; `tensors` takes outputs of any shape."
        )
    if (task, last_operator) in (("classification", "Sigmoid"), ("multilabel", "Softmax")):
        raise InputError(
            f"The model ends in a {last_operator.lower()}, which is not that of {task}. "
            "Leave --task out, or name the other of classification and multilabel."
        )
    return task


def class_count(task: TaskName, shapes: Shapes) -> int:
    """A segmentation with one logit tells two classes apart."""
    if task == "tensors":
        return 0
    return max(shapes[OUTPUT][0], 2) if task == "segmentation" else math.prod(shapes[OUTPUT])


def _evident_task(shape: tuple[int, ...], last_operator: str) -> TaskName:
    if len(shape) != 1:
        if len(shape) == 3:
            log.info("Giving the outputs as tensors. If they are masks, use --task segmentation.")
        return "tensors"
    if last_operator == "Sigmoid":
        return "multilabel"
    if shape == (1,):
        raise InputError(
            "The model has one output, which may be a yes-or-no logit or a quantity. "
            "Say which with --task multilabel or --task regression."
        )
    return "classification"

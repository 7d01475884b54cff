"""Decide what a model's outputs mean: its task, its classes and how its masks are numbered."""

import logging
import math
from dataclasses import replace

from vitforge.bundle import ModelSpec
from vitforge.errors import InputError
from vitforge.models.loading.checkpoints import Checkpoint
from vitforge.models.loading.metadata import Metadata
from vitforge.names import OUTPUT, TaskName
from vitforge.options import ExportOptions

log = logging.getLogger(__name__)

Shapes = dict[str, tuple[int, ...]]

_IGNORE_INDEX = 255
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


def with_mask_numbering(
    spec: ModelSpec, checkpoint: Checkpoint, options: ExportOptions
) -> ModelSpec:
    """A segmentation's ignore index and label shift: the user's, else the checkpoint's."""
    if spec.task != "segmentation":
        if options.ignore_index is not None or options.reduce_labels is not None:
            raise InputError("--ignore-index and --reduce-labels go with --task segmentation.")
        return spec
    count, ignore, reduces = len(spec.classes.names), options.ignore_index, options.reduce_labels
    if ignore is None:
        config, usual = checkpoint.config, _IGNORE_INDEX if count <= _IGNORE_INDEX else 2**16 - 1
        stated = config.get("loss_ignore_index", config.get("semantic_loss_ignore_index", usual))
        ignore = stated if count <= stated < 2**16 else usual
    if not count <= ignore < 2**16:
        raise InputError(
            f"The ignore index is {ignore}, but it must be no class's index, and fit a PNG. "
            f"Use {count} to 65535. If 0 is unlabelled in your masks, use --reduce-labels."
        )
    if reduces is None:
        processor = checkpoint.processor
        reduces = bool(processor.get("do_reduce_labels") or processor.get("reduce_labels"))
    return replace(spec, ignore_index=ignore, reduce_labels=reduces)


def gives_probabilities(task: TaskName | None, last_operator: str) -> bool:
    return task not in (None, "regression", "tensors") and last_operator in ("Softmax", "Sigmoid")

"""What vitforge needs from a task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile
from vitforge.data.loading import LoadedImage
from vitforge.names import Output
from vitforge.options import LabelOptions
from vitforge.outputs import Outputs
from vitforge.precisions import Gate
from vitforge.tasks.results import Figures, Judgement, Prediction


class TaskMetrics(Protocol):
    """A task's running comparison of an engine with the reference.

    The gate checks relative error and finiteness itself, for every task. These are the rest.
    """

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        """Take in one batch. Any of its values may be NaN or infinite."""

    def judge(self, too_few: Judgement | None) -> Judgement:
        """The verdict on an engine whose relative error is within the gate.

        `too_few` is given if there were too few images for a pass. Return it unless the images
        that were seen already show something worse.
        """

    def figures(self) -> Figures: ...


class Task(Protocol):
    name: str
    # The values of `--output` that mean this task.
    outputs: tuple[Output, ...]
    # Whether the model ends in its head, and so has one named class for each logit.
    has_classes: bool

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        """Every image in `folder`, with its label if it has one. `labels` is the user's file."""

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        """A new, empty comparison."""

    def result(self, outputs: Outputs) -> Any:
        """A batch's outputs as `Classifier.logits` or `Classifier.features` returns them."""

    def predictions(self, model: ModelSpec, outputs: Outputs, top_k: int) -> list[Prediction]:
        """What `predict` gives for each image of a batch."""

    def require_predictions(self, model: ModelSpec) -> None:
        """Raise InputError, saying what to use instead, if the task has no `predictions`."""

"""What vitforge needs from a task."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import ClassVar, Protocol

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile, find_images
from vitforge.data.loading import LoadedImage
from vitforge.errors import InputError
from vitforge.options import DEPLOY_EVAL_IMAGES, LabelOptions
from vitforge.outputs import Outputs, finite_rows, take_rows
from vitforge.precisions import Gate
from vitforge.tasks.results import Figures, Judgement, Prediction

# A picture's own width and height, once it is upright.
PictureSize = tuple[int, int]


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


class Task:
    """A subclass overrides what it has. By default there are no labels and no classes to rank."""

    name: ClassVar[str]
    # The fields of a Prediction that it fills.
    fields: ClassVar[tuple[str, ...]] = ()
    # The title of its flips page.
    flips_title: ClassVar[str] = "Images whose answer changed"
    # What its agreement and its flips count, if it has those.
    unit: ClassVar[str] = "images"
    # The most images that `deploy` judges on, unless it is told otherwise.
    eval_images: ClassVar[int] = DEPLOY_EVAL_IMAGES

    @property
    def has_classes(self) -> bool:
        """Whether each logit is one class's score for the whole image, and can be ranked."""
        return "probabilities" in self.fields

    @property
    def has_masks(self) -> bool:
        return "mask" in self.fields

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        """Every image in `folder`, with its label if it has one. `labels` is the user's file."""
        if labels or options != LabelOptions():
            raise InputError(
                f"This bundle outputs {self.name}, which have no classes. "
                "Drop --labels and the options that say how to read labels."
            )
        return [ImageFile(path) for path in find_images(folder)]

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        """A new, empty comparison."""
        raise NotImplementedError

    def demands(self, gate: Gate) -> list[str]:
        """What a pass needs besides a small relative error, as phrases for the report."""
        return []

    def top_k(self, asked: int | None) -> int | None:
        """How many classes a prediction ranks, given what the user asked. None is no ranking."""
        if asked is not None and not self.has_classes:
            raise InputError(
                f"top_k ranks classes, and this bundle's task is {self.name}. Drop it."
            )
        if asked is not None and asked < 1:
            raise InputError(f"top_k must be 1 or more, not {asked}.")
        return asked

    def require_predictions(self, model: ModelSpec) -> None:
        """Raise InputError, saying what to use instead, if `predict` has nothing to give."""

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        """One image's result, from a batch of one. It must not keep a view of `outputs`."""
        raise NotImplementedError


def finite_only(
    images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs
) -> tuple[Sequence[LoadedImage], Outputs, Outputs]:
    """A batch without the images that have a NaN or an infinity, which the gate fails by itself."""
    finite = finite_rows(outputs) & finite_rows(expected)
    if finite.all():
        return images, outputs, expected
    return list(compress(images, finite)), take_rows(outputs, finite), take_rows(expected, finite)

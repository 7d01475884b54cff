"""Regression: one or more numbers an image, judged on their error beside how much they vary."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile
from vitforge.data.label_numbers import images_with_numbers
from vitforge.data.loading import LoadedImage
from vitforge.names import OUTPUT
from vitforge.options import LabelOptions
from vitforge.outputs import Outputs
from vitforge.precisions import FP32, Gate
from vitforge.tasks.limits import GROUPS, Groups, grouped_limit, judge_limits
from vitforge.tasks.results import (
    MAE,
    OF_REFERENCE,
    SPREAD_ERROR,
    Figures,
    Flip,
    Judgement,
    Prediction,
    Score,
    WorstFlips,
)
from vitforge.tasks.task import PictureSize, Task, TaskMetrics, finite_only

# The reference is itself float32, so a difference this small beside a value is only its rounding.
_REFERENCE_ROUNDING = 4 * FP32.gate.rounding
_VALUES_PER_FLIP, _FLIPS = 8, 24

Sums = NDArray[np.float64]


class Regression(Task):
    name = "regression"
    fields = ("labels", "values")
    flips_title = "Images whose values moved most"

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        return images_with_numbers(folder, model.classes, labels, options)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return ValueMetrics(model.classes.names, gate)

    def demands(self, gate: Gate) -> list[str]:
        return [
            f"each value's error within {gate.spread_error:.1%} of its spread over the images",
            f"with labels, a rise in MAE of at most {gate.spread_error / 2:.2%} of that spread",
        ]

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        return Prediction(labels=list(model.classes.names), values=outputs[OUTPUT][0].flatten())


class ValueMetrics:
    """A value's *spread* is its standard deviation over the images, in the reference.

    Relative error alone would pass an engine that always says 1000 for values from 995 to 1005. So
    each value's root-mean-square error is also held against its spread. A value that does not vary
    has none, and is left to the relative error.
    """

    def __init__(self, names: Sequence[str], gate: Gate) -> None:
        self._names, self._gate, self._worst = names, gate, WorstFlips(_FLIPS)
        self._images = 0
        self._mean, self._squared_deviation, self._squared_error = np.zeros((3, len(names)))
        # For each group of labelled images: how many, and the reference's and the engine's errors.
        self._labelled = np.zeros(GROUPS, int)
        self._absolute_errors = np.zeros((GROUPS, 2, len(names)))

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        images, outputs, expected = finite_only(images, outputs, expected)
        for image, ours, theirs in zip(images, outputs[OUTPUT], expected[OUTPUT], strict=True):
            self._add_image(image, np.stack([theirs.reshape(-1), ours.reshape(-1)]).astype(float))

    def judge(self, too_few: Judgement | None) -> Judgement:
        errors, allowed = self._errors_over_spread(), self._gate.spread_error
        if errors.max() > allowed:
            name = self._names[int(errors.argmax())]
            return Judgement(
                "fail",
                f"the error in value {name!r} is {errors.max():.2%} of "
                f"its spread over the images, and the limit is {allowed:.1%}",
            )
        limit = grouped_limit(
            lambda rise: f"MAE rises by {rise:.2%} of the spread, over {allowed / 2:.2%}",
            self._rise_in_mae,
            allowed / 2,
            int(self._labelled.sum()),
            needs_labels=True,
        )
        return judge_limits([limit], too_few)

    def figures(self) -> Figures:
        if not self._images:
            return Figures()
        others = {SPREAD_ERROR: float(self._errors_over_spread().max())} if self._images > 1 else {}
        if labelled := int(self._labelled.sum()):
            errors = self._absolute_errors.sum(0).mean(1) / labelled
            others[OF_REFERENCE[MAE]], others[MAE] = errors.tolist()
        return Figures(labelled, others=others, flipped_images=self._worst.worst_first())

    def _add_image(self, image: LoadedImage, values: Sums) -> None:
        """`values` is the reference's and then the engine's: [2, values]."""
        theirs, ours = values
        self._images += 1
        # Welford's update, which keeps a small spread exact beside a large mean.
        deviation = theirs - self._mean
        self._mean += deviation / self._images
        self._squared_deviation += deviation * (theirs - self._mean)
        errors = np.abs(ours - theirs)
        self._squared_error += np.square(errors)
        label = None
        if isinstance(image.target, tuple):
            group = self._labelled.sum() % GROUPS
            self._labelled[group] += 1
            self._absolute_errors[group] += np.abs(values - image.target)
            label = "; ".join(f"{value:g}" for value in image.target[:_VALUES_PER_FLIP])
        if errors.any():
            largest = np.argsort(-errors)[:_VALUES_PER_FLIP]
            scores = [Score(self._names[n], *values[:, n].tolist()) for n in largest]
            self._worst.add(Flip(image.path, float(errors.max()), scores, label))

    def _errors_over_spread(self) -> Sums:
        return self._over_spread(np.sqrt(self._squared_error / self._images))

    def _rise_in_mae(self, groups: Groups) -> float:
        theirs, ours = self._absolute_errors[groups].sum(0) / max(1, self._labelled[groups].sum())
        return float(self._over_spread(ours - theirs).mean())

    def _over_spread(self, errors: Sums) -> Sums:
        spread = np.sqrt(self._squared_deviation / self._images)
        rounding = _REFERENCE_ROUNDING * np.abs(self._mean)
        counts = (spread > rounding) & (np.abs(errors) > rounding)
        return np.divide(errors, spread, out=np.zeros_like(errors), where=counts)

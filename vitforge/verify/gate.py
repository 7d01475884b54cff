"""The parity gate: from an engine's outputs and the reference's to pass, fail or inconclusive."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vitforge.data.loading import LoadedImage
from vitforge.outputs import Outputs, finite_rows
from vitforge.precisions import Gate
from vitforge.tasks.results import Judgement
from vitforge.tasks.task import TaskMetrics

# A few images, perhaps picked because they are hard, can no more fail an engine than pass it.
# The exception is an error of this many times the limit, which no hard image explains.
GROSS_ERROR_FACTOR = 3


@dataclass
class Comparison:
    """How an engine differed from the reference on the same images.

    It holds what every task is judged on. `metrics` holds what only this task is.
    """

    metrics: TaskMetrics
    images: int = 0
    calibration_images: int = 0
    non_finite: int = 0
    # Sums over the images, by output name.
    squared_error: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    squared_reference: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        """Take in one batch."""
        finite = finite_rows(outputs) & finite_rows(expected)
        self.images += len(images)
        self.non_finite += int((~finite).sum())
        for name in expected:
            ours, theirs = outputs[name][finite].astype(float), expected[name][finite].astype(float)
            self.squared_error[name] += float(np.square(ours - theirs).sum())
            self.squared_reference[name] += float(np.square(theirs).sum())
        self.metrics.add(images, outputs, expected)

    @property
    def logit_error(self) -> float | None:
        """The worst output's relative error, so that a pyramid's large maps hide no small one."""
        references = self.squared_reference
        if self.non_finite or not references or not all(references.values()):
            return None
        return math.sqrt(max(self.squared_error[name] / references[name] for name in references))


def judge(comparison: Comparison, gate: Gate, random_weights: bool) -> Judgement:
    error = comparison.logit_error
    if comparison.non_finite:
        return Judgement("fail", f"{comparison.non_finite} images gave logits that are not finite")
    if not comparison.images:
        return _too_few(comparison, gate)
    if error is None:
        return Judgement("fail", "the reference's logits are all zero")
    too_few = _too_few(comparison, gate) if comparison.images < gate.images else None
    if error > gate.logit_error:
        if too_few and not random_weights and error <= GROSS_ERROR_FACTOR * gate.logit_error:
            return too_few
        return Judgement("fail", f"logit error {error:.3g} is over {gate.logit_error:g}")
    if random_weights:
        return Judgement("pass", "random weights: judged on logit error alone")
    judgement = comparison.metrics.judge(too_few)
    return too_few if too_few and judgement.verdict == "fail" else judgement


def _too_few(comparison: Comparison, gate: Gate) -> Judgement:
    more = gate.images - comparison.images
    reason = f"needs {gate.images} distinct images and had {comparison.images}: give {more} more"
    reason += " (unlabelled ones serve)"
    if comparison.calibration_images:
        reason += f"; {comparison.calibration_images} used in calibration do not count"
    return Judgement("inconclusive", reason, more)

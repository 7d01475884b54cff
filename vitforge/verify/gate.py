"""The parity gate: from an engine's outputs and the reference's to pass, fail or inconclusive."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vitforge.data.loading import LoadedImage
from vitforge.outputs import Outputs
from vitforge.precisions import Gate
from vitforge.tasks.results import Judgement
from vitforge.tasks.task import TaskMetrics, finite_only

# A few images, perhaps picked because they are hard, can no more fail an engine than pass it.
# The exception is an error of this many times the limit, which no hard image explains.
GROSS_ERROR_FACTOR = 3
# Sums are taken in float64, a little at a time, since a whole batch may be hundreds of megabytes.
_VALUES_PER_SUM = 1 << 16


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
        finite, ours, theirs = finite_only(images, outputs, expected)
        self.images += len(images)
        self.non_finite += len(images) - len(finite)
        for name in expected:
            flat, flat_reference = ours[name].reshape(-1), theirs[name].reshape(-1)
            for start in range(0, len(flat), _VALUES_PER_SUM):
                part = slice(start, start + _VALUES_PER_SUM)
                reference = flat_reference[part].astype(float)
                self.squared_error[name] += float(np.square(flat[part] - reference).sum())
                self.squared_reference[name] += float(np.square(reference).sum())
        self.metrics.add(images, outputs, expected)

    @property
    def logit_error(self) -> float | None:
        """The worst output's relative error, so that a pyramid's large maps hide no small one."""
        errors, references = self.squared_error, self.squared_reference
        # An output that is zero throughout, in the engine too, has no error to measure.
        names = [name for name in references if references[name] or errors[name]]
        if self.non_finite or not names or not all(references[name] for name in names):
            return None
        return math.sqrt(max(errors[name] / references[name] for name in names))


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
        return Judgement(
            "fail", f"logit error {error:.3g}{_where(comparison)} is over {gate.logit_error:g}"
        )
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


def _where(comparison: Comparison) -> str:
    """Names the output with the largest error, if there are several."""
    errors, references = comparison.squared_error, comparison.squared_reference
    worst = max(references, key=lambda name: errors[name] / (references[name] or 1))
    return f" in the output {worst!r}" if len(references) > 1 else ""

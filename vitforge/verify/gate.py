"""The parity gate: from counts to pass, fail or inconclusive."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from vitforge.bundle.records import Verdict
from vitforge.precisions import Gate

Z_95 = 1.959964
# Below this many labels, a poor score is too easily bad luck to be blamed on the labels.
MIN_LABELS_FOR_CHANCE = 16


@dataclass
class Counts:
    """What an engine and the reference did on the same images.

    `lost` and `gained` are labelled images that a counted flip made wrong or right.
    """

    images: int = 0
    calibration_images: int = 0
    non_finite: int = 0
    flips: int = 0
    tied_flips: int = 0
    labelled: int = 0
    correct: int = 0
    reference_correct: int = 0
    lost: int = 0
    gained: int = 0
    # One sum an output.
    squared_error: list[float] = field(default_factory=lambda: [0.0])
    squared_reference: list[float] = field(default_factory=lambda: [0.0])
    # For each class: its labelled images, and how many the engine and the reference got right.
    by_class: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def logit_error(self) -> float | None:
        """Of the worst output, so that a pyramid's large maps cannot hide its small ones."""
        if self.non_finite or not all(self.squared_reference):
            return None
        pairs = zip(self.squared_error, self.squared_reference, strict=True)
        return math.sqrt(max(error / reference for error, reference in pairs))


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    more_images: int | None = None


def judge(counts: Counts, gate: Gate, classes: int, random_weights: bool) -> Judgement:
    error = counts.logit_error
    if counts.non_finite:
        return Judgement("fail", f"{counts.non_finite} images gave logits that are not finite")
    if not counts.images:
        return _too_few(counts, gate)
    if error is None:
        return Judgement("fail", "the reference's logits are all zero")
    if error > gate.logit_error:
        return Judgement("fail", f"logit error {error:.3g} is over {gate.logit_error:g}")
    if random_weights:
        return Judgement("pass", "random weights: judged on logit error alone")
    if not classes:
        enough = counts.images >= gate.images
        return (
            Judgement("pass", "features: judged on relative error")
            if enough
            else _too_few(counts, gate)
        )

    labels_fit = not _near_chance(counts, classes)
    limits = [_Limit("agreement", gate.disagreement, counts.images, counts.flips)]
    if counts.labelled and labels_fit:
        limits.append(_Limit("drop", gate.top1_drop, counts.labelled, counts.lost, counts.gained))
    exceeded = [limit for limit in limits if limit.rate > limit.allowed]
    for limit in exceeded:
        if limit.lower_bound() > limit.allowed:
            return Judgement("fail", f"{limit}, beyond sampling noise")
    if not labels_fit:
        return Judgement(
            "inconclusive",
            f"likely label mismatch: the reference itself gets only {counts.reference_correct} of "
            f"{counts.labelled} right. Check that labels count from 0, in the model's class order",
        )
    if counts.images < gate.images:
        return _too_few(counts, gate)
    if exceeded:
        limit = max(exceeded, key=_Limit.more_images)
        kind = "images (unlabelled ones serve)" if limit.name == "agreement" else "labelled images"
        more = limit.more_images()
        return Judgement(
            "inconclusive", f"{limit}; about {more:,} more {kind} would settle it", more
        )
    return Judgement("pass", "every figure is within its limit")


def wilson_lower(events: float, trials: float) -> float:
    """The lower end of the 95% Wilson interval for a proportion."""
    spread = Z_95 * math.sqrt(events * (trials - events) / trials + Z_95**2 / 4)
    return (events + Z_95**2 / 2 - spread) / (trials + Z_95**2)


@dataclass(frozen=True)
class _Limit:
    """`bad` events, less `good` ones where the figure is a paired difference, in `trials`."""

    name: str
    allowed: float
    trials: int
    bad: int
    good: int | None = None

    @property
    def rate(self) -> float:
        return (self.bad - (self.good or 0)) / self.trials

    def lower_bound(self, growth: float = 1) -> float:
        """On the rate, were the sample `growth` times the size with the same proportions."""
        if self.good is None:
            return wilson_lower(self.bad * growth, self.trials * growth)
        # Only images where the two differ carry information: bound the share of those lost.
        differing = self.bad + self.good
        share = wilson_lower(self.bad * growth, differing * growth)
        return (2 * share - 1) * differing / self.trials

    def more_images(self) -> int:
        """How many more would put the whole interval past the limit, if the rate holds."""
        growth = 1.05
        while self.lower_bound(growth) <= self.allowed and growth < 1e9:
            growth *= 1.05
        return math.ceil(self.trials * (growth - 1))

    def __str__(self) -> str:
        if self.name == "agreement":
            return f"agreement {1 - self.rate:.2%} is under {1 - self.allowed:.1%}"
        return f"top-1 drops {100 * self.rate:.2f} points, over {100 * self.allowed:.1f}"


def _too_few(counts: Counts, gate: Gate) -> Judgement:
    more = gate.images - counts.images
    reason = f"needs {gate.images} distinct images and had {counts.images}: give {more} more"
    reason += " (unlabelled ones serve)"
    if counts.calibration_images:
        reason += f"; {counts.calibration_images} used in calibration do not count"
    return Judgement("inconclusive", reason, more)


def _near_chance(counts: Counts, classes: int) -> bool:
    """Whether the reference got less than a tenth of the way from guessing to perfect."""
    if counts.labelled < MIN_LABELS_FOR_CHANCE:
        return False
    return counts.reference_correct / counts.labelled < 1 / classes + 0.1 * (1 - 1 / classes)

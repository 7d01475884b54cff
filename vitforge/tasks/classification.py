"""Single-label classification: one logit per class, judged on agreement and top-1."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile
from vitforge.data.labels import labelled_images
from vitforge.data.loading import LoadedImage
from vitforge.names import OUTPUT
from vitforge.options import LabelOptions
from vitforge.outputs import Outputs, Values, finite_rows
from vitforge.precisions import Gate
from vitforge.tasks.results import ClassRecall, Figures, Flip, Judgement, Prediction
from vitforge.tasks.task import Task, TaskMetrics

Z_95 = 1.959964
# Below this many labels, a poor score is too easily bad luck to be blamed on the labels.
MIN_LABELS_FOR_CHANCE = 16
UNLABELLED = -1


class Classification(Task):
    name = "classification"
    outputs = ("logits",)
    has_classes = True

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        return labelled_images(folder, model.classes, labels, options)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return TopOneMetrics(model.classes.names, gate)

    def result(self, outputs: Outputs) -> Values:
        return outputs[OUTPUT]

    def predictions(self, model: ModelSpec, outputs: Outputs, top_k: int) -> list[Prediction]:
        logits, names = outputs[OUTPUT], model.classes.names
        best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
        probabilities = np.take_along_axis(softmax(logits), best, 1)
        return [
            Prediction(indices, [names[index] for index in indices], row)
            for indices, row in zip(best.tolist(), probabilities.tolist(), strict=True)
        ]

    def require_predictions(self, model: ModelSpec) -> None:
        pass


@dataclass
class TopOneMetrics:
    """Counts of how the engine's and the reference's top classes compare.

    A *flip* is an image that the two give different classes. It is *tied*, and does not count
    against the engine, if the reference's logits for those classes differ only by rounding.
    `lost` and `gained` are labelled images that a counted flip made wrong or right.
    """

    class_names: Sequence[str]
    gate: Gate
    images: int = 0
    flips: int = 0
    tied_flips: int = 0
    labelled: int = 0
    correct: int = 0
    reference_correct: int = 0
    lost: int = 0
    gained: int = 0
    # For each class: its labelled images, and how many the engine and the reference got right.
    by_class: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    flipped_images: list[Flip] = field(default_factory=list)

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        labels = np.array([UNLABELLED if image.label is None else image.label for image in images])
        finite = finite_rows(outputs) & finite_rows(expected)
        self.images += len(images)
        self.labelled += int((labels != UNLABELLED).sum())
        self.flips += int((~finite).sum())
        self.flipped_images += _flips(images, outputs[OUTPUT], expected[OUTPUT])

        reference, labels = expected[OUTPUT][finite].astype(float), labels[finite]
        answer, wanted = outputs[OUTPUT][finite].argmax(1), reference.argmax(1)
        best = reference.max(1)
        gap = best - reference[np.arange(len(reference)), answer]
        flipped = answer != wanted
        tied = flipped & (gap < self.gate.rounding * np.abs(best))
        counted = flipped & ~tied
        self.flips += int(counted.sum())
        self.tied_flips += int(tied.sum())
        self.correct += int((answer == labels).sum())
        self.reference_correct += int((wanted == labels).sum())
        self.lost += int((counted & (wanted == labels)).sum())
        self.gained += int((counted & (answer == labels)).sum())
        for label, ours, theirs in np.stack([labels, answer, wanted], axis=1).tolist():
            if label != UNLABELLED:
                self.by_class[label].update(
                    images=1, right=int(ours == label), reference=int(theirs == label)
                )

    def judge(self, too_few: Judgement | None) -> Judgement:
        gate, labels_fit = self.gate, not self._reference_is_near_chance()
        limits = [_Limit("agreement", gate.disagreement, self.images, self.flips)]
        if self.labelled and labels_fit:
            limits.append(_Limit("drop", gate.top1_drop, self.labelled, self.lost, self.gained))
        exceeded = [limit for limit in limits if limit.rate > limit.allowed]
        for limit in exceeded:
            if limit.lower_bound() > limit.allowed:
                return Judgement("fail", f"{limit}, beyond sampling noise")
        if not labels_fit:
            return Judgement(
                "inconclusive",
                f"likely label mismatch: the reference itself gets only {self.reference_correct} "
                f"of {self.labelled} right. Check that labels count from 0, in the model's class "
                "order",
            )
        if too_few:
            return too_few
        if exceeded:
            limit = max(exceeded, key=_Limit.more_images)
            more, needs_labels = limit.more_images(), limit.name != "agreement"
            kind = "labelled images" if needs_labels else "images (unlabelled ones serve)"
            return Judgement(
                "inconclusive", f"{limit}; about {more:,} more {kind} would settle it", more
            )
        return Judgement("pass", "every figure is within its limit")

    def figures(self) -> Figures:
        def share(count: int, total: int) -> float | None:
            return count / total if total else None

        def recall(index: int, counts: Counter[str]) -> ClassRecall:
            images = counts["images"]
            shares = (counts["right"] / images, counts["reference"] / images)
            return ClassRecall(index, self.class_names[index], images, *shares)

        return Figures(
            labelled_images=self.labelled,
            agreement=share(self.images - self.flips, self.images),
            top1=share(self.correct, self.labelled),
            reference_top1=share(self.reference_correct, self.labelled),
            flips=self.flips,
            tied_flips=self.tied_flips,
            flipped_images=self.flipped_images,
            recall=[recall(index, counts) for index, counts in sorted(self.by_class.items())],
        )

    def _reference_is_near_chance(self) -> bool:
        """Whether the reference got less than a tenth of the way from guessing to perfect."""
        if self.labelled < MIN_LABELS_FOR_CHANCE:
            return False
        chance = 1 / len(self.class_names)
        return self.reference_correct / self.labelled < chance + 0.1 * (1 - chance)


def softmax(logits: Values) -> Values:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def _flips(images: Sequence[LoadedImage], logits: Values, expected: Values) -> Iterator[Flip]:
    for image, ours, theirs in zip(images, logits, expected, strict=True):
        answer, wanted = int(ours.argmax()), int(theirs.argmax())
        if answer != wanted and np.isfinite([ours, theirs]).all():
            shares = softmax(np.stack([ours, theirs]))[:, [answer, wanted]].tolist()
            yield Flip(image.path, image.label, answer, wanted, *map(tuple, shares))


def wilson_lower(events: float, trials: float) -> float:
    """The lower end of the 95% Wilson interval for a proportion."""
    spread = Z_95 * math.sqrt(events * (trials - events) / trials + Z_95**2 / 4)
    return (events + Z_95**2 / 2 - spread) / (trials + Z_95**2)


@dataclass(frozen=True)
class _Limit:
    """A limit on the rate of `bad` events in `trials`.

    For a paired difference, such as the drop in top-1, `good` events offset the bad ones.
    """

    name: str
    allowed: float
    trials: int
    bad: int
    good: int | None = None

    @property
    def rate(self) -> float:
        return (self.bad - (self.good or 0)) / self.trials

    def lower_bound(self, growth: float = 1) -> float:
        """The rate's 95% lower bound, for a sample `growth` times this size with the same rates."""
        if self.good is None:
            return wilson_lower(self.bad * growth, self.trials * growth)
        # Only images where the two differ carry information: bound the share of those lost.
        differing = self.bad + self.good
        share = wilson_lower(self.bad * growth, differing * growth)
        return (2 * share - 1) * differing / self.trials

    def more_images(self) -> int:
        """How many more images would put the whole interval past the limit, if the rate holds."""
        growth = 1.05
        while self.lower_bound(growth) <= self.allowed and growth < 1e9:
            growth *= 1.05
        return math.ceil(self.trials * (growth - 1))

    def __str__(self) -> str:
        if self.name == "agreement":
            return f"agreement {1 - self.rate:.2%} is under {1 - self.allowed:.1%}"
        return f"top-1 drops {100 * self.rate:.2f} points, over {100 * self.allowed:.1f}"

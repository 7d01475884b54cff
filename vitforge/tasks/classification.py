"""Single-label classification: one logit per class, judged on agreement and top-1."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile
from vitforge.data.labels import labelled_images
from vitforge.data.loading import LoadedImage
from vitforge.names import OUTPUT
from vitforge.options import TOP_K, LabelOptions
from vitforge.outputs import Outputs, Values, finite_rows
from vitforge.precisions import Gate
from vitforge.tasks.limits import (
    Limit,
    agreement_limit,
    judge_limits,
    too_large_a_drop,
    wilson_lower,
)
from vitforge.tasks.results import (
    ClassRecall,
    Figures,
    Flip,
    Judgement,
    Prediction,
    Score,
    WorstFlips,
)
from vitforge.tasks.task import PictureSize, Task, TaskMetrics

# Below this many labels, a poor score is too easily bad luck to be blamed on the labels.
MIN_LABELS_FOR_CHANCE = 16
UNLABELLED = -1


class Classification(Task):
    name = "classification"
    fields = ("indices", "labels", "probabilities")
    flips_title = "Images whose class changed"

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        return labelled_images(folder, model.classes, labels, options)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return TopOneMetrics(model.classes.names, gate, bool(model.gives_probabilities))

    def demands(self, gate: Gate) -> list[str]:
        return [
            f"the reference's class on {1 - gate.disagreement:.1%} of the images",
            f"with labels, a drop in top-1 of at most {100 * gate.top1_drop:.1f} point",
        ]

    def top_k(self, asked: int | None) -> int:
        return super().top_k(asked) or TOP_K

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        logits, names = outputs[OUTPUT][0], model.classes.names
        best = np.argsort(-logits, kind="stable")[:top_k]
        probabilities = logits if model.gives_probabilities else softmax(logits)
        indices = best.tolist()
        return Prediction(indices, [names[i] for i in indices], probabilities[best].tolist())


@dataclass
class TopOneMetrics:
    """Counts of how the engine's and the reference's top classes compare.

    A *flip* is an image that the two give different classes. It is *tied*, and does not count
    against the engine, if the reference's logits for those classes differ only by rounding.
    `lost` and `gained` are labelled images that a counted flip made wrong or right.
    """

    class_names: Sequence[str]
    gate: Gate
    are_probabilities: bool = False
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
    flipped_images: WorstFlips = field(default_factory=WorstFlips)

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        labels = np.array([UNLABELLED if image.label is None else image.label for image in images])
        finite = finite_rows(outputs) & finite_rows(expected)
        self.images += len(images)
        self.labelled += int((labels != UNLABELLED).sum())
        self.flips += int((~finite).sum())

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
        for row, is_tied in compress(
            zip(np.flatnonzero(finite).tolist(), tied, strict=True), flipped
        ):
            self._keep_flip(images[row], outputs[OUTPUT][row], expected[OUTPUT][row], bool(is_tied))
        for label, ours, theirs in np.stack([labels, answer, wanted], axis=1).tolist():
            if label != UNLABELLED:
                self.by_class[label].update(
                    images=1, right=int(ours == label), reference=int(theirs == label)
                )

    def judge(self, too_few: Judgement | None) -> Judgement:
        allowed = self.gate.disagreement
        limits = [agreement_limit("agreement", self.flips, self.images, allowed, self.images)]
        if self._reference_is_near_chance():
            mismatch = (
                f"likely label mismatch: the reference itself gets only {self.reference_correct} "
                f"of {self.labelled} right. Check that labels count from 0, in the model's class "
                "order"
            )
            return judge_limits(limits, Judgement("inconclusive", mismatch))
        return judge_limits([*limits, self._drop_limit()] if self.labelled else limits, too_few)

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
            flipped_images=self.flipped_images.worst_first(),
            recall=[recall(index, counts) for index, counts in sorted(self.by_class.items())],
        )

    def _drop_limit(self) -> Limit:
        drop, allowed = (self.lost - self.gained) / self.labelled, self.gate.top1_drop
        differing = self.lost + self.gained

        def lower_bound(growth: float) -> float:
            # Only images where the two differ carry information: bound the share of those lost.
            share = wilson_lower(self.lost * growth, differing * growth)
            return (2 * share - 1) * differing / self.labelled

        excess = too_large_a_drop("top-1", drop, allowed)
        return Limit(excess, drop, allowed, self.labelled, lower_bound, needs_labels=True)

    def _keep_flip(self, image: LoadedImage, ours: Values, theirs: Values, is_tied: bool) -> None:
        """The worst flips are those where the reference most clearly preferred its own class."""
        names, both = self.class_names, np.stack([theirs, ours])
        shares = both if self.are_probabilities else softmax(both)
        wanted, answer = (Score(names[c], *shares[:, c].tolist()) for c in both.argmax(1))
        label = None if image.label is None else names[image.label]
        severity = wanted.reference - answer.reference
        self.flipped_images.add(Flip(image.path, severity, [wanted, answer], label, is_tied))

    def _reference_is_near_chance(self) -> bool:
        """Whether the reference got less than a tenth of the way from guessing to perfect."""
        if self.labelled < MIN_LABELS_FOR_CHANCE:
            return False
        chance = 1 / len(self.class_names)
        return self.reference_correct / self.labelled < chance + 0.1 * (1 - chance)


def softmax(logits: Values) -> Values:
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)

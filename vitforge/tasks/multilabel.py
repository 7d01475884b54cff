"""Multi-label classification: a yes or a no for each class. One logit is a binary classifier."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile
from vitforge.data.label_sets import images_with_label_sets
from vitforge.data.loading import LoadedImage
from vitforge.names import OUTPUT
from vitforge.options import LabelOptions
from vitforge.outputs import Outputs, Values
from vitforge.precisions import Gate
from vitforge.tasks.limits import (
    ALL_GROUPS,
    GROUPS,
    Groups,
    agreement_limit,
    grouped_limit,
    judge_limits,
    too_large_a_drop,
)
from vitforge.tasks.results import (
    ACCURACY,
    MAP,
    OF_REFERENCE,
    POSITIVE_AGREEMENT,
    Figures,
    Flip,
    Judgement,
    Prediction,
    Score,
    WorstFlips,
)
from vitforge.tasks.task import PictureSize, Task, TaskMetrics, finite_only

_CLASSES_PER_FLIP = 8


class MultiLabel(Task):
    name = "multilabel"
    fields = ("indices", "labels", "probabilities", "positives")
    flips_title = "Images whose labels changed"
    unit = "decisions"

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        return images_with_label_sets(folder, model.classes, labels, options)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return DecisionMetrics(model, gate)

    def demands(self, gate: Gate) -> list[str]:
        return [
            f"the reference's yes or no in {1 - gate.disagreement:.1%} of all decisions, and in "
            f"{1 - 2 * gate.disagreement:.1%} of those where either says yes",
            f"with labels, a drop in mAP of at most {100 * gate.top1_drop:.1f} point",
        ]

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        logits, names = outputs[OUTPUT].reshape(-1), model.classes.names
        chosen = np.argsort(-logits, kind="stable")[:top_k] if top_k else np.arange(len(logits))
        return Prediction(
            chosen.tolist(),
            [names[index] for index in chosen],
            _probabilities(model, logits[chosen]).tolist(),
            positives=[names[index] for index in np.flatnonzero(logits > threshold(model))],
        )


class DecisionMetrics:
    """A *decision* is one class's yes or no for one image, and a *flip* is one that changed.

    A flip is tied, and not counted, if the reference's probability is within the gate's tie margin
    of one half. With many classes nearly every decision is an easy no, so flips are also held
    against the *positives*: the decisions where either says yes, and at least one an image.
    """

    def __init__(self, model: ModelSpec, gate: Gate) -> None:
        self._model, self._gate, self._worst = model, gate, WorstFlips()
        self._images = self._positives = self._flips = self._tied = 0
        # Average precision ranks all the labelled images, so their scores are kept: [2, classes].
        self._scores: list[Values] = []
        self._truths: list[NDArray[np.bool_]] = []

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        images, outputs, expected = finite_only(images, outputs, expected)
        for image, ours, theirs in zip(images, outputs[OUTPUT], expected[OUTPUT], strict=True):
            self._add_image(image, np.stack([theirs.reshape(-1), ours.reshape(-1)]))

    def judge(self, too_few: Judgement | None) -> Judgement:
        gate, flips, images = self._gate, self._flips, self._images
        limits = [
            agreement_limit("agreement", flips, self._decisions, gate.disagreement, images),
            agreement_limit(
                POSITIVE_AGREEMENT, flips, self._positives, 2 * gate.disagreement, images
            ),
        ]
        if self._truths:
            limits.append(
                grouped_limit(
                    lambda drop: too_large_a_drop(MAP, drop, gate.top1_drop),
                    lambda groups: float(np.subtract(*self._mean_average_precisions(groups))),
                    gate.top1_drop,
                    len(self._truths),
                    needs_labels=True,
                )
            )
        return judge_limits(limits, too_few)

    def figures(self) -> Figures:
        if not self._images:
            return Figures()
        others, is_binary = {}, len(self._model.classes.names) == 1
        if not is_binary:
            others[POSITIVE_AGREEMENT] = 1 - self._flips / self._positives
        if np.any(self._truths):
            others[OF_REFERENCE[MAP]], others[MAP] = self._mean_average_precisions(ALL_GROUPS)
        if self._truths and is_binary:
            right = (np.stack(self._scores) > threshold(self._model)) == np.stack(self._truths)[
                :, None
            ]
            others[OF_REFERENCE[ACCURACY]], others[ACCURACY] = right.mean((0, 2)).tolist()
        return Figures(
            labelled_images=len(self._truths),
            agreement=1 - self._flips / self._decisions,
            flips=self._flips,
            tied_flips=self._tied,
            others=others,
            flipped_images=self._worst.worst_first(),
        )

    @property
    def _decisions(self) -> int:
        return self._images * len(self._model.classes.names)

    def _add_image(self, image: LoadedImage, logits: Values) -> None:
        """`logits` is the reference's and then the engine's: [2, classes]."""
        names, says_yes = self._model.classes.names, logits > threshold(self._model)
        self._images += 1
        self._positives += max(1, int(says_yes.any(0).sum()))
        label = None
        if isinstance(image.target, frozenset):
            self._scores.append(logits)
            self._truths.append(np.isin(np.arange(len(names)), list(image.target)))
            label = "; ".join(names[index] for index in sorted(image.target)) or "none"
        if not len(flipped := np.flatnonzero(says_yes[0] != says_yes[1])):
            return
        shares = _probabilities(self._model, logits[:, flipped])
        margins = np.abs(shares[0] - 0.5)
        tied = int((margins < self._gate.tie_margin).sum())
        self._flips += len(flipped) - tied
        self._tied += tied
        clearest = np.argsort(-margins)[:_CLASSES_PER_FLIP]
        scores = [Score(names[flipped[n]], *shares[:, n].tolist()) for n in clearest]
        self._worst.add(Flip(image.path, float(margins.max()), scores, label, tied == len(flipped)))

    def _mean_average_precisions(self, groups: Groups) -> tuple[float, float]:
        """The reference's and the engine's, over the classes that some image is labelled with."""
        rows = groups[np.arange(len(self._truths)) % GROUPS]
        scores, truths = np.stack(self._scores)[rows], np.stack(self._truths)[rows]
        present = np.flatnonzero(truths.any(0))
        theirs, ours = (
            sum(average_precision(scores[:, side, c], truths[:, c]) for c in present)
            / max(1, len(present))
            for side in range(2)
        )
        return theirs, ours


def threshold(model: ModelSpec) -> float:
    """The output above which the answer is yes."""
    return 0.5 if model.gives_probabilities else 0.0


def average_precision(scores: Values, truths: NDArray[np.bool_]) -> float:
    """The mean, over the true images, of the precision among all that score at least as high."""
    everyone, true = np.sort(scores), np.sort(scores[truths])
    hits, answers = (len(each) - np.searchsorted(each, true) for each in (true, everyone))
    return float((hits / answers).mean())


def _probabilities(model: ModelSpec, logits: Values) -> Values:
    # This is the sigmoid, written so that no logit overflows.
    return logits if model.gives_probabilities else np.exp(-np.logaddexp(0, -logits))

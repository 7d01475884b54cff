"""Semantic segmentation: a class for each pixel, judged on pixel agreement and mIoU."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.folders import ImageFile, MaskFile
from vitforge.data.label_masks import MaskNumbering, images_with_masks, read_mask
from vitforge.data.loading import LoadedImage
from vitforge.data.masks import Mask, pixel_counts
from vitforge.names import OUTPUT
from vitforge.options import DEPLOY_EVAL_MASKS, LabelOptions
from vitforge.outputs import Outputs, Values
from vitforge.precisions import Gate
from vitforge.tasks.limits import (
    ALL_GROUPS,
    GROUPS,
    Groups,
    grouped_limit,
    judge_limits,
    too_large_a_drop,
    too_little,
)
from vitforge.tasks.multilabel import threshold
from vitforge.tasks.results import (
    MIOU,
    OF_REFERENCE,
    Figures,
    Flip,
    Judgement,
    Prediction,
    Score,
    WorstFlips,
)
from vitforge.tasks.task import PictureSize, Task, TaskMetrics, finite_only
from vitforge.tasks.upsampling import mask_of, winners

# The steps down and across that the reference is moved by, to see whether it then fits better.
_SHIFTS = {"in place": (0, 0), "up": (1, 0), "down": (-1, 0), "left": (0, 1), "right": (0, -1)}
# Rounding noise fits a moved reference worse, never this much better.
_BETTER_FIT = 0.95
# Under this mIoU for the reference, the labels are probably numbered in another way.
_DOUBTFUL_MIOU = 0.1
_FLIPS, _CLASSES_PER_FLIP, _FLIP_SIDE = 24, 4, 512


class Segmentation(Task):
    name = "segmentation"
    fields = ("mask", "indices", "labels", "shares")
    flips_title = "Images whose masks differ most"
    unit = "pixels"
    eval_images = DEPLOY_EVAL_MASKS

    def read_labels(
        self, model: ModelSpec, folder: Path, labels: Path | None, options: LabelOptions
    ) -> list[ImageFile]:
        return images_with_masks(folder, _numbering(model), labels, options)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return MaskMetrics(model, gate)

    def demands(self, gate: Gate) -> list[str]:
        return [
            f"the reference's class on {1 - gate.disagreement:.1%} of the pixels",
            "no shift of the masks",
            f"with labels, a drop in mIoU of at most {100 * gate.top1_drop:.1f} point",
        ]

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        names, scores = model.classes.names, _scores(model, outputs[OUTPUT][0])
        mask = mask_of(scores, model.preprocess, size, hidden_value(model))
        counts = pixel_counts(mask, len(names))
        present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
        shares = (counts[present] / mask.size).tolist()
        return Prediction(present, [names[i] for i in present], mask=mask, shares=shares)


class MaskMetrics:
    """Agreement is counted on the model's own grid of scores, and mIoU on the label's pixels.

    A pixel that changes class is tied, and not counted, if the reference's two scores differ by
    less than rounding, or than the gate's tie margin times the spread of that image's scores.

    Masks of large regions can be shifted by a whole token and still agree on 99% of their pixels.
    So the map of winning scores is also compared with the reference's, moved one step each way.
    """

    def __init__(self, model: ModelSpec, gate: Gate) -> None:
        self._model, self._gate, self._worst = model, gate, WorstFlips(_FLIPS)
        self._images = self._labelled = self._tied = 0
        self._pixels, self._flips = np.zeros((2, GROUPS), int)
        self._misfits = dict.fromkeys(_SHIFTS, 0.0)
        # For each group of labelled images: [reference and engine, intersection and union, class].
        self._areas = np.zeros((GROUPS, 2, 2, len(model.classes.names)), int)

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        images, outputs, expected = finite_only(images, outputs, expected)
        for image, *logits in zip(images, expected[OUTPUT], outputs[OUTPUT], strict=True):
            theirs, ours = (_scores(self._model, each) for each in logits)
            self._compare(image, theirs, ours)
            if isinstance(image.target, MaskFile):
                self._score(
                    read_mask(image.target, image.path, _numbering(self._model)), theirs, ours
                )

    def judge(self, too_few: Judgement | None) -> Judgement:
        gate, misfits = self._gate, self._misfits
        if min(misfits.values()) < _BETTER_FIT * misfits["in place"]:
            way = min(misfits, key=misfits.__getitem__)
            return Judgement("fail", f"its masks are shifted: they fit the reference's moved {way}")
        agreement = grouped_limit(
            lambda share: too_little("pixel agreement", share, gate.disagreement),
            self._disagreement,
            gate.disagreement,
            self._images,
        )
        drop = grouped_limit(
            lambda drop: too_large_a_drop(MIOU, drop, gate.top1_drop),
            lambda groups: float(np.subtract(*self._mean_ious(groups))),
            gate.top1_drop,
            self._labelled,
            needs_labels=True,
        )
        judgement = judge_limits([agreement, drop], too_few)
        reference = self._mean_ious(ALL_GROUPS)[0]
        if judgement.verdict == "pass" and self._labelled and reference < _DOUBTFUL_MIOU:
            return Judgement(
                "pass",
                f"{judgement.reason}, but the reference's own mIoU is only {reference:.1%}. Check "
                "how the label masks number their classes (--reduce-labels)",
            )
        return judgement

    def figures(self) -> Figures:
        if not self._images:
            return Figures()
        others = {}
        if self._areas.any():
            others[OF_REFERENCE[MIOU]], others[MIOU] = self._mean_ious(ALL_GROUPS)
        return Figures(
            labelled_images=self._labelled,
            agreement=1 - self._disagreement(ALL_GROUPS),
            flips=int(self._flips.sum()),
            tied_flips=self._tied,
            others=others,
            flipped_images=self._worst.worst_first(),
        )

    def _compare(self, image: LoadedImage, theirs: Values, ours: Values) -> None:
        (wanted, best), (answer, our_best) = winners(theirs), winners(ours)
        ys, xs = np.nonzero(wanted != answer)
        gaps = best[ys, xs] - theirs[answer[ys, xs], ys, xs]
        stride = math.ceil(max(best.shape) / 32)
        margin = self._gate.tie_margin * theirs[:, ::stride, ::stride].std()
        tied = int((gaps < np.maximum(margin, self._gate.rounding * np.abs(best[ys, xs]))).sum())
        group = self._images % GROUPS
        self._images += 1
        self._pixels[group] += best.size
        self._flips[group] += len(gaps) - tied
        self._tied += tied
        self._add_misfits(best, our_best)
        if len(gaps):
            self._keep_flip(image, wanted, answer, is_tied=tied == len(gaps))

    def _add_misfits(self, theirs: Values, ours: Values) -> None:
        """The variance of the difference, so that a constant bias does not pass for a shift."""
        if min(theirs.shape) < 3:
            return
        # A shifted map's border holds anything, and would drown the evidence from the rest.
        (height, width), (top, left) = theirs.shape, (max(1, side // 16) for side in theirs.shape)
        inner = ours[top:-top, left:-left]
        for way, (down, across) in _SHIFTS.items():
            moved = theirs[top + down : height - top + down, left + across : width - left + across]
            self._misfits[way] += float((inner - moved).var(dtype=float))

    def _keep_flip(self, image: LoadedImage, wanted: Mask, answer: Mask, is_tied: bool) -> None:
        names, changed = self._model.classes.names, wanted != answer
        areas = (
            np.stack([pixel_counts(mask, len(names)) for mask in (wanted, answer)]) / wanted.size
        )
        involved = pixel_counts(np.stack([wanted[changed], answer[changed]]), len(names))
        most = np.argsort(-involved)[: min(_CLASSES_PER_FLIP, np.count_nonzero(involved))]
        scores = [Score(names[index], *areas[:, index].tolist()) for index in most]
        stride = math.ceil(max(wanted.shape) / _FLIP_SIDE)
        masks = wanted[::stride, ::stride].copy(), answer[::stride, ::stride].copy()
        self._worst.add(Flip(image.path, float(changed.mean()), scores, None, is_tied, masks))

    def _score(self, truth: Mask, theirs: Values, ours: Values) -> None:
        """Pixels that are unlabelled, or that a crop hid, hold `classes` and are left out."""
        classes, size = len(self._model.classes.names), (truth.shape[1], truth.shape[0])
        for side, scores in enumerate((theirs, ours)):
            mask = mask_of(scores, self._model.preprocess, size, truth.dtype.type(classes))
            counts = (truth < classes) & (mask < classes)
            answers, labels = mask[counts], truth[counts]
            both = pixel_counts(answers[answers == labels], classes)
            either = pixel_counts(answers, classes) + pixel_counts(labels, classes) - both
            self._areas[self._labelled % GROUPS, side] += (both, either)
        self._labelled += 1

    def _disagreement(self, groups: Groups) -> float:
        return float(self._flips[groups].sum() / max(1, self._pixels[groups].sum()))

    def _mean_ious(self, groups: Groups) -> tuple[float, float]:
        """The reference's and the engine's, over the classes in the labels or the reference.

        A few stray pixels of a further class would otherwise add a whole zero to the engine's.
        """
        areas = self._areas[groups].sum(0)
        present = areas[0, 1] > 0
        both, either = areas[:, 0, present], areas[:, 1, present]
        theirs, ours = (both / np.maximum(either, 1)).sum(1) / max(1, present.sum())
        return float(theirs), float(ours)


def hidden_value(model: ModelSpec) -> np.unsignedinteger[Any]:
    """What a mask holds where the model saw nothing, in the narrowest type that fits the classes.

    It is the ignore index, unless no PNG can hold that, as with PyTorch's usual -100.
    """
    classes, ignored = len(model.classes.names), model.ignore_index
    if ignored is None or not 0 <= ignored < 1 << 16:
        ignored = 255 if classes <= 255 else 65535
    return np.uint8(ignored) if max(classes, ignored) <= 255 else np.uint16(ignored)


def _numbering(model: ModelSpec) -> MaskNumbering:
    classes = len(model.classes.names)
    return MaskNumbering(classes, int(hidden_value(model)), bool(model.reduce_labels))


def _scores(model: ModelSpec, logits: Values) -> Values:
    """A score for each class. One logit becomes two, of which the first is its threshold."""
    if len(logits) > 1:
        return logits
    return np.concatenate([np.full_like(logits, threshold(model)), logits])

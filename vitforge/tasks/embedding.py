"""Embeddings: one vector an image, judged on cosine similarity and on nearest neighbours."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitforge.bundle import ModelSpec
from vitforge.data.loading import LoadedImage
from vitforge.outputs import Outputs
from vitforge.precisions import Gate
from vitforge.tasks.limits import agreement_limit, judge_limits
from vitforge.tasks.results import (
    COSINE,
    LEAST_COSINE,
    NEIGHBOUR_AGREEMENT,
    Figures,
    Judgement,
    Prediction,
)
from vitforge.tasks.task import PictureSize, Task, TaskMetrics, finite_only

EMBEDDING = "embedding"
# Neighbours are sought among the first images of the sample, which is in a shuffled order.
NEIGHBOUR_SAMPLE = 1024
# One image's error may be this many times the limit on the error over all images.
_WORST_IMAGE_FACTOR = 5

Vectors = NDArray[np.float64]


class Embedding(Task):
    name = "embeddings"
    fields = ("values",)

    def metrics(self, model: ModelSpec, gate: Gate) -> TaskMetrics:
        return EmbeddingMetrics(gate)

    def demands(self, gate: Gate) -> list[str]:
        return [
            f"a cosine similarity of {_least_cosine(gate):.8g} on every image",
            f"the reference's nearest neighbour for {1 - gate.disagreement:.1%} of the images",
        ]

    def prediction(
        self, model: ModelSpec, outputs: Outputs, size: PictureSize, top_k: int | None
    ) -> Prediction:
        return Prediction(values=outputs[EMBEDDING][0].flatten())


class EmbeddingMetrics:
    """Embeddings often share a large common part, which keeps relative error and cosine similarity
    looking good in an engine that has lost what tells images apart. The neighbours show that.
    """

    def __init__(self, gate: Gate) -> None:
        self._gate, self._images = gate, 0
        self._cosine_sum, self._least_cosine = 0.0, 1.0
        self._ours: list[Vectors] = []
        self._theirs: list[Vectors] = []

    def add(self, images: Sequence[LoadedImage], outputs: Outputs, expected: Outputs) -> None:
        images, outputs, expected = finite_only(images, outputs, expected)
        if not images:
            return
        ours, theirs = (_unit(x[EMBEDDING].reshape(len(images), -1)) for x in (outputs, expected))
        # For unit vectors this is the dot product, but it also gives 1 for two zero vectors.
        cosines = 1 - np.square(ours - theirs).sum(1) / 2
        self._images += len(images)
        self._cosine_sum += float(cosines.sum())
        self._least_cosine = min(self._least_cosine, float(cosines.min()))
        room = NEIGHBOUR_SAMPLE - len(self._ours)
        self._ours.extend(ours[:room])
        self._theirs.extend(theirs[:room])

    def judge(self, too_few: Judgement | None) -> Judgement:
        if self._least_cosine < (least := _least_cosine(self._gate)):
            found = f"one image's cosine similarity is {self._least_cosine:.8g}"
            return Judgement("fail", f"{found}, under {least:.8g}")
        count, allowed = len(self._ours), self._gate.disagreement
        limit = agreement_limit(NEIGHBOUR_AGREEMENT, self._changed(), count, allowed, count)
        judgement = judge_limits([limit], too_few)
        if judgement.verdict == "inconclusive" and count == NEIGHBOUR_SAMPLE:
            return Judgement("fail", limit.excess)  # further images would not be looked at
        return judgement

    def figures(self) -> Figures:
        if not self._images:
            return Figures()
        others = {COSINE: self._cosine_sum / self._images, LEAST_COSINE: self._least_cosine}
        if self._images > 2:
            others[NEIGHBOUR_AGREEMENT] = 1 - self._changed() / len(self._ours)
        return Figures(others=others)

    def _changed(self) -> int:
        """How many images the engine gives a nearest neighbour that the reference puts further off.

        Two neighbours are tied if their distances differ by a small share of the usual distance
        between two images.
        """
        if len(self._ours) <= 2:
            return 0
        chosen = _distances(np.stack(self._ours)).argmin(1)
        distances = _distances(np.stack(self._theirs))
        margin = self._gate.spread_error / 4 * np.median(distances)
        further = distances[np.arange(len(chosen)), chosen] - distances.min(1)
        return int((further > margin).sum())


def _least_cosine(gate: Gate) -> float:
    return 1 - (_WORST_IMAGE_FACTOR * gate.logit_error) ** 2 / 2


def _unit(rows: NDArray[np.float32]) -> Vectors:
    vectors = rows.astype(float)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)


def _distances(vectors: Vectors) -> Vectors:
    """Between every two. An image is not its own neighbour, so the diagonal is infinite."""
    centred = vectors - vectors.mean(0)  # or the subtraction below would lose small distances
    squares = np.square(centred).sum(1)
    distances = np.sqrt(np.maximum(squares[:, None] + squares - 2 * centred @ centred.T, 0))
    np.fill_diagonal(distances, np.inf)
    return distances

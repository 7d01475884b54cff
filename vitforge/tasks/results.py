"""The records that tasks give to users and to the parity gate."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vitforge.bundle.records import Verdict
from vitforge.data.masks import Mask
from vitforge.outputs import Outputs, Values

# The keys of `Figures.others`, and so of `ParityReport.figures`.
MAP, MAE, MIOU, ACCURACY = "mAP", "MAE", "mIoU", "accuracy"
POSITIVE_AGREEMENT, SPREAD_ERROR = "agreement on positives", "error over spread"
COSINE, LEAST_COSINE = "cosine similarity", "least cosine similarity"
NEIGHBOUR_AGREEMENT = "nearest-neighbour agreement"
# For each figure that needs labels, the key of the reference's own score.
OF_REFERENCE = {name: f"reference {name}" for name in (MAP, MAE, MIOU, ACCURACY)}


@dataclass(frozen=True)
class Prediction:
    """One image's result. What the model's task does not give is empty or None.

    - Classification: `indices`, `labels` and `probabilities` of the likeliest classes, best first.
    - Multi-label: the same for every class in the model's order, or for the `top_k` likeliest if
      that was given. `positives` names all the classes whose probability is over one half.
    - Regression: `values`, which `labels` names. An embedding has `values` alone.
    - Segmentation: `mask`, the class index of each pixel of the picture. `indices` and `labels`
      are the classes in it, largest first, and `shares` is how much of the picture each covers.
    - Tensors: `outputs`, by name.
    """

    indices: list[int] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    positives: list[str] | None = None
    values: Values | None = None
    mask: Mask | None = None
    shares: list[float] | None = None
    outputs: Outputs | None = None


@dataclass(frozen=True)
class Judgement:
    """`more_images` is about how many more would settle an inconclusive verdict."""

    verdict: Verdict
    reason: str
    more_images: int | None = None


class Score(NamedTuple):
    """What the reference and the engine each gave one class or value."""

    name: str
    reference: float
    engine: float


@dataclass(frozen=True)
class Flip:
    """An image that the engine answered differently from the reference.

    A larger `severity` is worse. `label` is the user's own, as text. A tied flip does not count
    against the engine. `masks` are the reference's and the engine's, over the model's input.
    """

    path: Path
    severity: float
    scores: list[Score]
    label: str | None = None
    is_tied: bool = False
    masks: tuple[Mask, Mask] | None = None


class WorstFlips:
    """Keeps only the worst `most`, so that memory does not grow with the images."""

    def __init__(self, most: int = 200) -> None:
        self._most, self._flips = most, list[Flip]()

    def add(self, flip: Flip) -> None:
        self._flips.append(flip)
        if len(self._flips) >= 2 * self._most:
            self._flips = self.worst_first()

    def worst_first(self) -> list[Flip]:
        return sorted(self._flips, key=lambda flip: (flip.is_tied, -flip.severity))[: self._most]


@dataclass(frozen=True)
class ClassRecall:
    index: int
    name: str
    images: int
    recall: float
    reference_recall: float


@dataclass(frozen=True)
class Figures:
    """What a task measured in a parity run. A task leaves unset the figures that it lacks.

    `agreement` and the counts of flips are of the task's own unit: images, decisions or pixels.
    """

    labelled_images: int = 0
    agreement: float | None = None
    top1: float | None = None
    reference_top1: float | None = None
    flips: int | None = None
    tied_flips: int | None = None
    others: dict[str, float] = field(default_factory=dict)
    flipped_images: list[Flip] = field(default_factory=list)
    recall: list[ClassRecall] = field(default_factory=list)

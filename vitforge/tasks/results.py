"""The records that tasks give to users and to the parity gate."""

from dataclasses import dataclass, field
from pathlib import Path

from vitforge.bundle.records import Verdict


@dataclass(frozen=True)
class Prediction:
    """One image's likeliest classes, best first."""

    indices: list[int]
    labels: list[str]
    probabilities: list[float]


@dataclass(frozen=True)
class Judgement:
    """`more_images` is about how many more would settle an inconclusive verdict."""

    verdict: Verdict
    reason: str
    more_images: int | None = None


@dataclass(frozen=True)
class Flip:
    """An image whose class changed.

    `answer` is the engine's class and `wanted` the reference's. Each pair of probabilities is of
    those two classes, in that order.
    """

    path: Path
    label: int | None
    answer: int
    wanted: int
    probabilities: tuple[float, float]
    reference_probabilities: tuple[float, float]


@dataclass(frozen=True)
class ClassRecall:
    index: int
    name: str
    images: int
    recall: float
    reference_recall: float


@dataclass(frozen=True)
class Figures:
    """What a task measured in a parity run. A task leaves unset the figures that it lacks."""

    labelled_images: int = 0
    agreement: float | None = None
    top1: float | None = None
    reference_top1: float | None = None
    flips: int | None = None
    tied_flips: int | None = None
    others: dict[str, float] = field(default_factory=dict)
    flipped_images: list[Flip] = field(default_factory=list)
    recall: list[ClassRecall] = field(default_factory=list)

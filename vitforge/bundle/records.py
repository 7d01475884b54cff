"""The records of a manifest. Their field names are the stored format: see docs/bundle.md."""

import hashlib
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from vitforge.data.classes import Classes
from vitforge.data.preprocess import Pixels, Preprocess
from vitforge.names import Input, Output, TaskName

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class ModelSpec:
    """What a bundle computes. Changing any of it starts the bundle afresh.

    `task` is None for a single-label classifier and for features, which `output` tells apart.
    `head_inputs` is set for a model with its own head: the outputs of the backbone that it reads.
    `gives_probabilities` says that such a head already ends in a softmax or a sigmoid.
    `ignore_index` marks a mask's unlabelled pixels. With `reduce_labels`, label masks instead use 0
    for those, and count classes from 1.
    """

    name: str
    architecture: dict[str, Any]
    preprocess: Preprocess
    classes: Classes
    max_batch: int
    random_weights: bool
    input: Input
    output: Output
    output_shapes: dict[str, tuple[int, ...]]
    task: TaskName | None = None
    head_inputs: dict[str, tuple[int, ...]] | None = None
    gives_probabilities: bool | None = None
    ignore_index: int | None = None
    reduce_labels: bool | None = None

    @property
    def backbone_shapes(self) -> dict[str, tuple[int, ...]]:
        """The outputs of the part that runs as our own model, which is all unless it has a head."""
        return self.head_inputs or self.output_shapes

    @property
    def input_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.input == "uint8" else np.float32)

    @property
    def output_widths(self) -> list[int]:
        return [math.prod(shape) for shape in self.output_shapes.values()]

    def input_shape(self, batch: int) -> tuple[int, ...]:
        height, width = self.preprocess.size
        return (batch, height, width, 3) if self.input == "uint8" else (batch, 3, height, width)

    def as_input(self, pixels: Pixels) -> NDArray[Any]:
        """uint8 [N, H, W, 3] as the engines take it."""
        return pixels if self.input == "uint8" else self.preprocess.normalise(pixels)


@dataclass(frozen=True)
class Target:
    """Where something runs. In an engine's target, None means any hardware or version.

    A `remote` target is a server, whose backend is its URL. It is never stored.
    """

    backend: str
    device: Literal["cpu", "cuda", "remote"]
    hardware: str | None = None
    version: str | None = None

    def admits(self, here: "Target") -> bool:
        return (
            (self.backend, self.device) == (here.backend, here.device)
            and self.hardware in (None, here.hardware)
            and self.version in (None, here.version)
        )

    def __str__(self) -> str:
        backend = f"{self.backend} {self.version}" if self.version else self.backend
        return f"{backend} on {self.hardware or self.device}"


@dataclass(frozen=True)
class Artifact:
    """A file of the bundle.

    `sources` are the hashes of the artifacts that it was made from. `recipe` is a hash of its other
    inputs, such as settings and vitforge's version.
    """

    kind: str
    file: str
    sha256: str
    size: int
    precision: str | None = None
    target: Target | None = None
    sources: tuple[str, ...] = ()
    recipe: str = ""
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, kind: str, file: str, data: bytes, **fields: Any) -> "Artifact":
        return cls(kind, file, hashlib.sha256(data).hexdigest(), len(data), **fields)


@dataclass(frozen=True)
class SelfCheck:
    """An engine ran the probe images on a device. `fault` says what was wrong, if anything."""

    engine: str
    target: Target
    fault: str | None = None


@dataclass(frozen=True)
class ParityReport:
    """One engine, or one simulated graph, against a reference.

    Figures are fractions. Those that the task does not have, or that were not measured, are None.
    """

    engine: str
    target: Target
    precision: str
    simulated: bool
    reference: str
    image_set: str
    verdict: Verdict
    reason: str
    images: int
    labelled_images: int
    agreement: float | None
    top1: float | None
    reference_top1: float | None
    logit_error: float | None
    flips: int | None
    tied_flips: int | None
    more_images: int | None = None
    calibration_images: int = 0
    unreadable_images: int = 0
    # The task's other figures by name, such as mAP or mIoU.
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        where = f"{self.target.backend} {self.target.device}"
        return f"{self.precision}.onnx" if self.simulated else f"{where} {self.precision}"


@dataclass(frozen=True)
class Timing:
    """Milliseconds per batch. `scope` is "engine" (input on the device) or "with copies"."""

    engine: str
    target: Target
    machine: str
    batch: int
    scope: str
    runs: int
    p50_ms: float
    p99_ms: float
    images_per_second: float

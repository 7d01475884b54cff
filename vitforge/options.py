"""The settings that the Python functions and the commands share, with their defaults."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from vitforge.errors import InputError
from vitforge.names import Input, Output, TaskName

MAX_BATCH, MAX_BATCH_LIMIT = 64, 1024
CALIBRATION_IMAGES = 512
DEPLOY_EVAL_IMAGES = 2000
# Calibration's error budget. It is well under the INT8 gate's 0.10, because an engine with that
# much error seldom passes on agreement.
MAX_LOGIT_ERROR = 0.045
BENCH_BATCHES = (1, 8, 64)
BENCH_SECONDS = 2.0
TOP_K = 5
HOST, PORT = "127.0.0.1", 8000
API_KEY_VARIABLE = "VITFORGE_API_KEY"

LabelValues = Literal["names", "indices"]
FolderOrder = Literal["sorted", "natural"]


@dataclass(frozen=True)
class ExportOptions:
    """Keywords of `export` and `deploy`. Where one is None, the weights' metadata decides.

    `size` is the engine's (height, width). The picture is first resized so that its short side is
    `resize` pixels, or so that the crop keeps the fraction `crop` of it. `classes` is a file of
    names, or the names. `max_batch` is the most images an engine takes at once; more are split.
    `bit_depth` and `background` settle how images are decoded: see Preprocess.
    `ignore_index` and `reduce_labels` say how segmentation masks are numbered: see ModelSpec.
    """

    size: tuple[int, int] | None = None
    max_batch: int | None = None
    input: Input = "uint8"
    output: Output = "logits"
    task: TaskName | None = None
    random_weights: bool = False
    arch: str | None = None
    classes: str | os.PathLike[str] | Sequence[str] | Mapping[Any, Any] | None = None
    resize: int | None = None
    crop: float | None = None
    interpolation: str | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    bit_depth: int | None = None
    background: str | None = None
    ignore_index: int | None = None
    reduce_labels: bool | None = None
    transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if self.max_batch is not None and not 1 <= self.max_batch <= MAX_BATCH_LIMIT:
            raise InputError(f"The maximum batch is 1 to {MAX_BATCH_LIMIT}, not {self.max_batch}.")
        for given, kind in ((self.input, Input), (self.output, Output), (self.task, TaskName)):
            if given is not None and given not in get_args(kind):
                raise InputError(f"{given!r} is not one of {', '.join(get_args(kind))}.")
        if self.task and self.output != "logits":
            raise InputError(f"--task says what logits mean, and the {self.output} has none.")
        if self.resize is not None and self.crop is not None:
            raise InputError("--resize and --crop are two ways to say one thing. Give one of them.")
        for name, length in (("size", 2), ("mean", 3), ("std", 3)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Sequence) and len(value) == length):
                raise InputError(f"{name} takes {length} numbers, not {value!r}.")

    def max_batch_for(self, size: tuple[int, int]) -> int:
        """By default, as many pixels as MAX_BATCH images of 384 px, so that engines fit a GPU."""
        return self.max_batch or max(1, min(MAX_BATCH, MAX_BATCH * 384**2 // (size[0] * size[1])))


@dataclass(frozen=True)
class LabelOptions:
    """Keywords of `deploy` and `parity`, needed only where labels can be read in two ways.

    A column is given by its heading, or by its number from 1. `label_values` says whether numbers
    are class names or indices. `folder_order` numbers class folders as text (1, 10, 2), as
    torchvision does, or naturally (1, 2, 10), as timm does.
    """

    image_column: str | int | None = None
    label_column: str | int | None = None
    label_values: LabelValues | None = None
    folder_order: FolderOrder | None = None

    def __post_init__(self) -> None:
        for given, kind in ((self.label_values, LabelValues), (self.folder_order, FolderOrder)):
            if given is not None and given not in get_args(kind):
                raise InputError(f"{given!r} is not one of {', '.join(get_args(kind))}.")
        if self.label_values and self.folder_order:
            raise InputError("--folder-order ignores what folders are called. Drop --label-values.")


@dataclass(frozen=True)
class Limits:
    """Keywords of `serve`. The defaults are raised for a model whose full batch needs more.

    `max_queued_bytes` bounds what all accepted requests hold: bodies, decoded images and replies.
    """

    max_body_bytes: int = 64 << 20
    max_pixels: int = 64_000_000
    max_images: int = 256
    max_queued_bytes: int = 256 << 20

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be 1 or more, not {value}.")

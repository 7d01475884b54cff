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
# Each mask has thousands of pixels to judge. And its logits are too large to keep, so the reference
# runs again for every engine, at seconds an image.
DEPLOY_EVAL_MASKS = 256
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
OptimiseFor = Literal["throughput", "latency"]
OPTIMISE_FOR: OptimiseFor = "throughput"

RecipeName = Literal["timm", "torchvision", "microsoft", "crop", "squash", "letterbox"]
Resizer = Literal["pillow", "opencv", "torchvision-v1", "torchvision-v2"]
Channels = Literal["rgb", "bgr", "grey"]
Rounding = Literal["torchvision", "albumentations", "pillow", "timm", "mmcv", "truncate"]
CropOffset = Literal["round", "floor"]
Placement = Literal["floor", "round", "corner", "equal"]
GreyFormula = Literal["pillow", "opencv", "torchvision"]

# The keywords that state a recipe: those that move pixels, and those that colour them.
GEOMETRY_OPTIONS = (
    *("preprocess", "resize", "crop", "interpolation", "resizer", "antialias"),
    *("rounding", "crop_offset", "placement", "fill", "pad_first"),
)
COLOUR_OPTIONS = ("mean", "std", "channels", "grey_formula", "grey_last")
RECIPE_OPTIONS = (*GEOMETRY_OPTIONS, *COLOUR_OPTIONS)


def check_optimise_for(given: str | None) -> None:
    if given not in (None, *get_args(OptimiseFor)):
        raise InputError(f"optimise_for is {' or '.join(get_args(OptimiseFor))}, not {given!r}.")


@dataclass(frozen=True)
class ExportOptions:
    """Keywords of `export` and `deploy`. Where one is None, the weights' metadata decides.

    `size` is the engine's (height, width). `classes` is a file of names, or the names. `max_batch`
    is the most images an engine takes at once; more are split.

    `preprocess` names a recipe, which the options after it adjust: Preprocess describes them. The
    picture is first resized so that its short side is `resize` pixels, or so that the crop keeps
    the fraction `crop` of it. Instead, the recipe can be found from `transform`, which takes a PIL
    image to the model's input, or from `expect`, a file of the model's outputs for named images.
    Those images are sought in `expect_folders`, and then beside the file.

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
    preprocess: RecipeName | None = None
    resize: int | tuple[int, int] | None = None
    crop: float | None = None
    interpolation: str | None = None
    resizer: Resizer | None = None
    antialias: bool | None = None
    rounding: Rounding | None = None
    crop_offset: CropOffset | None = None
    placement: Placement | None = None
    fill: str | int | tuple[int, int, int] | None = None
    pad_first: bool | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels: Channels | None = None
    grey_formula: GreyFormula | None = None
    grey_last: bool | None = None
    bit_depth: int | None = None
    background: str | None = None
    ignore_index: int | None = None
    reduce_labels: bool | None = None
    transform: Callable[[Any], Any] | None = None
    expect: str | os.PathLike[str] | None = None
    expect_folders: Sequence[str | os.PathLike[str]] = ()

    def __post_init__(self) -> None:
        if self.max_batch is not None and not 1 <= self.max_batch <= MAX_BATCH_LIMIT:
            raise InputError(f"The maximum batch is 1 to {MAX_BATCH_LIMIT}, not {self.max_batch}.")
        for given, kind in (
            *((self.input, Input), (self.output, Output), (self.task, TaskName)),
            *((self.preprocess, RecipeName), (self.resizer, Resizer), (self.channels, Channels)),
            *((self.rounding, Rounding), (self.crop_offset, CropOffset)),
            *((self.placement, Placement), (self.grey_formula, GreyFormula)),
        ):
            if given is not None and given not in get_args(kind):
                raise InputError(f"{given!r} is not one of {', '.join(get_args(kind))}.")
        if self.task and self.output != "logits":
            raise InputError(f"--task says what logits mean, and the {self.output} has none.")
        if self.resize is not None and self.crop is not None:
            raise InputError("--resize and --crop are two ways to say one thing. Give one of them.")
        for name, lengths in (("size", [2]), ("resize", [2]), ("mean", [1, 3]), ("std", [1, 3])):
            value = getattr(self, name)
            if value is None or (name != "size" and isinstance(value, int | float)):
                continue
            if isinstance(value, str) or not (
                isinstance(value, Sequence) and len(value) in lengths
            ):
                one = "" if name == "size" else " (or one)"
                raise InputError(f"{name} takes {lengths[-1]} numbers{one}, not {value!r}.")
        if self.transform is not None and not callable(self.transform):
            raise InputError(f"transform takes a function of a PIL image, not {self.transform!r}.")

    @property
    def recipe(self) -> dict[str, Any]:
        """The options that were given about the recipe, by keyword."""
        values = {name: getattr(self, name) for name in RECIPE_OPTIONS}
        return {name: value for name, value in values.items() if value is not None}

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

"""A Swin's shape, and where its windows fall at a given input size."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.base import OPTIONAL, ModelConfig
from vitforge.models.swin import windows
from vitforge.models.swin.windows import PAD, Order, Pair

PATCH = 4
TABLE = "layers.{}.blocks.{}.attn.relative_position_bias_table"

# Libraries agree while every map is a whole number of windows, and larger than one. Otherwise:
#   timm         rolls, then pads; along a short axis, shrinks the window and does not shift
#   torchvision  pads, then rolls; keeps the window; does not shift along an axis that it covers
#   microsoft    pads, then rolls; once the short side fits a window, shrinks it and never shifts
#   detection    pads, then rolls; keeps the window, and always shifts
# The last two also pad the image to whole patches, where the first two drop the remainder.
Windowing = Literal["timm", "torchvision", "microsoft", "detection"]
_WINDOWING_OF: dict[str, Windowing] = {"timm": "timm", "torchvision": "torchvision"}


@dataclass(frozen=True, kw_only=True)
class SwinConfig(ModelConfig):
    width: int
    window: int = 7
    windowing: Windowing = "timm"
    # A backbone for detection has no final norm, and may norm the maps of these stages instead.
    final_norm: bool = field(default=True, metadata=OPTIONAL)
    map_norms: tuple[int, ...] = field(default=(), metadata=OPTIONAL)

    def __post_init__(self) -> None:
        if self.windowing not in get_args(Windowing):
            raise InputError(f"Windowing {self.windowing!r} is none of {get_args(Windowing)}.")

    def as_in_library(self, origin: str) -> "SwinConfig":
        return replace(self, windowing=_WINDOWING_OF.get(origin, "microsoft"))

    def with_outputs_of(self, tensors: dict[str, Tensor]) -> "SwinConfig":
        stages = tuple(s for s in range(len(self.depths)) if f"map_norms.{s}.weight" in tensors)
        if stages:  # every library's backbone with such norms always shifts, and has no last norm
            return replace(self, map_norms=stages, final_norm=False, windowing="detection")
        has_norm = any(name in tensors for name in ("norm.weight", "norm.bias", "head.fc.weight"))
        return replace(self, map_norms=(), final_norm=has_norm)

    @property
    def image_padding(self) -> Pair:
        """Rows and columns of zeros added to the normalised image."""
        pads = self.windowing in ("microsoft", "detection")
        return (-self.size[0] % PATCH, -self.size[1] % PATCH) if pads else (0, 0)

    def grid(self, stage: int) -> Pair:
        """Rows and columns of a stage's map; merging pads an odd side."""
        patches = (
            (side + pad) // PATCH for side, pad in zip(self.size, self.image_padding, strict=True)
        )
        rows, columns = (-(-count // 2**stage) for count in patches)
        return rows, columns

    def stage_window(self, stage: int) -> Pair:
        rows, columns = (min(side, self.window) for side in self.grid(stage))
        if self.windowing == "timm":
            return rows, columns
        side = min(rows, columns) if self.windowing == "microsoft" else self.window
        return side, side

    def shift(self, stage: int, block: int) -> Pair:
        """Every second block shifts by half a window."""
        half, grid = self.window // 2 * (block % 2), self.grid(stage)
        if self.windowing == "detection":
            return half, half
        sides = (min(grid),) * 2 if self.windowing == "microsoft" else grid
        rows, columns = (half if side > self.window else 0 for side in sides)
        return rows, columns

    def window_order(self, stage: int, block: int) -> Order:
        """[windows, N]: the cells of each of a block's windows."""
        layout = (self.grid(stage), self.stage_window(stage), self.shift(stage, block))
        return windows.window_order(*layout, pad_first=self.windowing != "timm")

    def token_order(self, stage: int, block: int) -> Order:
        """The order in which a block holds its tokens: its windows', unless those need padding."""
        order = self.window_order(stage, block).ravel()
        return windows.raster_order(self.grid(stage)) if PAD in order else order


def width_depths_and_heads(
    tensors: dict[str, Tensor], per_head: str, heads_axis: int
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """`per_head` is the pattern of the name of a block's tensor that has an axis of heads."""
    blocks = {
        (int(match[1]), int(match[2]))
        for name in tensors
        if (match := re.match(r"layers\.(\d+)\.blocks\.(\d+)\.", name))
    }
    stages = range(1 + max((stage for stage, _ in blocks), default=0))
    try:
        heads = tuple(tensors[per_head.format(stage, 0)].shape[heads_axis] for stage in stages)
        width = len(tensors["patch_embed.proj.weight"])
    except KeyError as error:
        raise InputError(
            f"The checkpoint does not fit a Swin: {error.args[0]} is missing."
        ) from error
    return width, tuple(1 + max(b for s, b in blocks if s == stage) for stage in stages), heads


def from_tensors(tensors: dict[str, Tensor], size: Pair | None) -> SwinConfig:
    """Read the architecture off the bias tables, which are [(2 * window - 1) ** 2, heads]."""
    width, depths, heads = width_depths_and_heads(tensors, TABLE, heads_axis=-1)
    last = len(depths) - 1
    first_rows, last_rows = (len(tensors[TABLE.format(stage, 0)]) for stage in (0, last))
    window = (math.isqrt(first_rows) + 1) // 2
    if size is None and last_rows < first_rows:
        raise InputError("These weights were trained on unusually small images. Give their --size.")
    side = 224 if window == 7 else window * PATCH * 2**last
    return SwinConfig(
        width=width, depths=depths, heads=heads, window=window, size=size or (side, side)
    )

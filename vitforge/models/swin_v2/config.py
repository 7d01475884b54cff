"""A Swin V2's shape. Its weights fit any window, so they do not show which it was trained with."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.base import OPTIONAL
from vitforge.models.swin.config import PATCH, SwinConfig, width_depths_and_heads
from vitforge.models.swin.windows import MASKED, Pair
from vitforge.models.swin_v2 import positions

LOGIT_SCALE = "layers.{}.blocks.{}.attn.logit_scale"
COORDINATES = "layers.{}.blocks.{}.attn.relative_coords_table"
SHIFT = "layers.{}.blocks.{}.attn.shift_size"
UNKNOWN_WINDOW = 0

# A stage's window, as rows and columns, and then the shift of every second block, likewise.
StageWindows = tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True)
class SwinV2Config(SwinConfig):
    window: int = 8
    size: Pair = (256, 256)
    # Each stage's window in pre-training, in which offsets are still measured. 0 is the same one.
    pretrained_windows: tuple[int, ...] = field(default=(), metadata=OPTIONAL)
    # Set for a model that chose its windows when it was created, and keeps them at any size.
    fixed_windows: tuple[StageWindows, ...] = field(default=(), metadata=OPTIONAL)
    # Scores here reach 100, so a masked one can still count, and the mask's size matters.
    masked: float = field(default=MASKED, metadata=OPTIONAL)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fixed_windows:
            object.__setattr__(self, "fixed_windows", tuple(map(tuple, self.fixed_windows)))
            object.__setattr__(self, "window", max(self.fixed_windows[0][:2]))
        if not any(self.pretrained_windows):
            object.__setattr__(self, "pretrained_windows", ())
        for name in ("pretrained_windows", "fixed_windows"):
            if 0 < len(getattr(self, name)) < len(self.depths):
                raise InputError(f"{name} needs an entry for each of {len(self.depths)} stages.")

    def as_in_library(self, origin: str) -> "SwinV2Config":
        config = super().as_in_library(origin)
        assert isinstance(config, SwinV2Config)
        if origin != "transformers":
            return config
        fixed = self.fixed_windows
        if not fixed and self.window != UNKNOWN_WINDOW:
            fixed = transformers_windows(self.size[0], self.window, len(self.depths))
        return replace(config, fixed_windows=fixed, masked=2 * MASKED)  # it adds the mask twice

    def stage_window(self, stage: int) -> Pair:
        if self.fixed_windows:
            return self.fixed_windows[stage][:2]
        return super().stage_window(stage)

    def shift(self, stage: int, block: int) -> Pair:
        if self.fixed_windows and block % 2:
            return self.fixed_windows[stage][2:]
        return super().shift(stage, block)

    def pretrained_window(self, stage: int) -> int:
        return self.pretrained_windows[stage] if self.pretrained_windows else 0


def transformers_windows(height: int, window: int, stages: int) -> tuple[StageWindows, ...]:
    """transformers chooses square windows from the height of its config's `image_size`."""
    rows = (height // PATCH // 2**stage for stage in range(stages))
    return tuple(_fitted((count, count), (window, window)) for count in rows)


def timm_windows(size: Pair, windows: list[Pair], always_shifts: bool) -> tuple[StageWindows, ...]:
    """The windows of timm's model when it is created for `size`, given each stage's largest."""
    if always_shifts:
        return tuple((rows, columns, rows // 2, columns // 2) for rows, columns in windows)
    grids = [[math.ceil(side // PATCH / 2**n) for side in size] for n in range(len(windows))]
    return tuple(_fitted((grid[0], grid[1]), w) for grid, w in zip(grids, windows, strict=True))


def _fitted(grid: Pair, window: Pair) -> StageWindows:
    """Along an axis that one window covers, it shrinks to the map and does not shift."""
    down, across = (side // 2 if n > side else 0 for n, side in zip(grid, window, strict=True))
    return min(grid[0], window[0]), min(grid[1], window[1]), down, across


def from_tensors(tensors: dict[str, Tensor], size: Pair | None) -> SwinV2Config:
    """Microsoft and torchvision save the tables of offsets, which show the windows.

    timm and transformers do not, so unless this is a live module, metadata must give the window.
    """
    width, depths, heads = width_depths_and_heads(tensors, LOGIT_SCALE, heads_axis=0)
    config = SwinV2Config(width=width, depths=depths, heads=heads, window=UNKNOWN_WINDOW)
    stages = range(len(depths))
    if not all(COORDINATES.format(stage, 0) in tensors for stage in stages):
        return replace(config, size=size or config.size)
    tables = [tensors[COORDINATES.format(stage, 0)] for stage in stages]
    windows = [positions.window_of(table) for table in tables]
    # The published models end on a map of one window.
    rows, columns = (side * PATCH * 2 ** stages[-1] for side in windows[-1])
    fixed: list[StageWindows] = []
    if SHIFT.format(0, 0) in tensors:
        for stage, window in enumerate(windows):
            down, across = tensors[SHIFT.format(stage, min(1, depths[stage] - 1))].int().tolist()
            fixed.append((*window, down, across))
    return replace(
        config,
        window=max(windows[0]),
        size=size or (rows, columns),
        pretrained_windows=tuple(map(positions.pretrained_window_of, tables)),
        fixed_windows=tuple(fixed),
    )

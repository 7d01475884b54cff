"""The input of Swin V2's position MLP: every offset inside a window, on a logarithmic scale."""

import numpy as np
import torch
from torch import Tensor

from vitforge.errors import InputError
from vitforge.models.swin.windows import Pair

# The offset across a whole pre-training window is scaled to this, which is also the log's base.
_REACH = 8


def coordinates(window: Pair, pretrained_window: int) -> Tensor:
    """[1, 2 * rows - 1, 2 * columns - 1, 2]: each offset's two coordinates."""
    axes = [
        np.arange(1 - side, side) * _REACH / max((pretrained_window or side) - 1, 1)
        for side in window
    ]
    offsets = np.stack(np.meshgrid(*axes, indexing="ij"), -1)[None]
    table = np.sign(offsets) * np.log1p(np.abs(offsets)) / np.log(_REACH)
    return torch.from_numpy(table.astype(np.float32))


def window_of(table: Tensor) -> Pair:
    if table.ndim != 4 or not table.numel():
        raise InputError(f"A relative_coords_table is {list(table.shape)}, and should be 4-D.")
    return (table.shape[1] + 1) // 2, (table.shape[2] + 1) // 2


def pretrained_window_of(table: Tensor) -> int:
    """The `pretrained_window` that `coordinates` made this table with."""
    side, farthest = window_of(table)[0], table[0, -1, 0, 0].item()
    if not 0.01 < farthest < _REACH:  # a window of one row has no offset to measure
        return 0
    pretrained = round(_REACH * (side - 1) / (_REACH**farthest - 1)) + 1
    return 0 if pretrained == side else pretrained

"""Swin's rolled windows as constant index arrays.

An *order* lists, for each position of a token sequence, the row-major index of the map cell it
holds, or PAD. Rolling, padding, windowing and patch merging are all changes of order.
"""

import numpy as np
from numpy.typing import NDArray

from vitforge.engines.fused.program import PAD

Pair = tuple[int, int]
Order = NDArray[np.int64]

MASKED = -100.0


def raster_order(grid: Pair) -> Order:
    return np.arange(grid[0] * grid[1], dtype=np.int64)


def window_order(grid: Pair, window: Pair, shift: Pair, pad_first: bool) -> Order:
    """[windows, N]: the map, rolled by -shift and padded to whole windows in either order."""
    cells = raster_order(grid).reshape(grid)
    cells = _pad_to_multiple(cells, window) if pad_first else cells
    cells = np.roll(cells, (-shift[0], -shift[1]), axis=(0, 1))
    return _partition(_pad_to_multiple(cells, window), window)


def merge_order(grid: Pair) -> Order:
    """[merged cells, 4]: each 2x2 block's cells, column first as the checkpoints expect."""
    cells = _pad_to_multiple(raster_order(grid).reshape(grid), (2, 2))
    return _partition(cells, (2, 2))[:, [0, 2, 1, 3]]


def positions(held: Order, wanted: Order) -> Order:
    """Where each cell of `wanted` stands in `held`. Padding maps to an arbitrary valid place."""
    place = np.zeros(held.max() + 1, dtype=np.int64)
    real = held != PAD
    place[held[real]] = np.flatnonzero(real)
    return place[wanted]


def shift_mask(
    grid: Pair, window: Pair, shift: Pair, masked: float = MASKED
) -> NDArray[np.float32]:
    """[windows, N, N]: `masked` between tokens that only the roll brought together."""
    wrapped = []
    for length, side, by in zip(grid, window, shift, strict=True):
        padded = length + -length % side
        wrapped.append((np.arange(padded) >= padded - by).astype(np.int64))
    region = _partition(2 * wrapped[0][:, None] + wrapped[1], window)
    return np.where(region[:, :, None] == region[:, None, :], 0, masked).astype(np.float32)


def relative_positions(window: Pair) -> Order:
    """[N, N]: the bias table's row for each query and key of a window."""
    row, column = np.divmod(raster_order(window), window[1])
    down = row[:, None] - row + window[0] - 1
    across = column[:, None] - column + window[1] - 1
    return down * (2 * window[1] - 1) + across


def _pad_to_multiple(cells: Order, tile: Pair) -> Order:
    padding = [(0, -length % side) for length, side in zip(cells.shape, tile, strict=True)]
    return np.pad(cells, padding, constant_values=PAD)


def _partition(cells: Order, tile: Pair) -> Order:
    tiles = cells.reshape(-1, tile[0], cells.shape[1] // tile[1], tile[1]).swapaxes(1, 2)
    return tiles.reshape(-1, tile[0] * tile[1])

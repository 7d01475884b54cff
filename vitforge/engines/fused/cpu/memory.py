"""The memory that kernels address: constants, and regions that are laid out before they exist."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge.engines.fused.cpu.kernels.simd import TILE_ROWS, VECTOR_BYTES

CACHE_LINE = 64
# NumPy asks Linux for huge pages from 4 MiB up, and weights stream faster from those.
_CHUNK_BYTES = 16 << 20


def aligned_zeros(size: int) -> NDArray[np.uint8]:
    """Bytes that start on a cache line."""
    block = np.zeros(size + CACHE_LINE, np.uint8)
    return block[-block.ctypes.data % CACHE_LINE :][:size]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Constants:
    """Keeps arrays at fixed addresses, each followed by a vector's worth of zeros."""

    def __init__(self) -> None:
        self._chunks: list[NDArray[np.uint8]] = []
        self._free = aligned_zeros(0)

    def keep(self, array: NDArray[Any], dtype: type[np.generic]) -> int:
        """Returns the address of a copy."""
        size = array.size * np.dtype(dtype).itemsize
        taken = round_up(size + VECTOR_BYTES, CACHE_LINE)
        if taken > len(self._free):
            self._free = aligned_zeros(max(taken, _CHUNK_BYTES))
            self._chunks.append(self._free)
        copy, self._free = self._free[:size], self._free[taken:]
        copy.view(dtype).reshape(array.shape)[...] = array
        return copy.ctypes.data


@dataclass(frozen=True, slots=True)
class Rows:
    """`count` rows of `width` values, `stride` bytes apart. Slices of it cannot leave it."""

    address: int
    stride: int
    count: int
    width: int

    def __getitem__(self, rows: slice) -> "Rows":
        start, stop, _ = rows.indices(self.count)
        return Rows(self.address + start * self.stride, self.stride, stop - start, self.width)

    def split(self, parts: int) -> list["Rows"]:
        """The columns of rows of floats, in equal parts."""
        width = self.width // parts
        return [
            replace(self, address=self.address + 4 * width * n, width=width) for n in range(parts)
        ]


class Region:
    """Hands out addresses from `base`. `size` is the most that was ever in use."""

    def __init__(self, base: int) -> None:
        self.base, self.size, self._used = base, 0, 0

    def reserve(self, size: int) -> int:
        """A vector may overrun it, since kernels read and write whole vectors."""
        address = self.base + self._used
        self._used += round_up(size + VECTOR_BYTES, CACHE_LINE)
        self.size = max(self.size, self._used)
        return address

    def rows(self, count: int, width: int, itemsize: int = 4) -> Rows:
        """With room for a last tile that overhangs them."""
        stride = round_up(width * itemsize, CACHE_LINE)
        if stride % 512 == 0:  # such rows would all compete for the same few sets of the L1 cache
            stride += CACHE_LINE
        return Rows(self.reserve((count + TILE_ROWS) * stride), stride, count, width)

    def reset(self) -> None:
        """Hand the same addresses out again, while they are still in the cache."""
        self._used = 0

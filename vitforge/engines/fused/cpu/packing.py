"""A program's arrays, laid out as the kernels read them."""

import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from vitforge.engines.fused.cpu.kernels.attention import LOG2_E
from vitforge.engines.fused.cpu.kernels.rows import STEPS_IN_16_BITS
from vitforge.engines.fused.cpu.kernels.simd import LANES, TILE_ROWS
from vitforge.engines.fused.cpu.memory import Constants, round_up
from vitforge.engines.fused.program import Array, Depthwise, Linear, Norm

T = TypeVar("T")


@dataclass(frozen=True)
class PackedLayer:
    """`inputs` and `outputs` are rounded up to whole vectors. `affine` is applied to its input."""

    weights: int
    affine: int
    inputs: int
    outputs: int
    steps: int
    code_bytes: int


class Packer:
    """Packs each part once, however many plans use it, and keeps the memory."""

    def __init__(self) -> None:
        self._constants, self._packed = Constants(), dict[Hashable, Any]()

    def layer(self, layer: Linear) -> PackedLayer:
        return self._once(layer, lambda: self._pack_layer(layer))

    def norm(self, norm: Norm, width: int) -> int:
        affine = _identity(width) if norm.affine is None else norm.affine
        return self._once(norm, lambda: self.by_vectors(affine))

    def taps(self, convolution: Depthwise) -> int:
        return self._once(convolution, lambda: self.by_vectors(convolution.taps))

    def scores(self, tables: Array) -> int:
        """A bias or a mask, [heads, queries, keys]. It is 0 if they are all zeros."""

        def pack() -> int:
            by_key = _padded(tables.swapaxes(1, 2).astype(np.float32) * np.float32(LOG2_E))
            blocks = by_key.reshape(*by_key.shape[:2], -1, LANES).swapaxes(1, 2)
            # The last tile of keys reads past the table's end.
            return self._constants.keep(np.pad(blocks.ravel(), (0, TILE_ROWS * LANES)), np.float16)

        return self._once(_contents(tables), pack) if tables.any() else 0

    def by_vectors(self, rows: Array) -> int:
        """[rows, width] floats, with the first vector of every row, then the second, and so on."""
        vectors = _padded(rows).reshape(len(rows), -1, LANES).swapaxes(0, 1)
        return self._constants.keep(vectors, np.float32)

    def floats(self, values: Array) -> int:
        return self._once(("floats", _contents(values)), lambda: self.by_vectors(values[None]))

    def indices(self, table: Array) -> int:
        return self._once(_contents(table), lambda: self._constants.keep(table, np.int32))

    def counting(self, count: int) -> int:
        """The indices from 0, at least `count` of them."""
        size = 1 << count.bit_length()
        return self._once(("counting", size), lambda: self.indices(np.arange(size)))

    def zeros(self, width: int) -> int:
        return self._once(("zeros", width), lambda: self.by_vectors(np.zeros((1, width))))

    def _once(self, key: Hashable, pack: Callable[[], T]) -> T:
        if key not in self._packed:
            self._packed[key] = pack()
        return self._packed[key]

    def _pack_layer(self, layer: Linear) -> PackedLayer:
        if found := layer.quantised:
            affine, codes, scales, bias = found.affine, found.codes, found.scales, found.bias
        else:
            assert layer.weight is not None
            affine, bias = _identity(layer.weight.shape[1]), layer.bias
            codes, scales = _in_16_bits(layer.weight.astype(np.float32))
        # Each lane of a step holds four bytes of one output's weights.
        words = _padded(codes, 4 // codes.itemsize).view(np.int32)
        sums = codes.sum(1, dtype=np.int32)
        ending = np.stack([scales, scales * sums, bias]).astype(np.float32).view(np.int32)
        panels = _padded(np.concatenate([words.T, ending])).reshape(words.shape[1] + 3, -1, LANES)
        return PackedLayer(
            weights=self._constants.keep(panels.swapaxes(0, 1), np.int32),
            affine=self.by_vectors(affine),
            inputs=round_up(codes.shape[1], LANES),
            outputs=round_up(len(codes), LANES),
            steps=words.shape[1],
            code_bytes=codes.itemsize,
        )


def _in_16_bits(weight: Array) -> tuple[Array, Array]:
    """Codes and scales, as fine as they can be with no sum passing 31 bits, whatever the input."""
    magnitudes = np.abs(np.nan_to_num(weight))
    allowed = 2**31 / (STEPS_IN_16_BITS + 2) - weight.shape[1] / 2  # rounding may add half to each
    scales = np.maximum(magnitudes.max(1) / 32767, magnitudes.sum(1) / allowed).clip(1e-30)
    return np.rint(weight / scales[:, None]).astype(np.int16), scales


def _contents(array: Array) -> Hashable:
    return array.dtype, array.shape, hashlib.sha1(np.ascontiguousarray(array).data).digest()


def _identity(width: int) -> Array:
    return np.stack([np.ones(width), np.zeros(width)])


def _padded(array: Array, multiple: int = LANES) -> Array:
    """With zeros after its last axis."""
    if not (spare := -array.shape[-1] % multiple):
        return np.ascontiguousarray(array)
    return np.concatenate([array, np.zeros((*array.shape[:-1], spare), array.dtype)], -1)

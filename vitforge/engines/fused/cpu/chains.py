"""A chain: kernel calls that take a few tokens through several layers while they stay in cache."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vitforge.engines.fused.cpu.kernels import activations, attention, depthwise, product, rows
from vitforge.engines.fused.cpu.kernels.interpreter import SLAB, TEMPORARY
from vitforge.engines.fused.cpu.kernels.simd import LANES, TILE_ROWS
from vitforge.engines.fused.cpu.memory import CACHE_LINE, Region, Rows, round_up
from vitforge.engines.fused.cpu.packing import PackedLayer, Packer
from vitforge.engines.fused.program import Array, Depthwise, Linear, LocalBranch, Norm, Shape

_ACTIVATIONS = {None: activations.NONE, "relu": activations.RELU, "gelu": activations.GELU}


class Call(NamedTuple):
    """`extent` is the units of work that cores may share. `multiply_adds` is the fewest needed."""

    kernel: Any
    extent: int
    arguments: dict[str, int]
    temporary_bytes: int = 0
    multiply_adds: int = 0


@dataclass(frozen=True)
class Codes:
    """The rounded input of `layer`, and each row's activation scale."""

    layer: PackedLayer
    rows: Rows
    scales: int

    def as_arguments(self) -> dict[str, int]:
        return {
            "code_bytes": self.layer.code_bytes,
            "codes": self.rows.address,
            "codes_stride": self.rows.stride,
            "scales": self.scales,
        }


@dataclass(frozen=True)
class PackedKeys:
    """A row of `heads` for each head, holding `count` keys and their values."""

    heads: Rows
    count: int
    head_size: int
    is_cosine: bool


class Chain:
    """Each method adds calls. What they make lies in `slab`, which no other chain can see.

    An `order` lists the rows of a map that are meant, where they are not simply all of them.
    """

    def __init__(self, packer: Packer) -> None:
        self._packer, self.slab = packer, Region(SLAB)
        self.calls: list[Call] = []

    def widen_pixels(self, image: Rows, affine: int, out: Rows) -> None:
        arguments = {"image": image.address, "width": image.width, "affine": affine}
        self.calls.append(
            Call(rows.widen_pixels, image.count, arguments | _out(out), 0, _values(image))
        )

    def gather(self, source: Rows, table: Array, out: Rows | None = None) -> Rows:
        """Join the rows of `source` that each row of `table` names."""
        width = table.shape[1] * source.width
        if source.width % LANES:  # parts of zeros fill the last vector
            spare = -(-(-width % LANES) // source.width)
            table = np.pad(table, ((0, 0), (0, spare)), constant_values=-1)
        out = out or self.slab.rows(len(table), table.shape[1] * source.width + LANES)
        arguments = {"table": self._packer.indices(table), "parts": table.shape[1]}
        self.calls.append(Call(rows.gather, len(table), arguments | _source(source) | _out(out)))
        return Rows(out.address, out.stride, len(table), round_up(width, LANES))

    def fill(self, row: int, out: Rows) -> None:
        """Copy the constant at `row` to every row of `out`."""
        self.gather(Rows(row, 0, 1, out.width), np.zeros((out.count, 1), np.int32), out)

    def pool(self, source: Rows, shape: Shape, side: int) -> Rows:
        """Adaptive average pooling of a map to `side` x `side`. Its bins may overlap."""
        down, across = (
            [(n * length // side, -(-(n + 1) * length // side)) for n in range(side)]
            for length in shape[:2]
        )
        boxes = np.array([(*ys, *xs) for ys in down for xs in across])
        out = self.slab.rows(len(boxes), source.width)
        arguments = {"columns": shape.columns, "boxes": self._packer.indices(boxes)}
        arguments |= _source(source) | _out(out)
        self.calls.append(Call(rows.pool, len(boxes), arguments, 0, _values(source)))
        return out

    def normalise(
        self,
        source: Rows,
        norm: Norm,
        out: Rows,
        activation: str | None = None,
        addend: Rows | None = None,
        order: Array | None = None,
    ) -> None:
        """`order` applies to `out` and to `addend`."""
        arguments = {
            "order": self._order(order, source.count),
            **self._norm(norm, source.width),
            "activation": _ACTIVATIONS[activation],
            "addend": addend.address if addend else self._packer.zeros(source.width),
            "addend_stride": addend.stride if addend else 0,
        }
        arguments |= _source(source) | _out(out)
        needed = rows.temporary_bytes(source.width)
        self._add(rows.normalise, source.count, arguments, needed, 3 * _values(source))

    def quantise(
        self, source: Rows, layer: Linear, eps: float = 0.0, order: Array | None = None
    ) -> Codes:
        """With `eps`, a bare norm comes first."""
        codes = self._codes(layer, source.count if order is None else len(order), source.width)
        arguments = {
            "order": self._order(order, source.count),
            "eps": _bits(eps),
            "affine": codes.layer.affine,
        }
        arguments |= _source(source) | codes.as_arguments()
        needed, work = rows.temporary_bytes(source.width), (4 if eps else 2) * _values(codes.rows)
        self._add(rows.quantise, codes.rows.count, arguments, needed, work)
        return codes

    def product(
        self,
        codes: Codes,
        out: Rows | None = None,
        order: Array | None = None,
        activation: str | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """`order` applies to `out`, and to `residual`, which has the same stride."""
        layer, count = codes.layer, codes.rows.count
        out = out or self.slab.rows(count, layer.outputs)
        assert out.width == layer.outputs and (order is not None or out.count == count)
        assert residual is None or (residual.stride, residual.count) == (out.stride, out.count)
        arguments = {
            "rows": count,
            "weights": layer.weights,
            "steps": layer.steps,
            "activation": _ACTIVATIONS[activation],
            "residual": residual.address if residual else 0,
            "order": self._order(order, count),
        }
        arguments |= codes.as_arguments() | _out(out)
        work = count * layer.outputs * layer.steps * 4 // layer.code_bytes
        self.calls.append(Call(product.product, layer.outputs // LANES, arguments, 0, work))
        return out

    def pack_keys(
        self, keys: Rows, values: Rows, heads: int, region: Region, scales: Array | None = None
    ) -> PackedKeys:
        """With `scales`, one for each head, scores against these keys are scaled cosines."""
        size = keys.width // heads
        stride = round_up(attention.packed_head_bytes(keys.count, size), CACHE_LINE)
        packed = Rows(region.reserve(heads * stride), stride, heads, stride)
        arguments = {
            "keys": keys.address,
            "values": values.address,
            "stride": keys.stride,
            "count": keys.count,
            "head_size": size,
            "packed": packed.address,
            "packed_stride": stride,
            "scales": 0 if scales is None else self._packer.floats(scales),
        }
        needed = attention.packing_bytes(keys.count)
        self._add(attention.pack_keys, heads, arguments, needed, 2 * _values(keys))
        return PackedKeys(packed, keys.count, size, scales is not None)

    def attend(
        self, queries: Rows, keys: PackedKeys, out: Rows, bias: tuple[int, int] = (0, 0)
    ) -> None:
        """`bias` is the addresses of a window's bias and of its mask."""
        table, mask = bias
        arguments = {
            "queries": queries.address,
            "stride": queries.stride,
            "count": queries.count,
            "packed": keys.heads.address,
            "packed_stride": keys.heads.stride,
            "keys": keys.count,
            "head_size": keys.head_size,
            "is_cosine": int(keys.is_cosine),
            "bias": table,
            "mask": mask,
        }
        needed = attention.temporary_bytes(queries.count, keys.count, keys.head_size)
        work = 2 * queries.count * keys.count * queries.width
        self._add(attention.attend, keys.heads.count, arguments | _out(out), needed, work)

    def add_local_branch(
        self, source: Rows, shape: Shape, strip: range, branch: LocalBranch, addend: Rows, out: Rows
    ) -> None:
        """out = addend + branch(source), over a strip of the map's rows, which those two hold."""
        assert source.stride == addend.stride == out.stride
        arguments = {"addend": addend.address, "out": out.address}
        arguments |= self._norm(branch.norm, shape.width) | {"order": self._order(None, TILE_ROWS)}
        self._filter(depthwise.filter_and_normalise, source, shape, strip, branch.filter, arguments)

    def filter_and_quantise(
        self,
        source: Rows,
        shape: Shape,
        strip: range,
        convolution: Depthwise,
        activation: str,
        layer: Linear,
    ) -> Codes:
        """`source` may hold just a few of the map's rows, each at its number modulo that few."""
        codes = self._codes(layer, len(strip) * shape.columns, source.width)
        arguments = {
            "rows_held": source.count // shape.columns,
            "activation": _ACTIVATIONS[activation],
            "order": self._packer.counting(TILE_ROWS),
            "affine": codes.layer.affine,
        }
        arguments |= codes.as_arguments()
        self._filter(depthwise.filter_and_quantise, source, shape, strip, convolution, arguments)
        return codes

    def _filter(
        self,
        kernel: Any,
        source: Rows,
        shape: Shape,
        strip: range,
        convolution: Depthwise,
        arguments: dict[str, int],
    ) -> None:
        arguments |= _source(source) | {
            "top": strip.start,
            "height": shape.rows,
            "columns": shape.columns,
            "taps": self._packer.taps(convolution),
            "side": convolution.side,
            "zeros": self._packer.zeros(source.width),
        }
        tiles = len(strip) * -(-shape.columns // TILE_ROWS)
        work = len(strip) * shape.columns * source.width * (convolution.side**2 + 2)
        self._add(kernel, tiles, arguments, depthwise.temporary_bytes(source.width), work)

    def _add(
        self, kernel: Any, extent: int, arguments: dict[str, int], needed: int, work: int = 0
    ) -> None:
        self.calls.append(Call(kernel, extent, arguments | {"temporary": TEMPORARY}, needed, work))

    def _codes(self, layer: Linear, count: int, width: int) -> Codes:
        packed = self._packer.layer(layer)
        assert packed.inputs == width
        scales = self.slab.reserve(8 * (count + TILE_ROWS))
        return Codes(packed, self.slab.rows(count, width, packed.code_bytes), scales)

    def _norm(self, norm: Norm, width: int) -> dict[str, int]:
        return {"eps": _bits(norm.eps), "affine": self._packer.norm(norm, width)}

    def _order(self, order: Array | None, count: int) -> int:
        return self._packer.counting(count) if order is None else self._packer.indices(order)


def _source(source: Rows) -> dict[str, int]:
    return {"source": source.address, "stride": source.stride, "width": source.width}


def _out(out: Rows) -> dict[str, int]:
    return {"out": out.address, "out_stride": out.stride}


def _values(some: Rows) -> int:
    return some.count * some.width


def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")

"""Kernels that work on one token's row at a time. Widths are whole vectors unless they say not."""

from typing import TypeAlias

from numba import float32

from vitforge.engines.fused.cpu.kernels.activations import activate
from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline, kernel
from vitforge.engines.fused.cpu.kernels.simd import (
    LANES,
    LOWEST_CODE,
    ROUNDER,
    TILE_ROWS,
    VECTOR_BYTES,
    Vector,
    add_squares,
    add_values,
    extend_range,
    float_from_bits,
    fma,
    load,
    load_float,
    load_index,
    load_pixels,
    maximum,
    row_maxima,
    row_minima,
    row_sums,
    splat,
    square_root,
    store,
    store_first,
    store_float,
    store_low_bytes,
    store_low_halves,
    tile_of,
)

# One for each row of a tile.
Addresses: TypeAlias = tuple[int, ...]
Floats: TypeAlias = tuple[float, ...]

# The steps that a token's range is divided into. One more code is kept for rounding the zero point.
# With 11 bits in a 16-bit code, weights keep enough of the 31 bits that a sum may reach.
STEPS_IN_8_BITS, STEPS_IN_16_BITS = 254, 2046


def temporary_bytes(width: int) -> int:
    """What `quantise` and `normalise` need at `temporary`."""
    return 4 * VECTOR_BYTES + TILE_ROWS * (4 * width + 64)


@kernel
def widen_pixels(
    first: int, last: int, image: int, width: int, affine: int, out: int, out_stride: int
) -> None:
    """Rows of `width` bytes, of any width, become floats: byte * gain + offset.

    `affine` alternates vectors of gains and offsets. They are zero past `width`.
    """
    for row in range(first, last):
        for at in range(0, width, LANES):
            gain, offset = load(affine + 8 * at), load(affine + 8 * at + VECTOR_BYTES)
            pixels = load_pixels(image + row * width + at)
            store(out + row * out_stride + 4 * at, fma(pixels, gain, offset))


@kernel
def gather(
    first: int,
    last: int,
    source: int,
    stride: int,
    table: int,
    parts: int,
    width: int,
    out: int,
    out_stride: int,
) -> None:
    """Each row of `out` joins the `parts` rows of `source` that `table` names; -1 gives zeros.

    `width` may be any. A part's last vector then overruns it, and the next part covers that.
    """
    for row in range(first, last):
        for part in range(parts):
            token = load_index(table + 4 * (row * parts + part))
            target = out + row * out_stride + 4 * width * part
            for at in range(0, 4 * width, VECTOR_BYTES):
                store(target + at, splat(0) if token < 0 else load(source + token * stride + at))


@kernel
def pool(
    first: int,
    last: int,
    source: int,
    stride: int,
    columns: int,
    boxes: int,
    width: int,
    out: int,
    out_stride: int,
) -> None:
    """Each row of `out` is the mean of a box of the map: its top, bottom, left and right."""
    for cell in range(first, last):
        top, bottom = load_index(boxes + 16 * cell), load_index(boxes + 16 * cell + 4)
        left, right = load_index(boxes + 16 * cell + 8), load_index(boxes + 16 * cell + 12)
        share = 1 / ((bottom - top) * (right - left))
        for at in range(0, 4 * width, VECTOR_BYTES):
            sums = splat(0)
            for y in range(top, bottom):
                for x in range(left, right):
                    sums = sums + load(source + (y * columns + x) * stride + at)
            store(out + cell * out_stride + at, sums * share)


# The rest take a tile of rows at a time. If there are too few, the last is taken again.


@each_row
def _find(row: int, _: Vector, source: int, stride: int, top: int, last: int) -> int:
    return source + min(top + row, last - 1) * stride


@each_row
def _look_up(row: int, entry: int, source: int, stride: int) -> int:
    return source + load_index(entry) * stride


@each_row
def _lane(row: int, _: Vector, address: int) -> float:
    return load_float(address + 4 * row)


@inline
def _by_row(x: Vector, temporary: int) -> Floats:
    """Lane n as row n's number."""
    store_first(temporary, x, TILE_ROWS)
    return _lane(tile_of(0), temporary)


@each_row
def _add_values(row: int, sums: Vector, rows: Addresses, at: int) -> Vector:
    return add_values(sums, load(rows[row] + at))


@each_row
def _add_squares(row: int, sums: Vector, rows: Addresses, at: int) -> Vector:
    return add_squares(sums, load(rows[row] + at))


@inline
def _norms(rows: Addresses, width: int, eps: int, temporary: int) -> tuple[Floats, Floats]:
    """The gains and offsets that give each row a mean of 0 and a variance of 1."""
    sums, squares = tile_of(0), tile_of(0)
    for at in range(0, 4 * width, VECTOR_BYTES):
        sums, squares = _add_values(sums, rows, at), _add_squares(squares, rows, at)
    share = float32(1) / float32(width)
    mean = row_sums(sums) * share
    variance = maximum(row_sums(squares) * share - mean * mean, 0.0)
    gain = 1.0 / square_root(variance + float_from_bits(eps))
    return _by_row(gain, temporary), _by_row((0.0 - mean) * gain, temporary + VECTOR_BYTES)


@each_row
def _normed(row: int, address: int, at: int, gains: Floats, offsets: Floats) -> Vector:
    return fma(load(address + at), gains[row], offsets[row])


@each_row
def _affine(row: int, x: Vector, gain: Vector, offset: Vector) -> Vector:
    return fma(x, gain, offset)


@each_row
def _plus(row: int, x: Vector, rows: Addresses, at: int) -> Vector:
    return x + load(rows[row] + at)


@each_row
def _store(row: int, x: Vector, rows: Addresses, at: int) -> None:
    store(rows[row] + at, x)


@kernel
def normalise(
    first: int,
    last: int,
    source: int,
    stride: int,
    width: int,
    eps: int,
    affine: int,
    activation: int,
    order: int,
    addend: int,
    addend_stride: int,
    out: int,
    out_stride: int,
    temporary: int,
) -> None:
    """out[order] = addend[order] + activation(LayerNorm(source)). `eps` is a float's bits.

    `affine` alternates vectors of gains and offsets. `out` may be `source` or `addend`.
    """
    for top in range(first, last, TILE_ROWS):
        rows = _find(tile_of(0), source, stride, top, last)
        entries = _find(tile_of(0), order, 4, top, last)
        addends = _look_up(entries, addend, addend_stride)
        targets = _look_up(entries, out, out_stride)
        gains, offsets = _norms(rows, width, eps, temporary)
        for at in range(0, 4 * width, VECTOR_BYTES):
            tile = _normed(rows, at, gains, offsets)
            tile = _affine(tile, load(affine + 2 * at), load(affine + 2 * at + VECTOR_BYTES))
            _store(_plus(activate(tile, activation), addends, at), targets, at)


@each_row
def _extend_range(
    row: int, pair: Vector, rows: Addresses, at: int, gain: Vector, offset: Vector
) -> Vector:
    return extend_range(pair, fma(load(rows[row] + at), gain, offset))


@each_row
def _store_scale(row: int, target: int, scales: Floats, at_code_zero: Floats) -> None:
    store_float(target, scales[row])
    store_float(target + 4, at_code_zero[row])


@each_row
def _round(
    row: int, address: int, at: int, gain: Vector, offset: Vector, gains: Floats, shifts: Floats
) -> Vector:
    return fma(fma(load(address + at), gain, offset), gains[row], shifts[row])


@each_row
def _store_bytes(row: int, x: Vector, rows: Addresses, at: int) -> None:
    store_low_bytes(rows[row] + at, x)


@each_row
def _store_halves(row: int, x: Vector, rows: Addresses, at: int) -> None:
    store_low_halves(rows[row] + at, x)


@kernel
def quantise(
    first: int,
    last: int,
    source: int,
    stride: int,
    order: int,
    width: int,
    eps: int,
    affine: int,
    code_bytes: int,
    codes: int,
    codes_stride: int,
    scales: int,
    temporary: int,
) -> None:
    """Make a product's input from the rows that `order` names: a norm, `affine`, then rounding.

    There is no norm if `eps` is 0. Each row's range fills the codes, and zero falls exactly on one:
    after ReLU or GELU most values are near zero, and any error there would add up across the row.
    A row's entry in `scales` is its activation scale, and the value that the code 0 stands for.
    """
    steps = STEPS_IN_8_BITS if code_bytes == 1 else STEPS_IN_16_BITS
    for top in range(first, last, TILE_ROWS):
        rows = _look_up(_find(tile_of(0), order, 4, top, last), source, stride)
        if eps:
            gains, offsets = _norms(rows, width, eps, temporary)
            copies = _find(tile_of(0), temporary + 4 * VECTOR_BYTES, 4 * width + 64, 0, TILE_ROWS)
            for at in range(0, 4 * width, VECTOR_BYTES):
                _store(_normed(rows, at, gains, offsets), copies, at)
            rows = copies

        ranges = tile_of(0)
        for at in range(0, 4 * width, VECTOR_BYTES):
            gain, offset = load(affine + 2 * at), load(affine + 2 * at + VECTOR_BYTES)
            ranges = _extend_range(ranges, rows, at, gain, offset)
        lowest = row_minima(ranges)
        span = maximum(row_maxima(ranges) - lowest, 1e-12)
        inverse, scale = steps / span, span * (1 / steps)
        # The zero point is rounded up, so that the lowest value's code cannot wrap round.
        shift = (ROUNDER + LOWEST_CODE) + (0.5 - lowest * inverse)
        gains, shifts = _by_row(inverse, temporary), _by_row(shift, temporary + VECTOR_BYTES)
        _store_scale(
            _find(tile_of(0), scales, 8, top, last),
            _by_row(scale, temporary + 2 * VECTOR_BYTES),
            _by_row((ROUNDER - shift) * scale, temporary + 3 * VECTOR_BYTES),
        )

        targets = _find(tile_of(0), codes, codes_stride, top, last)
        for at in range(0, 4 * width, VECTOR_BYTES):
            gain, offset = load(affine + 2 * at), load(affine + 2 * at + VECTOR_BYTES)
            rounded = _round(rows, at, gain, offset, gains, shifts)
            if code_bytes == 1:
                _store_bytes(rounded, targets, at // 4)
            else:
                _store_halves(rounded, targets, at // 2)

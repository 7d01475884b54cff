"""Matrix products in 8 and 16 bits, a tile of sums at a time, finished while still in registers."""

from vitforge.engines.fused.cpu.kernels.activations import activate, activate_row
from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline, kernel
from vitforge.engines.fused.cpu.kernels.simd import (
    TILE_ROWS,
    VECTOR_BYTES,
    Tile,
    Vector,
    add_integers,
    dot_bytes,
    dot_halves,
    fma,
    load,
    load_float,
    load_index,
    prefetch,
    splat,
    store,
    tile_of,
    to_float,
)

# Up to this many rows after the last whole tile are done one by one, which is quicker than a tile
# that is mostly empty. A window of 8x8 tokens leaves one.
_LONE_ROWS = 2


@each_row
def _add_bytes(row: int, sums: Vector, left: int, stride: int, right: Vector) -> Vector:
    return dot_bytes(sums, load_float(left + row * stride), right)


@each_row
def _add_halves(row: int, sums: Vector, left: int, stride: int, right: Vector) -> Vector:
    return dot_halves(sums, load_float(left + row * stride), right)


@inline
def multiply_halves(left: int, stride: int, step_bytes: int, right: int, steps: int) -> Tile:
    """A tile of sums. A step takes two 16-bit values of each row, and one vector of `right`."""
    sums = tile_of(0)
    for step in range(steps):
        sums = _add_halves(
            sums, left + step * step_bytes, stride, load(right + step * VECTOR_BYTES)
        )
    return sums


@inline
def _multiply_row(left: int, right: int, steps: int) -> Vector:
    """One row's 8-bit sums. Four steps run side by side, so that none waits for the one before."""
    a, b, c, d = splat(0), splat(0), splat(0), splat(0)
    for step in range(0, steps, 4):
        codes, weights = left + 4 * step, right + step * VECTOR_BYTES
        a = dot_bytes(a, load_float(codes), load(weights))
        b = dot_bytes(b, load_float(codes + 4), load(weights + VECTOR_BYTES))
        c = dot_bytes(c, load_float(codes + 8), load(weights + 2 * VECTOR_BYTES))
        d = dot_bytes(d, load_float(codes + 12), load(weights + 3 * VECTOR_BYTES))
    return add_integers(add_integers(a, b), add_integers(c, d))


@inline
def _dequantise_row(
    sums: Vector, scales: int, weight_scale: Vector, weight_sum: Vector, bias: Vector
) -> Vector:
    scale, at_code_zero = load_float(scales), load_float(scales + 4)
    return fma(to_float(sums) * scale, weight_scale, fma(weight_sum, at_code_zero, bias))


@each_row
def _dequantise(
    row: int, sums: Vector, scales: int, weight_scale: Vector, weight_sum: Vector, bias: Vector
) -> Vector:
    return _dequantise_row(sums, scales + 8 * row, weight_scale, weight_sum, bias)


@each_row
def _store(row: int, x: Vector, count: int, order: int, out: int, stride: int) -> None:
    if row < count:
        store(out + load_index(order + 4 * row) * stride, x)


@each_row
def _store_sum(
    row: int, x: Vector, count: int, order: int, out: int, stride: int, residual: int
) -> None:
    if row < count:
        offset = load_index(order + 4 * row) * stride
        store(out + offset, x + load(residual + offset))


@kernel
def product(
    first: int,
    last: int,
    code_bytes: int,
    codes: int,
    codes_stride: int,
    scales: int,
    rows: int,
    weights: int,
    steps: int,
    activation: int,
    residual: int,
    order: int,
    out: int,
    out_stride: int,
) -> None:
    """out[order] = residual[order] + activation(codes @ weights), for a range of panels.

    A panel is one vector's width of outputs: `steps` vectors of weights with four bytes a lane,
    then each output's weight scale, scaled weight sum and bias. `residual` is laid out as `out`
    is, or is 0 for none. The last tile reads codes and scales past `rows`, and drops those sums.
    """
    panel_bytes = (steps + 3) * VECTOR_BYTES
    tiled, spare = rows, rows % TILE_ROWS
    if code_bytes == 1 and steps % 4 == 0 and spare <= _LONE_ROWS and rows > TILE_ROWS:
        tiled -= spare
    tiles = (tiled + TILE_ROWS - 1) // TILE_ROWS
    # The weights seldom fit the L2 cache, so each step fetches a little of the next panel.
    ahead_bytes = min(64, panel_bytes // (tiles * steps) + 1)
    for panel in range(first, last):
        start = weights + panel * panel_bytes
        ahead, end, column = start + panel_bytes, start + steps * VECTOR_BYTES, panel * VECTOR_BYTES
        for top in range(0, tiled, TILE_ROWS):
            left, sums = codes + top * codes_stride, tile_of(0)
            if code_bytes == 1:
                for step in range(steps):
                    prefetch(ahead + step * ahead_bytes)
                    right = load(start + step * VECTOR_BYTES)
                    sums = _add_bytes(sums, left + 4 * step, codes_stride, right)
            else:
                for step in range(steps):
                    prefetch(ahead + step * ahead_bytes)
                    right = load(start + step * VECTOR_BYTES)
                    sums = _add_halves(sums, left + 4 * step, codes_stride, right)
            ahead += steps * ahead_bytes

            weight_sum, bias = load(end + VECTOR_BYTES), load(end + 2 * VECTOR_BYTES)
            tile = _dequantise(sums, scales + 8 * top, load(end), weight_sum, bias)
            tile, places = activate(tile, activation), order + 4 * top
            if residual:
                _store_sum(tile, rows - top, places, out + column, out_stride, residual + column)
            else:
                _store(tile, rows - top, places, out + column, out_stride)

        for row in range(tiled, rows):
            x = _multiply_row(codes + row * codes_stride, start, steps)
            weight_sum, bias = load(end + VECTOR_BYTES), load(end + 2 * VECTOR_BYTES)
            x = _dequantise_row(x, scales + 8 * row, load(end), weight_sum, bias)
            x, offset = (
                activate_row(x, activation),
                load_index(order + 4 * row) * out_stride + column,
            )
            store(out + offset, x + load(residual + offset) if residual else x)

"""Depth-wise convolutions, a tile of neighbouring pixels at a time.

Each tile goes on to the next kernel while it is in the L1 cache, so the filtered map is never
written. The work is numbered in tiles, along each row of the map in turn from row `top`.
"""

from vitforge.engines.fused.cpu.kernels import rows
from vitforge.engines.fused.cpu.kernels.activations import NONE, activate
from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline, kernel
from vitforge.engines.fused.cpu.kernels.simd import (
    TILE_ROWS,
    VECTOR_BYTES,
    Tile,
    Vector,
    fma,
    load,
    load_integer,
    store,
    store_integer,
    tile_of,
)

# Room for the address of every pixel that a tile reads, at the largest side of 7.
_TABLE_BYTES = 1024


def temporary_bytes(width: int) -> int:
    return _TABLE_BYTES + TILE_ROWS * (4 * width + 64) + rows.temporary_bytes(width)


@each_row
def _add_tap(pixel: int, sums: Vector, table: int, channel: int, tap: Vector) -> Vector:
    return fma(load(load_integer(table + 8 * pixel) + channel), tap, sums)


@each_row
def _store(pixel: int, x: Vector, out: int, stride: int) -> None:
    store(out + pixel * stride, x)


@inline
def _filter(table: int, channel: int, taps: int, side: int) -> Tile:
    sums = tile_of(load(taps + side * side * VECTOR_BYTES))
    for down in range(side):
        for across in range(side):
            pixels = table + 8 * (down * (TILE_ROWS + side - 1) + across)
            sums = _add_tap(
                sums, pixels, channel, load(taps + (down * side + across) * VECTOR_BYTES)
            )
    return sums


@kernel
def filter_tile(
    y: int,
    x: int,
    source: int,
    stride: int,
    height: int,
    columns: int,
    rows_held: int,
    width: int,
    taps: int,
    side: int,
    activation: int,
    zeros: int,
    temporary: int,
) -> None:
    """Filter the pixels from (y, x) on, into rows that follow the table at `temporary`.

    Row y of the map is row y % `rows_held` of `source`. `zeros` is a pixel outside the map. `taps`
    holds each vector of channels' taps together, and then its bias.
    """
    entry = temporary
    for row in range(y - side // 2, y + side // 2 + 1):
        start = source + max(row, 0) % rows_held * columns * stride
        for column in range(x - side // 2, x + side // 2 + TILE_ROWS):
            is_inside = 0 <= row < height and 0 <= column < columns
            store_integer(entry, start + column * stride if is_inside else zeros)
            entry += 8
    for channel in range(0, 4 * width, VECTOR_BYTES):
        own = taps + channel * (side * side + 1)
        # With the usual side as a constant, the compiler unrolls it and loads each pixel once.
        sums = (
            _filter(temporary, channel, own, 3)
            if side == 3
            else _filter(temporary, channel, own, side)
        )
        _store(activate(sums, activation), temporary + _TABLE_BYTES + channel, 4 * width + 64)


@kernel
def filter_and_normalise(
    first: int,
    last: int,
    top: int,
    source: int,
    stride: int,
    height: int,
    columns: int,
    width: int,
    taps: int,
    side: int,
    zeros: int,
    eps: int,
    affine: int,
    order: int,
    addend: int,
    out: int,
    temporary: int,
) -> None:
    """out = addend + LayerNorm(filter(source)). Both start at row `top`, with the same stride.

    `order` lists the numbers of a tile's rows.
    """
    across, filtered = (columns + TILE_ROWS - 1) // TILE_ROWS, temporary + _TABLE_BYTES
    pitch = 4 * width + 64
    for tile in range(first, last):
        y, x = tile // across, tile % across * TILE_ROWS
        filter_tile(
            *(top + y, x, source, stride, height, columns, height, width),
            *(taps, side, NONE, zeros, temporary),
        )
        at, count = (y * columns + x) * stride, min(TILE_ROWS, columns - x)
        rows.normalise(
            *(0, count, filtered, pitch, width, eps, affine, NONE, order),
            *(addend + at, stride, out + at, stride, filtered + TILE_ROWS * pitch),
        )


@kernel
def filter_and_quantise(
    first: int,
    last: int,
    top: int,
    source: int,
    stride: int,
    height: int,
    columns: int,
    rows_held: int,
    width: int,
    taps: int,
    side: int,
    activation: int,
    zeros: int,
    order: int,
    affine: int,
    code_bytes: int,
    codes: int,
    codes_stride: int,
    scales: int,
    temporary: int,
) -> None:
    """Make a product's input from activation(filter(source)). `order` counts up from 0."""
    across, filtered = (columns + TILE_ROWS - 1) // TILE_ROWS, temporary + _TABLE_BYTES
    pitch = 4 * width + 64
    for tile in range(first, last):
        y, x = tile // across, tile % across * TILE_ROWS
        filter_tile(
            *(top + y, x, source, stride, height, columns, rows_held, width),
            *(taps, side, activation, zeros, temporary),
        )
        at, count = y * columns + x, min(TILE_ROWS, columns - x)
        rows.quantise(
            *(0, count, filtered, pitch, order, width, 0, affine, code_bytes),
            *(codes + at * codes_stride, codes_stride, scales + 8 * at),
            filtered + TILE_ROWS * pitch,
        )

"""Attention with 16-bit products, for windows and for pooled keys alike.

Queries lie along the lanes, so softmax runs down the keys and never sums across a vector. Scales
are set as the values come: one for each query, and one for each head's keys and for its values.
A head's size is a multiple of 16.

For cosine attention, each query and each key is scaled to one length as it is rounded.
"""

import math

from numba import float32

from vitforge.engines.fused.cpu.kernels.intrinsics import each_row, inline, kernel
from vitforge.engines.fused.cpu.kernels.product import multiply_halves
from vitforge.engines.fused.cpu.kernels.simd import (
    LANES,
    ROUNDER,
    TILE_ROWS,
    TRANSPOSE_SIDE,
    VECTOR_BYTES,
    Tile,
    Vector,
    absolute,
    add_squares,
    dot_halves,
    fma,
    keep_first,
    largest,
    load,
    load_float,
    load_fp16,
    maximum,
    pair_low_halves,
    prefetch,
    row_sums,
    scale_by_power_of_two,
    splat,
    square_root,
    store,
    store_first,
    store_float,
    store_low_halves,
    tile_of,
    to_float,
    transpose,
)

LOG2_E = math.log2(math.e)
# A packed head starts with the scales of its keys and its values.
_HEADER_BYTES = 64
_TINY = 1e-20
# A vector of FP16, in a table of biases.
_TABLE_STEP = 2 * LANES
# Weights need the finer codes: with many keys, those that round to zero would add up. The sums of
# weights times values move to floats after each run of keys, before they could overflow.
_TOP_WEIGHT, _TOP_VALUE, _PAIRS_PER_RUN = 16000.0, 2000.0, 32
# The length of a query's or a key's codes in cosine attention. No sum can exceed its square, and
# these codes are fine enough for cosines that are then multiplied by 100.
_LENGTH = 32000.0
# As in torch's normalize. The key of a padding token is all zeros.
_SHORTEST = 1e-12


def packed_head_bytes(keys: int, head_size: int) -> int:
    """Its header, its values by pairs of keys, its keys, and room for a tile's overhang."""
    return _HEADER_BYTES + 2 * (2 * keys + 1 + TILE_ROWS) * -(-head_size // LANES) * LANES


def packing_bytes(keys: int) -> int:
    """What `pack_keys` needs at `temporary`."""
    return 4 * keys + VECTOR_BYTES


def temporary_bytes(queries: int, keys: int, head_size: int) -> int:
    blocks = -(-queries // LANES)
    return VECTOR_BYTES * (head_size + keys + TILE_ROWS + blocks * (2 + keys // 2) + 1)


@inline
def _largest_code(terms: int) -> float:
    """For both sides of a product, so that a sum of `terms` cannot overflow 31 bits."""
    return float32(min(32000.0, math.sqrt(2e9 / terms) - 1))


@inline
def _peak(source: int, stride: int, count: int, width: int) -> float:
    peak = splat(_TINY)
    for at in range(0, width, LANES):
        part = splat(0)
        for row in range(count):
            part = maximum(part, absolute(load(source + row * stride + 4 * at)))
        peak = maximum(peak, keep_first(part, width - at))
    return largest(peak)


@inline
def _gain_to_length(squares: Vector) -> Vector:
    return _LENGTH / maximum(square_root(squares), _SHORTEST)


@each_row
def _add_squares(
    row: int, sums: Vector, source: int, stride: int, last: int, channels: int
) -> Vector:
    return add_squares(sums, keep_first(load(source + min(row, last) * stride), channels))


@inline
def _store_key_gains(keys: int, stride: int, count: int, head_size: int, out: int) -> None:
    """A float for each key, which brings it to _LENGTH."""
    for top in range(0, count, TILE_ROWS):
        squares = tile_of(0)
        for at in range(0, head_size, LANES):
            source = keys + top * stride + 4 * at
            squares = _add_squares(squares, source, stride, count - 1 - top, head_size - at)
        store_first(out + 4 * top, _gain_to_length(row_sums(squares)), TILE_ROWS)


@kernel
def pack_keys(
    first: int,
    last: int,
    keys: int,
    values: int,
    stride: int,
    count: int,
    head_size: int,
    packed: int,
    packed_stride: int,
    scales: int,
    temporary: int,
) -> None:
    """Round a range of heads' keys and values to 16 bits, in the layout that `attend` reads.

    For cosine attention, `scales` has a float for each head. Otherwise it is 0.
    """
    pairs, vectors = (count + 1) // 2, (head_size + LANES - 1) // LANES
    for head in range(first, last):
        own_keys, own_values = keys + 4 * head_size * head, values + 4 * head_size * head
        if scales:
            _store_key_gains(own_keys, stride, count, head_size, temporary)
            key_gain = float32(_LENGTH) / load_float(scales + 4 * head)
        else:
            key_gain = _largest_code(head_size) / _peak(own_keys, stride, count, head_size)
        value_gain = float32(_TOP_VALUE) / _peak(own_values, stride, count, head_size)
        header = packed + head * packed_stride
        store_float(header, float32(LOG2_E) / key_gain)
        store_float(header + 4, float32(1) / value_gain)
        value_codes = header + _HEADER_BYTES
        key_codes = value_codes + vectors * pairs * VECTOR_BYTES
        for vector in range(vectors):
            at = vector * VECTOR_BYTES
            for key in range(count):
                gain = load_float(temporary + 4 * key) if scales else key_gain
                rounded = fma(load(own_keys + key * stride + at), gain, ROUNDER)
                store_low_halves(key_codes + 2 * LANES * (key * vectors + vector), rounded)
            for pair in range(pairs):
                # An odd count's last value is paired with itself, and that copy gets no weight.
                even = load(own_values + 2 * pair * stride + at)
                odd = load(own_values + min(2 * pair + 1, count - 1) * stride + at)
                both = pair_low_halves(
                    fma(even, value_gain, ROUNDER), fma(odd, value_gain, ROUNDER)
                )
                store(value_codes + (vector * pairs + pair) * VECTOR_BYTES, both)


@inline
def _pack_queries(
    source: int, stride: int, count: int, head_size: int, is_cosine: int, out: int
) -> Vector:
    """Up to LANES queries, as a vector for each pair of channels. Returns each query's scale."""
    for lane in range(0, LANES, TRANSPOSE_SIDE):
        top = min(lane, count - 1)
        for channel in range(0, head_size, TRANSPOSE_SIDE):
            square, target = source + top * stride + 4 * channel, out + channel * VECTOR_BYTES
            transpose(square, stride, count - 1 - top, target + 4 * lane, VECTOR_BYTES)
    if is_cosine:
        evens, odds = splat(0), splat(0)
        for at in range(out, out + head_size * VECTOR_BYTES, 2 * VECTOR_BYTES):
            even, odd = load(at), load(at + VECTOR_BYTES)
            evens, odds = fma(even, even, evens), fma(odd, odd, odds)
        gain, scale = _gain_to_length(evens + odds), splat(1 / _LENGTH)
    else:
        peak = splat(_TINY)
        for at in range(out, out + head_size * VECTOR_BYTES, 2 * VECTOR_BYTES):
            peak = maximum(peak, maximum(absolute(load(at)), absolute(load(at + VECTOR_BYTES))))
        gain = _largest_code(head_size) / peak
        scale = peak * (float32(1) / _largest_code(head_size))
    for pair in range(head_size // 2):
        even, odd = load(out + 2 * pair * VECTOR_BYTES), load(out + (2 * pair + 1) * VECTOR_BYTES)
        both = pair_low_halves(fma(even, gain, ROUNDER), fma(odd, gain, ROUNDER))
        store(out + pair * VECTOR_BYTES, both)
    return scale


@each_row
def _scale(row: int, sums: Vector, scale: Vector) -> Vector:
    return to_float(sums) * scale


@each_row
def _add_table(row: int, scores: Vector, table: int, ahead: int) -> Vector:
    prefetch(table + ahead + row * _TABLE_STEP)
    return scores + load_fp16(table + row * _TABLE_STEP)


@each_row
def _store_scores(row: int, scores: Vector, out: int) -> None:
    store(out + row * VECTOR_BYTES, scores)


@inline
def _weight(scores: Vector, peak: Vector) -> Vector:
    """_TOP_WEIGHT * 2**(scores - peak), to within 0.2%, with ROUNDER added."""
    power = maximum(scores - peak, -30.0)
    rounded = power + ROUNDER
    fraction = power - (rounded - ROUNDER)
    near_one = fma(fma(fraction, 0.2384237, 0.7034503), fraction, 1.0004437)
    return fma(scale_by_power_of_two(near_one, rounded), _TOP_WEIGHT, ROUNDER)


@each_row
def _add_run(row: int, run: Vector, sums: Tile) -> Vector:
    return sums[row] + to_float(run)


@inline
def _mix(weights: int, weights_stride: int, values: int, pairs: int) -> Tile:
    sums = tile_of(0)
    for pair in range(0, pairs, _PAIRS_PER_RUN):
        left, right = weights + pair * weights_stride, values + pair * VECTOR_BYTES
        run = multiply_halves(left, 4, weights_stride, right, min(_PAIRS_PER_RUN, pairs - pair))
        sums = _add_run(run, sums)
    return sums


@each_row
def _store_mixed(
    row: int, sums: Vector, count: int, scales: int, out: int, stride: int, channels: int
) -> None:
    if row < count:
        store_first(out + row * stride, sums * load_float(scales + 4 * row), channels)


@kernel
def attend(
    first: int,
    last: int,
    queries: int,
    stride: int,
    count: int,
    packed: int,
    packed_stride: int,
    keys: int,
    head_size: int,
    is_cosine: int,
    bias: int,
    mask: int,
    out: int,
    out_stride: int,
    temporary: int,
) -> None:
    """softmax(queries @ keys + bias + mask) @ values, for a range of heads.

    `bias` is [heads, blocks of queries, keys] vectors of FP16, in powers of two, and `mask` is one
    head's worth of the same. Either is 0 for none.
    """
    blocks, pairs = (count + LANES - 1) // LANES, (keys + 1) // 2
    vectors = (head_size + LANES - 1) // LANES
    scores = temporary + head_size * VECTOR_BYTES
    out_scales = scores + (keys + TILE_ROWS) * VECTOR_BYTES
    weights, weights_stride = out_scales + blocks * VECTOR_BYTES, blocks * VECTOR_BYTES
    ones, key_stride = pair_low_halves(ROUNDER + 1, ROUNDER + 1), 2 * LANES * vectors
    for head in range(first, last):
        header, channel = packed + head * packed_stride, 4 * head_size * head
        value_codes = header + _HEADER_BYTES
        key_codes = value_codes + vectors * pairs * VECTOR_BYTES
        for block in range(blocks):
            own = queries + block * LANES * stride + channel
            scale = _pack_queries(
                own, stride, count - block * LANES, head_size, is_cosine, temporary
            )
            scale = scale * load_float(header)
            for key in range(0, keys, TILE_ROWS):
                left = key_codes + key * key_stride
                tile = _scale(
                    multiply_halves(left, key_stride, 4, temporary, head_size // 2), scale
                )
                at, table_bytes = (block * keys + key) * _TABLE_STEP, blocks * keys * _TABLE_STEP
                if bias:  # the next head's is fetched meanwhile
                    tile = _add_table(tile, bias + head * table_bytes + at, table_bytes)
                if mask:
                    tile = _add_table(tile, mask + at, 0)
                _store_scores(tile, scores + key * VECTOR_BYTES)

            # An odd count's last key is paired with one that gets no weight.
            store(scores + keys * VECTOR_BYTES, -1e30)
            peak = splat(-1e30)
            for at in range(scores, scores + keys * VECTOR_BYTES, 2 * VECTOR_BYTES):
                peak = maximum(peak, maximum(load(at), load(at + VECTOR_BYTES)))
            totals = splat(0)
            for pair in range(pairs):
                even = _weight(load(scores + 2 * pair * VECTOR_BYTES), peak)
                odd = _weight(load(scores + (2 * pair + 1) * VECTOR_BYTES), peak)
                both = pair_low_halves(even, odd)
                store(weights + pair * weights_stride + block * VECTOR_BYTES, both)
                totals = dot_halves(totals, both, ones)
            store(out_scales + block * VECTOR_BYTES, load_float(header + 4) / to_float(totals))

        for vector in range(vectors):
            right, channels = (
                value_codes + vector * pairs * VECTOR_BYTES,
                head_size - vector * LANES,
            )
            for top in range(0, count, TILE_ROWS):
                sums = _mix(weights + 4 * top, weights_stride, right, pairs)
                target = out + top * out_stride + channel + vector * VECTOR_BYTES
                _store_mixed(sums, count - top, out_scales + 4 * top, target, out_stride, channels)

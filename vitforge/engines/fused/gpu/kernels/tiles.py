"""Device functions that the kernels share. Values are stored in FP16 and summed in FP32.

Tiles have power-of-two sides. A width such as 96 or 192 is therefore held as two *halves*, 64 + 32
or 128 + 64, wherever padding it would waste tensor-core work.
"""

import triton
import triton.language as tl


def halves(width: int) -> dict[str, int] | None:
    """The kernels' FIRST and SECOND, if `width` is the sum of two tile sides."""
    first = triton.next_power_of_2(width) // 2
    second = width - first
    fits = second >= 16 and second == triton.next_power_of_2(second)
    return {"FIRST": first, "SECOND": second} if fits else None


@triton.jit
def row_block(block, BLOCK: tl.constexpr):
    """64-bit: a large batch has more than 2**31 elements."""
    return block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    return x


@triton.jit
def per_column(pointer, columns, WIDTH: tl.constexpr):
    """[1, columns] in FP32, and 0 past WIDTH."""
    return tl.load(pointer + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def normalise(x, columns, WIDTH: tl.constexpr, EPS: tl.constexpr):
    """LayerNorm without its affine, of an FP32 tile that is 0 past WIDTH."""
    centred = tl.where(columns[None, :] < WIDTH, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    return centred * tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + EPS)[:, None]


@triton.jit
def layer_norm(x, affine, columns, WIDTH: tl.constexpr, EPS: tl.constexpr):
    """`affine` is [2, WIDTH]: the scale, then the bias."""
    unit = normalise(x, columns, WIDTH, EPS)
    return unit * per_column(affine, columns, WIDTH) + per_column(affine + WIDTH, columns, WIDTH)


@triton.jit
def normalised_halves(rows, is_real, FIRST: tl.constexpr, SECOND: tl.constexpr, EPS: tl.constexpr):
    """Load the rows that `rows` [M] points at, and return their bare LayerNorm as FP16 halves."""
    a = tl.load(rows[:, None] + tl.arange(0, FIRST), is_real[:, None], 0.0).to(tl.float32)
    b = tl.load(rows[:, None] + FIRST + tl.arange(0, SECOND), is_real[:, None], 0.0).to(tl.float32)
    mean = (tl.sum(a, 1) + tl.sum(b, 1))[:, None] / (FIRST + SECOND)
    a, b = a - mean, b - mean
    gain = tl.rsqrt((tl.sum(a * a, 1) + tl.sum(b * b, 1)) / (FIRST + SECOND) + EPS)[:, None]
    return (a * gain).to(tl.float16), (b * gain).to(tl.float16)


@triton.jit
def multiply(x, weight, inputs, outputs, INPUTS: tl.constexpr, total):
    """total + x @ weight[outputs, inputs].T, for a weight stored as torch does: [out, INPUTS]."""
    return tl.dot(x, tl.load(weight + outputs[None, :] * INPUTS + inputs[:, None]), total)


@triton.jit
def project_halves(a, b, weight, bias, outputs):
    """Some outputs of a linear layer whose input is held as halves."""
    FIRST: tl.constexpr = a.shape[1]
    WIDTH: tl.constexpr = FIRST + b.shape[1]
    total = tl.zeros((a.shape[0], outputs.shape[0]), tl.float32)
    total = multiply(a, weight, tl.arange(0, FIRST), outputs, WIDTH, total)
    total = multiply(b, weight, tl.arange(FIRST, WIDTH), outputs, WIDTH, total)
    return total + tl.load(bias + outputs).to(tl.float32)[None, :]


@triton.jit
def store_with_residual(out, x, bias, total, starts, is_real, columns, WIDTH: tl.constexpr):
    """out = x + total + bias, in the rows that begin at the offsets `starts`."""
    offsets, mask = starts[:, None] + columns, is_real[:, None] & (columns < WIDTH)[None, :]
    residual = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    tl.store(out + offsets, residual + total + per_column(bias, columns, WIDTH), mask)


@triton.jit
def depthwise(
    x,
    taps,
    pixels,
    is_real,
    channels,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
):
    """A zero-padded depth-wise convolution of [B, ROWS, COLUMNS, WIDTH] at flat `pixels`.

    `taps` is [SIDE * SIDE + 1, WIDTH]: the filter's taps, then the bias.
    """
    place = (pixels % (ROWS * COLUMNS)).to(tl.int32)
    row, column = place // COLUMNS, place % COLUMNS
    centre = x + pixels[:, None] * WIDTH + channels
    total = tl.zeros(centre.shape, tl.float32) + per_column(
        taps + SIDE * SIDE * WIDTH, channels, WIDTH
    )
    for i in range(SIDE):
        down = i - SIDE // 2
        in_rows = is_real & (row + down >= 0) & (row + down < ROWS)
        for j in tl.static_range(SIDE):
            across = j - SIDE // 2
            inside = in_rows & (column + across >= 0) & (column + across < COLUMNS)
            mask = inside[:, None] & (channels < WIDTH)[None, :]
            value = tl.load(centre + (down * COLUMNS + across) * WIDTH, mask, 0.0)
            total += value.to(tl.float32) * per_column(
                taps + (i * SIDE + j) * WIDTH, channels, WIDTH
            )
    return total

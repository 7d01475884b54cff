"""One pass over rows, with any of: 2x2 merge, residual add, LayerNorm, affine, 8-bit scaling."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.kernels.tiles import activate, normalise, per_column, row_block
from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings

_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


@dataclass(frozen=True)
class Rows:
    """`values`, times `scales` [rows] if they are 8-bit. `summed` is the input plus its branch."""

    values: Tensor
    scales: Tensor | None = None
    summed: Tensor | None = None


@triton.jit(do_not_specialize=["count"])
def _transform_rows(
    x,
    merge,
    branch,
    affine,
    summed,
    out,
    scales,
    count,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    MERGED: tl.constexpr,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    rows, columns = row_block(tl.program_id(0), BLOCK_M), tl.arange(0, PADDED)
    offsets = rows[:, None] * WIDTH + columns
    mask = (rows < count)[:, None] & (columns < WIDTH)[None, :]
    if merge is None:
        values = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    else:
        PART: tl.constexpr = WIDTH // 4
        token = tl.load(merge + (rows % MERGED)[:, None] * 4 + columns // PART, mask, -1)
        source = ((rows // MERGED * TOKENS)[:, None] + token) * PART + columns % PART
        values = tl.load(x + source, token >= 0, 0.0).to(tl.float32)
    if branch is not None:
        values += tl.load(branch + offsets, mask, 0.0).to(tl.float32)
        tl.store(summed + offsets, values, mask)
    if EPS is not None:
        values = normalise(values, columns, WIDTH, EPS)
    if affine is not None:
        values *= per_column(affine, columns, WIDTH)
        values += per_column(affine + WIDTH, columns, WIDTH)
    values = activate(values, ACTIVATION)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / LARGEST
        tl.store(scales + rows, scale, rows < count)
        values *= (1 / scale)[:, None]
        if LARGEST == 127:
            values = tl.floor(values + 0.5)  # a cast to an integer truncates
        else:
            # Rounded to FP8's three bits by hand: the interpreter's cast loses the carry.
            bits = values.to(tl.int32, bitcast=True)
            values = ((bits + (1 << 19)) & -(1 << 20)).to(tl.float32, bitcast=True)
    tl.store(out + offsets, values.to(out.dtype.element_ty), mask)


def transform_rows(
    launch: Launcher,
    x: Tensor,
    *,
    merge: Tensor | None = None,
    branch: Tensor | None = None,
    eps: float | None = None,
    affine: Tensor | None = None,
    activation: str | None = None,
    dtype: torch.dtype = torch.float16,
) -> Rows:
    """Apply the steps that are given, in the order of the arguments, to [..., C].

    `merge` [merged, 4] names the tokens of [B, tokens, C] that make each row of 4C; -1 is zeros.
    `affine` is [2, width]. An 8-bit `dtype` scales each row to fill it.
    """
    shape = x.shape if merge is None else (len(x), len(merge), 4 * x.shape[-1])
    out = x.new_empty(shape, dtype=dtype)
    width, count = shape[-1], out.numel() // shape[-1]
    scales = x.new_empty(count, dtype=torch.float32) if dtype in _LARGEST else None
    summed = None if branch is None else torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    blocks = [
        (max(1, size // padded), warps, 1) for size, warps in ((4096, 8), (2048, 4), (1024, 2))
    ]
    launch(
        Launch(
            _transform_rows,
            (x, merge, branch, affine, summed, out, scales, count),
            {
                "WIDTH": width,
                "PADDED": padded,
                "TOKENS": None if merge is None else x.shape[1],
                "MERGED": None if merge is None else len(merge),
                "EPS": eps,
                "ACTIVATION": activation,
                "LARGEST": _LARGEST.get(dtype),
            },
            count,
            lambda tiling: triton.cdiv(count, tiling["BLOCK_M"]),
            tilings("M", *blocks),
            outputs=tuple(each for each in (out, scales, summed) if each is not None),
        )
    )
    return Rows(out, scales, summed)

"""x + proj(attention(qkv(LN(x)))) for one window a program, in Swin's narrow stages.

Each token is read and written once; q, k, v and the scores never leave the chip.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.kernels.attention import BIAS_TILE, Windows
from vitforge.engines.fused.gpu.kernels.linear import Weights
from vitforge.engines.fused.gpu.kernels.tiles import (
    halves,
    multiply,
    normalised_halves,
    project_halves,
    store_with_residual,
)
from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings

MAX_WIDTH = 192  # wider, a window's tokens and their sums no longer fit in registers


@triton.jit
def _head_part(a, b, weight, bias, fill, is_real, outputs):
    part = project_halves(a, b, weight, bias, outputs).to(tl.float16)
    if fill is not None:
        part = tl.where(is_real[:, None], part, tl.load(fill + outputs)[None, :])
    return part


@triton.jit
def _window_block(
    x,
    qkv_weight,
    qkv_bias,
    proj_weight,
    proj_bias,
    tokens,
    kinds,
    bias,
    fill,
    out,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOWS: tl.constexpr,
    AREA: tl.constexpr,
    TOKENS: tl.constexpr,
    EPS: tl.constexpr,
    SIDE: tl.constexpr,
):
    WIDTH: tl.constexpr = FIRST + SECOND
    HEAD: tl.constexpr = WIDTH // HEADS
    window, image = tl.program_id(0) % WINDOWS, (tl.program_id(0) // WINDOWS).to(tl.int64)
    places = tl.arange(0, SIDE)
    members = tl.load(tokens + window * AREA + places, places < AREA, -1)
    is_real, starts = members >= 0, (image * TOKENS + members) * WIDTH
    a, b = normalised_halves(x + starts, is_real, FIRST, SECOND, EPS)

    table = bias + tl.load(kinds + window) * HEADS * SIDE * SIDE + places[:, None] * SIDE + places
    first, second = tl.arange(0, FIRST), tl.arange(FIRST, WIDTH)
    first_sum, second_sum = tl.zeros(a.shape, tl.float32), tl.zeros(b.shape, tl.float32)
    for head in range(HEADS):
        channels = head * HEAD + tl.arange(0, HEAD)
        q = _head_part(a, b, qkv_weight, qkv_bias, None, is_real, channels)
        k = _head_part(a, b, qkv_weight, qkv_bias, fill, is_real, WIDTH + channels)
        scores = tl.dot(q, tl.trans(k)) + tl.load(table + head * SIDE * SIDE).to(tl.float32)
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        v = _head_part(a, b, qkv_weight, qkv_bias, fill, is_real, 2 * WIDTH + channels)
        mixed = (tl.dot(weights.to(tl.float16), v) / tl.sum(weights, 1)[:, None]).to(tl.float16)
        first_sum = multiply(mixed, proj_weight, channels, first, WIDTH, first_sum)
        second_sum = multiply(mixed, proj_weight, channels, second, WIDTH, second_sum)
    store_with_residual(out, x, proj_bias, first_sum, starts, is_real, first, WIDTH)
    store_with_residual(out, x, proj_bias, second_sum, starts, is_real, second, WIDTH)


def fits(width: int, heads: int, area: int) -> bool:
    is_narrow = width <= MAX_WIDTH and halves(width) is not None
    return is_narrow and area <= BIAS_TILE and width // heads in (16, 32, 64)


def window_block(
    launch: Launcher,
    x: Tensor,
    qkv: Weights,
    proj: Weights,
    windows: Windows,
    heads: int,
    eps: float,
) -> Tensor:
    """[B, L, C] -> [B, L, C], where `fits`. The norm's affine is folded into `qkv`."""
    (batch, length, width), (count, area) = x.shape, windows.tokens.shape
    out = torch.empty_like(x)
    layout = (windows.tokens, windows.kinds, windows.bias, windows.fill)
    shape = {"HEADS": heads, "WINDOWS": count, "AREA": area, "TOKENS": length, "SIDE": BIAS_TILE}
    launch(
        Launch(
            _window_block,
            (x, qkv.matrix, qkv.bias, proj.matrix, proj.bias, *layout, out),
            {**(halves(width) or {}), **shape, "EPS": eps},
            batch,
            lambda _: batch * count,
            tilings("", (4, 1), (4, 2), (8, 2)),
            outputs=(out,),
            flops=4 * batch * width * (2 * length * width + count * area * area),
        )
    )
    return out

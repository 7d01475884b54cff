"""x + fc2(GELU(fc1(LN(x)))) in one kernel: the 4C activations never reach device memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.kernels.linear import Weights
from vitforge.engines.fused.gpu.kernels.tiles import (
    activate,
    halves,
    multiply,
    normalised_halves,
    project_halves,
    row_block,
    store_with_residual,
)
from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings

MAX_WIDTH = 256  # wider, the products are bound by arithmetic and the sums outgrow the registers


@triton.jit(do_not_specialize=["count"])
def _mlp(
    x,
    up_weight,
    up_bias,
    down_weight,
    down_bias,
    out,
    count,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_H: tl.constexpr,
):
    WIDTH: tl.constexpr = FIRST + SECOND
    rows = row_block(tl.program_id(0), BLOCK_M)
    is_real, starts = rows < count, rows * WIDTH
    a, b = normalised_halves(x + starts, is_real, FIRST, SECOND, EPS)
    first, second = tl.arange(0, FIRST), tl.arange(FIRST, WIDTH)
    first_sum, second_sum = tl.zeros(a.shape, tl.float32), tl.zeros(b.shape, tl.float32)
    for start in range(0, 4 * WIDTH, BLOCK_H):
        units = start + tl.arange(0, BLOCK_H)
        hidden = activate(project_halves(a, b, up_weight, up_bias, units), "gelu").to(tl.float16)
        first_sum = multiply(hidden, down_weight, units, first, 4 * WIDTH, first_sum)
        second_sum = multiply(hidden, down_weight, units, second, 4 * WIDTH, second_sum)
    store_with_residual(out, x, down_bias, first_sum, starts, is_real, first, WIDTH)
    store_with_residual(out, x, down_bias, second_sum, starts, is_real, second, WIDTH)


def fits(width: int) -> bool:
    return width <= MAX_WIDTH and halves(width) is not None


def mlp(launch: Launcher, x: Tensor, up: Weights, down: Weights, eps: float) -> Tensor:
    """[..., C] -> [..., C], where `fits`. The norm's affine is folded into `up`."""
    out, width = torch.empty_like(x), x.shape[-1]
    count = x.numel() // width
    launch(
        Launch(
            _mlp,
            (x, up.matrix, up.bias, down.matrix, down.bias, out, count),
            {**(halves(width) or {}), "EPS": eps},
            count,
            lambda tiling: triton.cdiv(count, tiling["BLOCK_M"]),
            tilings("MH", (64, 32, 4, 2), (64, 64, 4, 3), (128, 64, 8, 2), (16, 64, 4, 2)),
            outputs=(out,),
            flops=16 * count * width * width,
        )
    )
    return out

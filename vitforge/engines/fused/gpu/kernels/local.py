"""EPVT's depth-wise convolutions, each fused with what follows it. Maps are [B, H, W, C]."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.kernels.linear import Weights
from vitforge.engines.fused.gpu.kernels.tiles import (
    activate,
    depthwise,
    layer_norm,
    row_block,
    store_with_residual,
)
from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings


@triton.jit(do_not_specialize=["count"])
def _add_normed_branches(
    x,
    taps,
    local_affine,
    other,
    other_affine,
    out,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    PADDED: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    pixels, channels = row_block(tl.program_id(0), BLOCK_M), tl.arange(0, PADDED)
    offsets = pixels[:, None] * WIDTH + channels
    mask = (pixels < count)[:, None] & (channels < WIDTH)[None, :]
    total = tl.load(x + offsets, mask, 0.0).to(tl.float32)
    if taps is not None:
        local = depthwise(x, taps, pixels, pixels < count, channels, ROWS, COLUMNS, WIDTH, SIDE)
        total += layer_norm(local, local_affine, channels, WIDTH, EPS)
    if other is not None:
        branch = tl.load(other + offsets, mask, 0.0).to(tl.float32)
        if other_affine is not None:
            branch = layer_norm(branch, other_affine, channels, WIDTH, EPS)
        total += branch
    tl.store(out + offsets, total, mask)


def add_normed_branches(
    launch: Launcher,
    x: Tensor,
    local: tuple[Tensor, Tensor] | None,
    other: tuple[Tensor, Tensor | None] | None,
    eps: float,
) -> Tensor:
    """x + LN(DW(x)) + LN(other): LPM with only `local`, and SIF with both.

    `local` is the filter's taps and its norm's affine; `other` is a map and its norm's affine, or
    None to add the map as it is.
    """
    out, (taps, local_affine) = torch.empty_like(x), local or (None, None)
    count, padded = x.numel() // x.shape[-1], triton.next_power_of_2(x.shape[-1])
    blocks = [
        (max(1, size // padded), warps, 1) for size, warps in ((2048, 4), (4096, 8), (1024, 4))
    ]
    launch(
        Launch(
            _add_normed_branches,
            (x, taps, local_affine, *(other or (None, None)), out, count),
            {**_geometry(x, taps), "PADDED": padded, "EPS": eps},
            count,
            lambda tiling: triton.cdiv(count, tiling["BLOCK_M"]),
            tilings("M", *blocks),
            outputs=(out,),
        )
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _convolve_and_project(
    hidden,
    taps,
    weight,
    bias,
    x,
    out,
    count,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    pixels, outputs = row_block(tl.program_id(0), BLOCK_M), tl.arange(0, PADDED)
    total = tl.zeros((BLOCK_M, PADDED), tl.float32)
    for start in range(0, WIDTH, BLOCK_K):
        units = start + tl.arange(0, BLOCK_K)
        mixed = depthwise(hidden, taps, pixels, pixels < count, units, ROWS, COLUMNS, WIDTH, SIDE)
        inside = (units < WIDTH)[:, None] & (outputs < OUTPUTS)[None, :]
        matrix = tl.load(weight + outputs[None, :] * WIDTH + units[:, None], inside, 0.0)
        total = tl.dot(activate(mixed, ACTIVATION).to(tl.float16), matrix, total)
    store_with_residual(out, x, bias, total, pixels * OUTPUTS, pixels < count, outputs, OUTPUTS)


def convolve_and_project(
    launch: Launcher, hidden: Tensor, taps: Tensor, activation: str, down: Weights, x: Tensor
) -> Tensor:
    """x + fc2(activation(DW(hidden))): the CFFN's hidden map is not written a second time."""
    out, outputs = torch.empty_like(x), x.shape[-1]
    count, padded = x.numel() // outputs, max(16, triton.next_power_of_2(outputs))
    wide = 8 if padded > 128 else 4
    launch(
        Launch(
            _convolve_and_project,
            (hidden, taps, down.matrix, down.bias, x, out, count),
            {
                **_geometry(hidden, taps),
                "OUTPUTS": outputs,
                "PADDED": padded,
                "ACTIVATION": activation,
            },
            count,
            lambda tiling: triton.cdiv(count, tiling["BLOCK_M"]),
            tilings("MK", (32, 32, wide, 1), (64, 64, wide, 1), (64, 32, wide, 2), (16, 64, 4, 1)),
            outputs=(out,),
            flops=2 * hidden.numel() * outputs,
        )
    )
    return out


def _geometry(feature_map: Tensor, taps: Tensor | None) -> dict[str, int | None]:
    _, rows, columns, width = feature_map.shape
    side = None if taps is None else math.isqrt(len(taps) - 1)
    return {"ROWS": rows, "COLUMNS": columns, "WIDTH": width, "SIDE": side}

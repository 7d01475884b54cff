"""uint8 pixels to first-stage tokens in one pass: normalisation, convolution and LayerNorm."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from vitforge.engines.fused.gpu.kernels.tiles import layer_norm, multiply, per_column, row_block
from vitforge.engines.fused.gpu.launching import Launch, Launcher, tilings, upload
from vitforge.engines.fused.program import Array, Convolution

TAP_BLOCK = 32


@dataclass(frozen=True)
class Stem:
    """`matrix` is [padded width, padded taps], taps running over rows, columns and colours.

    `colours` is [2, 3]: what to subtract from a pixel, and what then to multiply it by.
    """

    matrix: Tensor
    bias: Tensor
    affine: Tensor
    colours: Tensor
    side: int
    stride: int
    padding: int
    eps: float

    @classmethod
    def of(cls, step: Convolution, colours: Array, device: torch.device) -> "Stem":
        assert step.layer.weight is not None and step.norm.affine is not None
        width, taps = step.layer.weight.shape
        spare = (0, -taps % TAP_BLOCK, 0, max(16, triton.next_power_of_2(width)) - width)
        return cls(
            nn.functional.pad(upload(step.layer.weight, device), spare).half(),
            upload(step.layer.bias, device),
            upload(step.norm.affine, device),
            upload(colours, device),
            *(step.side, step.stride, step.padding, step.norm.eps),
        )


@triton.jit(do_not_specialize=["count"])
def _stem(
    images,
    weight,
    bias,
    affine,
    colours,
    out,
    count,
    HEIGHT: tl.constexpr,
    BREADTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    tokens, channels = row_block(tl.program_id(0), BLOCK_M), tl.arange(0, PADDED)
    place = (tokens % (ROWS * COLUMNS)).to(tl.int32)
    top, left = place // COLUMNS * STRIDE - PADDING, place % COLUMNS * STRIDE - PADDING
    image = images + tokens // (ROWS * COLUMNS) * (HEIGHT * BREADTH * 3)
    total = tl.zeros((BLOCK_M, PADDED), tl.float32)
    for start in range(0, TAPS, BLOCK_K):
        taps = start + tl.arange(0, BLOCK_K)
        y, x = top[:, None] + taps // (3 * SIDE), left[:, None] + taps // 3 % SIDE
        inside = (y >= 0) & (y < HEIGHT) & (x >= 0) & (x < BREADTH)
        inside &= (tokens < count)[:, None] & (taps < 3 * SIDE * SIDE)[None, :]
        pixels = tl.load(image[:, None] + ((y * BREADTH + x) * 3 + taps % 3), inside, 0)
        offset, gain = tl.load(colours + taps % 3), tl.load(colours + 3 + taps % 3)
        # Padding is zero after normalisation, which is why the mean cannot fold into the weights.
        patch = tl.where(inside, (pixels.to(tl.float32) - offset) * gain, 0.0)
        total = multiply(patch.to(tl.float16), weight, taps, channels, TAPS, total)
    result = layer_norm(total + per_column(bias, channels, WIDTH), affine, channels, WIDTH, EPS)
    mask = (tokens < count)[:, None] & (channels < WIDTH)[None, :]
    tl.store(out + tokens[:, None] * WIDTH + channels, result, mask)


def embed(launch: Launcher, images: Tensor, stem: Stem, extra: tuple[int, int] = (0, 0)) -> Tensor:
    """uint8 [B, H, W, 3] -> FP16 [B, rows, columns, C], with `extra` zeros below and right."""
    (batch, height, breadth, _), (padded, taps) = images.shape, stem.matrix.shape
    rows, columns = (
        (n + 2 * stem.padding - stem.side) // stem.stride + 1
        for n in (height + extra[0], breadth + extra[1])
    )
    out = images.new_empty((batch, rows, columns, len(stem.bias)), dtype=torch.float16)
    count = batch * rows * columns
    launch(
        Launch(
            _stem,
            (images, stem.matrix, stem.bias, stem.affine, stem.colours, out, count),
            {
                "HEIGHT": height,
                "BREADTH": breadth,
                "ROWS": rows,
                "COLUMNS": columns,
                "SIDE": stem.side,
                "STRIDE": stem.stride,
                "PADDING": stem.padding,
                "WIDTH": len(stem.bias),
                "PADDED": padded,
                "TAPS": taps,
                "EPS": stem.eps,
            },
            count,
            lambda tiling: triton.cdiv(count, tiling["BLOCK_M"]),
            tilings("MK", (32, TAP_BLOCK, 4, 1), (64, TAP_BLOCK, 4, 1), (128, 16, 8, 1)),
            outputs=(out,),
            flops=6 * out.numel() * stem.side**2,
        )
    )
    return out

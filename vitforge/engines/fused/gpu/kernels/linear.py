"""A matrix product, in FP16 or 8 bits, with its bias, activation and residual done in registers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vitforge.engines.fused.gpu.kernels.rows import Rows
from vitforge.engines.fused.gpu.kernels.tiles import activate, per_column, row_block
from vitforge.engines.fused.gpu.launching import LIBRARY, Launch, Launcher, tilings


@dataclass(frozen=True)
class Weights:
    """`matrix` is [outputs, inputs]; an 8-bit one has `scales` [outputs]."""

    matrix: Tensor
    bias: Tensor
    scales: Tensor | None = None


@triton.jit(do_not_specialize=["count"])
def _linear(
    x,
    row_scales,
    weight,
    weight_scales,
    bias,
    residual,
    out,
    count,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # Neighbouring programs share their rows; the weights are small enough to stay in L2.
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    rows = row_block(tl.program_id(0) // ACROSS, BLOCK_M)
    outputs = tl.program_id(0) % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N)
    # Tiles that overhang read the last row or output again, which needs no mask in the loop.
    left = x + tl.minimum(rows, count - 1)[:, None] * INPUTS
    right = weight + tl.minimum(outputs, OUTPUTS - 1)[None, :] * INPUTS
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BLOCK_M, BLOCK_N), SUM)
    for start in range(0, INPUTS, BLOCK_K):
        inputs = start + tl.arange(0, BLOCK_K)
        if INPUTS % BLOCK_K == 0:
            a, b = tl.load(left + inputs[None, :]), tl.load(right + inputs[:, None])
        else:
            a = tl.load(left + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
            b = tl.load(right + inputs[:, None], inputs[:, None] < INPUTS, 0.0)
        total = tl.dot(a, b, total, out_dtype=SUM)

    result = total.to(tl.float32)
    if row_scales is not None:
        result *= tl.load(row_scales + rows, rows < count, 0.0)[:, None]
        result *= per_column(weight_scales, outputs, OUTPUTS)
    result = activate(result + per_column(bias, outputs, OUTPUTS), ACTIVATION)
    offsets = rows[:, None] * OUTPUTS + outputs
    mask = (rows < count)[:, None] & (outputs < OUTPUTS)[None, :]
    if residual is not None:
        result += tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    tl.store(out + offsets, result, mask)


def linear(
    launch: Launcher,
    x: Rows,
    weights: Weights,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(x @ weights). In FP16, tuning chooses between this and cuBLAS."""
    outputs, inputs = weights.matrix.shape
    out = x.values.new_empty((*x.values.shape[:-1], outputs), dtype=torch.float16)
    count = out.numel() // outputs

    def library() -> None:
        flat = x.values.view(count, inputs)
        torch.addmm(weights.bias, flat, weights.matrix.T, out=out.view(count, outputs))
        if activation:
            getattr(torch.ops.aten, f"{activation}_")(out)
        if residual is not None:
            out.add_(residual)

    # 128 bytes of each row a step, unless the rows are shorter.
    step = max(32, min(128 // x.values.element_size(), triton.next_power_of_2(inputs)))
    shapes = [(64, 64, 4, 3), (128, 128, 8, 3), (128, 256, 8, 3), (32, 32, 2, 4)]
    ours = tilings("MNK", *((m, n, step, warps, stages) for m, n, warps, stages in shapes))
    launch(
        Launch(
            _linear,
            (
                x.values,
                x.scales,
                weights.matrix,
                weights.scales,
                weights.bias,
                residual,
                out,
                count,
            ),
            {"INPUTS": inputs, "OUTPUTS": outputs, "ACTIVATION": activation},
            count,
            lambda t: triton.cdiv(count, t["BLOCK_M"]) * triton.cdiv(outputs, t["BLOCK_N"]),
            [*ours, LIBRARY] if x.scales is None else ours,
            outputs=(out,),
            flops=2 * count * inputs * outputs,
            library=library,
        )
    )
    return out

"""Standard ONNX for each torch function that the models call.

A lowering takes `emit(op_type, *inputs, **attributes)` and then the torch call's own arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

Emit = Callable[..., Any]


def _same_operands(op: str, emit: Emit, *operands: Tensor) -> Any:
    return emit(op, *operands)


def _bias_or_zeros(bias: Tensor | None, weight: Tensor) -> Tensor:
    """Every layer gets a bias, since quantisation writes its corrections there."""
    return torch.zeros(len(weight)) if bias is None else bias


def _linear(emit: Emit, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    return emit("Add", emit("MatMul", x, weight.T.contiguous()), _bias_or_zeros(bias, weight))


def _layer_norm(
    emit: Emit, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    if len(shape) != 1:
        raise NotImplementedError(f"layer_norm over {len(shape)} axes: no lowering")
    scale = torch.ones(shape) if weight is None else weight
    shift = torch.zeros(shape) if bias is None else bias
    return emit("LayerNormalization", x, scale, shift, axis=-1, epsilon=eps, stash_type=1)


def _normalize(emit: Emit, x: Tensor, p: float, dim: int, eps: float, out: None = None) -> Any:
    """`to_fp16` recognises these three nodes, and keeps them in FP32."""
    if p != 2 or dim not in (-1, x.ndim - 1) or out is not None:
        raise NotImplementedError("normalize lowers only the L2 norm over the last axis")
    length = emit("ReduceL2", x, np.array([-1], np.int64), keepdims=1)
    return emit("Div", x, emit("Max", length, np.float32(eps)))


def _conv2d(
    emit: Emit,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Any:
    geometry = {"strides": stride, "pads": [*padding, *padding], "dilations": dilation}
    bias = _bias_or_zeros(bias, weight)
    return emit("Conv", x, weight, bias, kernel_shape=weight.shape[2:], group=groups, **geometry)


def _attention(
    emit: Emit, q: Tensor, k: Tensor, v: Tensor, *, scale: float, attn_mask: Tensor | None = None
) -> Any:
    # MatMul, at most one Add, Softmax, MatMul, all 4-D: the pattern that TensorRT fuses.
    queries = q if scale == 1 else emit("Mul", q, np.float32(scale))
    scores = emit("MatMul", queries, emit("Transpose", k, perm=[0, 1, 3, 2]))
    if attn_mask is not None:
        scores = emit("Add", scores, attn_mask)
    return emit("MatMul", emit("Softmax", scores, axis=-1), v)


def _reshape(emit: Emit, x: Tensor, *shape: int) -> Any:
    if shape[0] != -1:
        raise NotImplementedError(f"reshape to {shape} would freeze the batch: lead with -1")
    return x if shape[1:] == x.shape[1:] else emit("Reshape", x, np.array(shape, np.int64))


def _pad(emit: Emit, x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Any:
    if mode != "constant" or value or x.ndim != 4:
        raise NotImplementedError("pad lowers only zeros around a 4-D map")
    left, right, top, bottom = pad
    return emit("Pad", x, np.array([0, 0, top, left, 0, 0, bottom, right], np.int64))


def _chunk(emit: Emit, x: Tensor, chunks: int, dim: int) -> Any:
    sizes = np.full(chunks, x.shape[dim] // chunks, np.int64)
    return emit("Split", x, sizes, axis=dim, outputs=chunks)


def _mean(emit: Emit, x: Tensor, dim: int | Sequence[int]) -> Any:
    return emit("ReduceMean", x, np.array(dim, np.int64, ndmin=1), keepdims=0)


LOWERINGS: dict[str, Callable[..., Any]] = {
    "add": partial(_same_operands, "Add"),
    "mul": partial(_same_operands, "Mul"),
    "sub": partial(_same_operands, "Sub"),
    "matmul": partial(_same_operands, "MatMul"),
    "where": partial(_same_operands, "Where"),
    "gelu": partial(_same_operands, "Gelu"),
    "relu": lambda emit, x, inplace: emit("Relu", x),
    "float": lambda emit, x: emit("Cast", x, to=ir.DataType.FLOAT.value),
    "permute": lambda emit, x, *dims: emit("Transpose", x, perm=dims),
    "index_select": lambda emit, x, dim, index: emit("Gather", x, index, axis=dim),
    "avg_pool2d": lambda emit, x, size: emit("AveragePool", x, kernel_shape=size, strides=size),
    "linear": _linear,
    "layer_norm": _layer_norm,
    "normalize": _normalize,
    "conv2d": _conv2d,
    "scaled_dot_product_attention": _attention,
    "reshape": _reshape,
    "pad": _pad,
    "chunk": _chunk,
    "mean": _mean,
}

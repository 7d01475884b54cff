"""Lay out window attention so that TensorRT needs no pass to split q, k and v.

Its fused attention reads each of them as [windows * heads, N, head size], with any strides. That is
a view of a product's output, and not a copy, only if all of these hold:

- The rows are ordered by position in the window first, and by window second.
- q, k and v come from three products, which TensorRT then runs as one.
- Those products have no bias.
"""

from functools import partial

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vitforge import graphs

# What the norm adds to every channel, to carry the biases. A larger one would cost the tokens
# precision in FP16, and a smaller one the weights.
_SHIFT = 0.5


def windows_by_position(graph: ir.Graph) -> None:
    """Rewrite each `x + proj(attention(qkv(norm(x))))` of a folded FP32 graph, in place.

    Any other block is left as it is, such as one whose windows are padded.
    """
    for norm in graphs.backbone_nodes(graph, "LayerNormalization"):
        before = graphs.follow(norm.outputs[0], "MatMul", "Add", "Reshape", "Transpose", "Split")
        if not before or len(before[-1].outputs) != 3:  # q, k and v
            continue
        after = graphs.follow(
            before[-1].outputs[0],
            *("MatMul", "Add", "Softmax", "MatMul", "Transpose", "MatMul", "Add", "Add"),
            past=["Reshape"],
        )
        is_bare = (graphs.array_of(norm, 1) == 1).all() and not graphs.array_of(norm, 2).any()
        if after and is_bare and norm.inputs[0] in after[-1].inputs:
            _rewrite(norm, before, after)


def _rewrite(norm: ir.Node, before: list[ir.Node], after: list[ir.Node]) -> None:
    qkv, qkv_bias, by_head = before[:3]
    scores, position_bias, _, mix, _, proj, _, residual = after
    _, groups, area, _ = graphs.array_of(position_bias, 1).shape  # groups: heads, or windows' heads
    _, length, width = graphs.array_of(graphs.source_of(proj), 1)
    head_size = graphs.array_of(by_head, 1)[-1]

    tokens = graphs.operand(norm, 0)  # [B, L, C]
    rows = _moved(norm, "", tokens, (-1, area, width), (1, 0, 2), (-1, width))  # [N * windows, C]
    norm.replace_input_with(0, rows)
    residual.replace_input_with(residual.inputs.index(tokens), rows)
    graphs.set_array(norm, 2, np.full(width, _SHIFT, np.float32))

    weights = np.hsplit(_with_bias(graphs.array_of(qkv, 1), graphs.array_of(qkv_bias, 1)), 3)
    for tag, weight, (reader, position) in zip(
        "qkv", weights, [(scores, 0), (scores, 1), (mix, 1)], strict=True
    ):
        part = graphs.insert_before(qkv, "MatMul", norm.outputs[0], weight.copy(), tag=tag)
        order, matrix = (1, 0, 2), (area, head_size)
        if tag == "k":
            order, matrix = (1, 2, 0), (head_size, area)
        part = _moved(qkv, tag, part, (area, -1, head_size), order, (-1, groups, *matrix))
        reader.replace_input_with(position, part)
    mixed = _moved(proj, "", mix.outputs[0], (-1, area, head_size), (1, 0, 2), (-1, width))
    proj.replace_input_with(0, mixed)

    last = _end_of_mlp(residual) or residual
    total = graphs.insert_before(last, "Add", graphs.operand(last, 0), graphs.operand(last, 1))
    graphs.replace_output(
        last, _moved(last, "", total, (area, -1, width), (1, 0, 2), (-1, length, width))
    )


def _end_of_mlp(residual: ir.Node) -> ir.Node | None:
    """The Add in `x + mlp(norm(x))`, if only that reads x. It takes rows in any order."""
    readers = {node.op_type: node for node in residual.outputs[0].consumers()}
    if len(residual.outputs[0].uses()) != 2 or readers.keys() != {"LayerNormalization", "Add"}:
        return None
    normed = readers["LayerNormalization"].outputs[0]
    mlp = graphs.follow(normed, "MatMul", "Add", "Gelu", "MatMul", "Add", "Add")
    return mlp[-1] if mlp and mlp[-1] is readers["Add"] else None


def _with_bias(weight: NDArray[np.float32], bias: NDArray[np.float32]) -> NDArray[np.float32]:
    """W' such that (x + _SHIFT) @ W' = x @ weight + bias, for any x that a bare norm gives.

    Such an x sums to zero, so adding a constant to a column of weights does not change its product.
    That leaves each column's sum free, to be chosen so that the shift's product is the bias.
    """
    return weight - weight.mean(0) + bias / np.float32(_SHIFT * len(weight))


def _moved(
    anchor: ir.Node,
    tag: str,
    value: ir.Value,
    split: tuple[int, ...],
    order: tuple[int, ...],
    joined: tuple[int, ...],
) -> ir.Value:
    """`value.reshape(split).transpose(order).reshape(joined)`, put ahead of `anchor`."""
    insert = partial(graphs.insert_before, anchor)
    value = insert("Reshape", value, np.array(split, np.int64), tag=f"{tag}Split")
    value = insert("Transpose", value, tag=tag, perm=order)
    return insert("Reshape", value, np.array(joined, np.int64), tag=f"{tag}Join")

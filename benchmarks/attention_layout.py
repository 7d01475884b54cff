"""The other way to lay out Swin's shifted attention in ONNX, for TensorRT to be timed on.

Ours is [B, windows * heads, N, d] with one broadcast Add. This is [B * windows, heads, N, d], whose
scores must be reshaped on both sides of the Add, because the mask differs between windows.
"""

import numpy as np
import onnx_ir as ir

from vitforge import graphs


def windows_in_batch(graph: bytes) -> bytes:
    model = graphs.parse(graph)
    for softmax in graphs.backbone_nodes(model.graph, "Softmax"):
        after = graphs.follow(softmax.outputs[0], "MatMul", "MatMul", past=("Reshape", "Transpose"))
        add = graphs.source_of(softmax)
        if not after or add.op_type != "Add":
            continue
        (mix, proj), scores = after, graphs.source_of(add)
        if graphs.sole_reader(mix).op_type != "Reshape":  # the windows are in the batch already
            continue
        _, groups, area, _ = graphs.array_of(add, 1).shape
        head_size = graphs.array_of(graphs.sole_reader(mix), 1)[-1]
        heads = len(graphs.array_of(proj, 1)) // head_size
        if groups == heads:  # an unshifted block, where the two layouts are one
            continue
        for node, position, shape in (
            (scores, 0, (heads, area, head_size)),
            (scores, 1, (heads, head_size, area)),
            (add, 0, (groups, area, area)),
            (softmax, 0, (heads, area, area)),
            (mix, 1, (heads, area, head_size)),
        ):
            _reshape_input(node, position, shape)
    return graphs.serialise(model)


def _reshape_input(node: ir.Node, position: int, shape: tuple[int, ...]) -> None:
    value, sizes = graphs.operand(node, position), np.array([-1, *shape], np.int64)
    node.replace_input_with(
        position, graphs.insert_before(node, "Reshape", value, sizes, tag=str(position))
    )

"""Rewrite a graph so that OpenVINO keeps its maps channels-last without copying them.

OpenVINO takes every 4-D tensor for NCHW. After a convolution it therefore stores our [N, H, W, C]
maps with H innermost, and spends a third of EPVT's time transposing them there and back. Rows of
tokens, [N·H·W, C], have only one layout, so the work between convolutions is done on those.
"""

import numpy as np
import onnx_ir as ir

from vitforge import graphs

_MAP_MAKERS = ("Conv", "AveragePool")
_PER_TOKEN = {
    *("Add", "Mul", "Cast", "Gelu", "Relu", "LayerNormalization", "MatMul"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def tokens_as_rows(graph: bytes) -> bytes | None:
    """None if the graph has no such work, as Swin's has not."""
    model = graphs.parse(graph)
    # Each value that now holds rows, and a map with its N, H and W.
    rows: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        inputs = [(position, value) for position, value in enumerate(node.inputs) if value]
        maps = [rows.get(value, value) for _, value in inputs if value in rows or _is_map(value)]
        is_per_token = node.op_type in _PER_TOKEN and not graphs.is_head(node)
        if maps and is_per_token and not node.outputs[0].is_graph_output():
            for position, value in inputs:
                if value not in rows and not _is_weight(value):
                    flat = graphs.insert_before(node, "Flatten", value, tag=str(position), axis=3)
                    node.replace_input_with(position, flat)
            rows[node.outputs[0]] = maps[0]
            node.outputs[0].shape = None
        else:
            for position, value in inputs:
                if value in rows:
                    node.replace_input_with(position, _as_map(node, position, rows[value]))
    return graphs.serialise(model) if rows else None


def _is_map(value: ir.Value) -> bool:
    node = value.producer()
    return (
        node is not None
        and node.op_type == "Transpose"
        and not graphs.is_head(node)
        and tuple(node.attributes["perm"].as_ints()) == (0, 2, 3, 1)
        and graphs.source_of(node).op_type in _MAP_MAKERS
    )


def _is_weight(value: ir.Value) -> bool:
    node = value.producer()
    return node is None or all(x is None or x.const_value is not None for x in node.inputs)


def _as_map(reader: ir.Node, position: int, like: ir.Value) -> ir.Value:
    tag = f"map{position}"
    leading = graphs.insert_before(reader, "Shape", like, tag=tag, end=3)
    shape = graphs.insert_before(reader, "Concat", leading, np.array([-1]), tag=tag, axis=0)
    return graphs.insert_before(reader, "Reshape", graphs.operand(reader, position), shape, tag=tag)

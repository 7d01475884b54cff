"""Write INT8 or FP8 layers into a graph as the Q/DQ that TensorRT accepts.

That means zero points of 0, one scale for an activation and one per channel for weights:

    x -> Mul(gain) -> Add(offset) -> Q -> DQ -> MatMul(DQ(codes)) -> Add(bias)
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from vitforge import graphs
from vitforge.calibration.activations import ACTIVATION_SCALE
from vitforge.calibration.quantised import QuantisedLinear


def insert_qdq(model: ir.Model, layers: dict[str, QuantisedLinear]) -> ir.Model:
    """Rewrite the named linear layers of a traced FP32 graph, in place."""
    nodes = {node.name: node for node in model.graph}
    for name, layer in layers.items():
        product = nodes[f"{name}/MatMul"]
        smoothed = _apply_gain_and_offset(product, layer)
        weight_codes = _as_numpy(layer.codes)
        scale, zero = np.float32(ACTIVATION_SCALE), np.zeros((), weight_codes.dtype)
        codes = graphs.insert_before(product, "QuantizeLinear", smoothed, scale, zero)
        x = graphs.insert_before(product, "DequantizeLinear", codes, scale, zero)
        scales = layer.weight_scales.numpy()
        weight = graphs.insert_before(
            product,
            "DequantizeLinear",
            *(weight_codes, scales, np.zeros(len(scales), zero.dtype)),
            tag="Weight",
            axis=1,
        )
        product.replace_input_with(0, x)
        product.replace_input_with(1, weight)
        graphs.set_array(graphs.sole_reader(product), 1, layer.bias.numpy())
    return graphs.tidy(model)


def _apply_gain_and_offset(product: ir.Node, layer: QuantisedLinear) -> ir.Value:
    x, source = graphs.operand(product, 0), graphs.source_of(product)
    gain, offset = layer.gain.numpy(), layer.offset.numpy()
    if source.op_type == "LayerNormalization" and _has_one_reader(x):
        graphs.set_array(source, 1, graphs.array_of(source, 1) * gain)
        graphs.set_array(source, 2, graphs.array_of(source, 2) * gain + offset)
        return x
    if conv := _conv_under_relu(source):  # ReLU commutes with a positive gain
        graphs.set_array(conv, 1, graphs.array_of(conv, 1) * gain[:, None, None, None])
        graphs.set_array(conv, 2, graphs.array_of(conv, 2) * gain)
        scaled = x
    else:
        scaled = graphs.insert_before(product, "Mul", x, gain)
    return graphs.insert_before(product, "Add", scaled, offset) if offset.any() else scaled


def _has_one_reader(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _conv_under_relu(node: ir.Node) -> ir.Node | None:
    """The convolution in Conv -> Transpose -> Relu, if nothing else reads along the way."""
    for op in ("Relu", "Transpose", "Conv"):
        if node.op_type != op or not _has_one_reader(node.outputs[0]):
            return None
        found, node = node, graphs.source_of(node)
    return found


def _as_numpy(codes: torch.Tensor) -> NDArray[Any]:
    dtype = ir.DataType.INT8 if codes.dtype == torch.int8 else ir.DataType.FLOAT8E4M3FN
    return codes.view(torch.int8).numpy().view(dtype.numpy())

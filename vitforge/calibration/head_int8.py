"""Write a head's INT8 layers into its graph, in the form for TensorRT or that for ONNX Runtime."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from vitforge import graphs
from vitforge.calibration.head_layers import HeadLayer

_CONTRIB = "com.microsoft"


def with_qdq(head: bytes, layers: Mapping[str, HeadLayer]) -> ir.Model:
    """As Q/DQ pairs with zero points of 0, which TensorRT requires and OpenVINO takes too."""
    model = graphs.parse(head)
    for node in [node for node in model.graph if node.name in layers]:
        layer = layers[str(node.name)]
        scale, zero = np.float32(layer.input_peak / 127), np.int8(0)
        codes = _input_codes(node, scale, zero)
        x = graphs.insert_before(node, "DequantizeLinear", codes, scale, zero)
        weight = graphs.insert_before(
            *(node, "DequantizeLinear", layer.codes, layer.weight_scales, _weight_zeros(layer)),
            tag="Weight",
            axis=0 if node.op_type == "Conv" else 1,
        )
        for position, value in enumerate((x, weight)):
            value.dtype = ir.DataType.FLOAT
            node.replace_input_with(position, value)
    return graphs.tidy(model)


def with_integer_operators(head: bytes, layers: Mapping[str, HeadLayer]) -> ir.Model:
    """As ONNX Runtime's uint8 x int8 operators. An input with no sign then gets all 8 bits."""
    model = graphs.parse(head)
    for node in [node for node in model.graph if node.name in layers]:
        layer = layers[str(node.name)]
        scale = np.float32(layer.input_peak / (127 if layer.is_input_signed else 255))
        zero = np.uint8(128 * layer.is_input_signed)
        codes = _input_codes(node, scale, zero)
        write = _integer_convolution if node.op_type == "Conv" else _integer_product
        graphs.replace_output(node, write(node, layer, codes, scale, zero))
    model.opset_imports[_CONTRIB] = 1
    return graphs.tidy(model)


def _input_codes(node: ir.Node, scale: np.float32, zero: np.integer) -> ir.Value:
    """Maps that are to be concatenated are rounded first, which moves a quarter of the bytes.

    It also avoids a fault: OpenVINO 2026.5 gets a signed QuantizeLinear after a Concat wrong.
    """
    x = graphs.operand(node, 0)
    source = x.producer()
    if source is None or source.op_type != "Concat":
        return graphs.insert_before(node, "QuantizeLinear", x, scale, zero)
    parts = [
        graphs.insert_before(node, "QuantizeLinear", part, scale, zero, tag=str(position))
        for position, part in enumerate(filter(None, source.inputs))
    ]
    return graphs.insert_before(node, "Concat", *parts, axis=source.attributes["axis"].as_int())


def _integer_product(
    node: ir.Node, layer: HeadLayer, codes: ir.Value, scale: np.float32, zero: np.uint8
) -> ir.Value:
    operands = (codes, layer.codes, scale, layer.weight_scales, zero, _weight_zeros(layer))
    return graphs.insert_before(node, "MatMulIntegerToFloat", *operands, domain=_CONTRIB)


def _integer_convolution(
    node: ir.Node, layer: HeadLayer, codes: ir.Value, scale: np.float32, zero: np.uint8
) -> ir.Value:
    """ONNX Runtime's only fast one also rounds its output to 8 bits."""
    low, high = layer.output_range
    if all(reader.op_type == "Relu" for reader in node.outputs[0].consumers()):
        low = 0.0
    step = np.float32(max(high - low, 1e-6) / 255)
    output = (step, np.uint8(round(-low / step)))
    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    bias = graphs.array_of(node, 2) if has_bias else np.zeros_like(layer.weight_scales)
    # The bias is added to the integer sums, so it is in their units.
    bias = np.rint(bias.astype(float) / (scale * layer.weight_scales)).clip(-(2**30), 2**30)
    result = graphs.insert_before(
        *(node, "QLinearConv", codes, scale, zero),
        *(layer.codes, layer.weight_scales, _weight_zeros(layer), *output, bias.astype(np.int32)),
        **{name: attribute.value for name, attribute in node.attributes.items()},
    )
    return graphs.insert_before(node, "DequantizeLinear", result, *output)


def _weight_zeros(layer: HeadLayer) -> np.ndarray:
    return np.zeros(len(layer.weight_scales), np.int8)

"""Type a model's own head as FP16, where that is safe for any model.

A head may hold any operator, so this names those that may run in FP16 and leaves all others in
FP32. Norms, softmaxes, divisions and sampling coordinates therefore keep their range and precision.
"""

import numpy as np
import onnx_ir as ir

from vitforge import graphs

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
# These hold nearly all the arithmetic.
_PRODUCTS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
# These run in FP16 when all that they read already is, to save converting there and back.
_FOLLOWERS = {
    *("Add", "Relu", "LeakyRelu", "Gelu", "MaxPool", "Resize"),
    *("Concat", "Split", "Slice", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
}
_LARGEST = float(np.finfo(np.float16).max)


def head_to_fp16(model: ir.Model) -> ir.Model:
    """Retype it in place. Its inputs, its outputs and its 8-bit products stay FP32."""
    converted: dict[ir.Value, ir.Value] = {}
    for node in [node for node in model.graph if node.op_type != "Shape"]:
        # Resize's other inputs are coordinates, which ONNX always holds in FP32.
        inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
        floats = {n: x for n, x in enumerate(inputs) if x is not None and x.dtype in (FLOAT, HALF)}
        wanted = HALF if _suits_fp16(node, list(floats.values())) else FLOAT
        for position, value in floats.items():
            if value.dtype != wanted:
                if value not in converted:
                    converted[value] = _convert(value, wanted, node, str(position))
                node.replace_input_with(position, converted[value])
        for output in node.outputs:
            if wanted == HALF and output.dtype == FLOAT:
                output.dtype = HALF
    return graphs.tidy(model)


def _suits_fp16(node: ir.Node, floats: list[ir.Value]) -> bool:
    weights = [x.const_value.numpy() for x in floats if x.const_value is not None]
    computed = [x for x in floats if x.const_value is None]
    if not computed or any(np.abs(weight).max(initial=0) > _LARGEST for weight in weights):
        return False
    if node.op_type in _PRODUCTS:  # TensorRT may write an 8-bit product's sums before scaling them
        sources = (x.producer() for x in computed)
        return not any(source and source.op_type == "DequantizeLinear" for source in sources)
    return node.op_type in _FOLLOWERS and all(x.dtype == HALF for x in computed)


def _convert(value: ir.Value, to: ir.DataType, reader: ir.Node, tag: str) -> ir.Value:
    if value.const_value is not None:
        assert isinstance(reader.graph, ir.Graph)
        array = value.const_value.numpy().astype(to.numpy())
        result = graphs.constant(reader.graph, f"{reader.name}.{tag}.{to.name.lower()}", array)
    else:
        result = graphs.insert_before(reader, "Cast", value, tag=tag, to=to.value)
    result.dtype = to
    return result

"""Turn the INT8 graph, which is written for TensorRT, into one for ONNX Runtime's CPU kernels.

There FP16 only adds conversions, and the fast integer product is uint8 x int8 with its scaling
and bias done as each tile is written. The codes, and so the results, stay the same.
"""

import numpy as np
import onnx_ir as ir

from vitforge import graphs

CONTRIB = "com.microsoft"
UNSIGNED_ZERO = 128


def int8_engine(graph: bytes) -> bytes:
    model = graphs.parse(graph)
    graphs.widen(model.graph)
    for quantise in graphs.backbone_nodes(model.graph, "QuantizeLinear"):
        _use_integer_product(quantise)
    model.opset_imports[CONTRIB] = 1
    return graphs.serialise(graphs.tidy(model))


def _use_integer_product(quantise: ir.Node) -> None:
    product = graphs.sole_reader(graphs.sole_reader(quantise))
    weight, add_bias = graphs.source_of(product, 1), graphs.sole_reader(product)
    x, scale, zero = graphs.operand(quantise, 0), graphs.array_of(quantise, 1), UNSIGNED_ZERO

    offset = graphs.source_of(quantise)
    if offset.op_type == "Add" and graphs.array_of(offset, 1).ndim == 0:
        # The offset is a whole number of codes, so it can move into the zero point at no cost.
        x, zero = graphs.operand(offset, 0), zero + round(graphs.array_of(offset, 1).item() / scale)

    codes = graphs.insert_before(add_bias, "QuantizeLinear", x, scale, np.uint8(zero))
    result = graphs.insert_before(
        add_bias,
        "MatMulIntegerToFloat",
        *(codes, graphs.operand(weight, 0), scale, graphs.operand(weight, 1)),
        *(np.uint8(UNSIGNED_ZERO), graphs.operand(weight, 2), graphs.operand(add_bias, 1)),
        domain=CONTRIB,
    )
    graphs.replace_output(add_bias, result)

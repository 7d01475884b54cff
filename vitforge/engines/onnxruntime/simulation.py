"""Run a portable graph on the CPU as it is written, Q/DQ pairs and all."""

import numpy as np
import onnx_ir as ir

from vitforge import graphs
from vitforge.bundle import Artifact, Bundle
from vitforge.engines.onnxruntime.runner import open_on_cpu
from vitforge.engines.runner import Runner
from vitforge.precisions import CALIBRATED


def simulate(bundle: Bundle, graph: Artifact) -> Runner:
    data = bundle.read(graph)
    if graph.precision in CALIBRATED:
        data = _quantising_from_fp32(data)
    return open_on_cpu(data, bundle.model, as_written=True)


def _quantising_from_fp32(data: bytes) -> bytes:
    """ONNX Runtime 1.23 gets QuantizeLinear wrong for FP16. Widening its input changes no code."""
    model = graphs.parse(data)
    for node in [node for node in model.graph if node.op_type == "QuantizeLinear"]:
        x, scale = graphs.operand(node, 0), graphs.array_of(node, 1).astype(np.float32)
        node.replace_input_with(
            0, graphs.insert_before(node, "Cast", x, to=ir.DataType.FLOAT.value)
        )
        node.replace_input_with(1, graphs.constant(model.graph, f"{node.name}.scale", scale))
    return graphs.serialise(graphs.tidy(model))

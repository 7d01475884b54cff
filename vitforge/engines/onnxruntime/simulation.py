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
        model = graphs.parse(data)
        _quantise_from_fp32(model.graph)
        _dequantise_weights(model.graph)
        data = graphs.serialise(graphs.tidy(model))
    return open_on_cpu(data, bundle.model, as_written=True)


def _quantise_from_fp32(graph: ir.Graph) -> None:
    """ONNX Runtime 1.23 gets QuantizeLinear wrong for FP16. Widening its input changes no code."""
    for node in graphs.backbone_nodes(graph, "QuantizeLinear"):
        x, scale = graphs.operand(node, 0), graphs.array_of(node, 1).astype(np.float32)
        node.replace_input_with(
            0, graphs.insert_before(node, "Cast", x, to=ir.DataType.FLOAT.value)
        )
        node.replace_input_with(1, graphs.constant(graph, f"{node.name}.scale", scale))


def _dequantise_weights(graph: ir.Graph) -> None:
    """With its rewrites off, ONNX Runtime would do this again for every image."""
    for node in graphs.backbone_nodes(graph, "DequantizeLinear"):
        if graphs.operand(node, 0).is_initializer():
            codes, scales = graphs.array_of(node, 0), graphs.array_of(node, 1)
            weight = (codes.astype(np.float32) * scales).astype(scales.dtype)
            graphs.replace_output(node, graphs.constant(graph, f"{node.name}.weight", weight))

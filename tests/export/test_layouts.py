"""The rewrites for TensorRT keep a graph's function, and leave alone what they do not know."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

from benchmarks.attention_layout import windows_in_batch
from tests.support.miniatures import MEAN, PVT, STD, relative_error, small_epvt, small_swin
from vitforge import graphs
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.engines.onnxruntime import simulation
from vitforge.engines.onnxruntime.build import int8_engine
from vitforge.engines.onnxruntime.runner import open_session, run_session
from vitforge.engines.openvino.build import tokens_as_rows
from vitforge.export.cffn_convs import cffn_as_convolutions
from vitforge.export.fp16 import to_fp16
from vitforge.export.tracing import trace
from vitforge.export.window_rows import windows_by_position
from vitforge.models.pixels import PixelModel, folded, output_shapes
from vitforge.names import HEAD_PREFIX


def graph_of(model, output="logits", prepare=folded):
    example = torch.zeros((1, *model.config.size, 3), dtype=torch.uint8)
    return trace(prepare(model, MEAN, STD, output), example, output_shapes(model, output))


def laid_out(model):
    windows_by_position(model.graph)
    cffn_as_convolutions(model.graph)
    return graphs.tidy(model)


def run(graph, size):
    data = graph if isinstance(graph, bytes) else graphs.serialise(graph)
    onnx.checker.check_model(data, full_check=True)
    outputs = run_session(open_session(data, 1, as_written=True), make_probes(size, 3))
    return np.concatenate([values.ravel() for values in outputs.values()])


@pytest.mark.parametrize("output", ["logits", "pyramid"])
@pytest.mark.parametrize(
    ("make", "size", "changes", "added"),
    [
        (small_swin, (56, 56), {}, {"Split": -4}),
        (small_swin, (112, 56), {"heads": (1, 2)}, {"Split": -4}),
        (small_swin, (112, 100), {}, {"Split": 0}),  # every window needs padding
        (small_epvt, (56, 72), {}, {"Conv": 6}),
        (small_epvt, (56, 56), PVT | {"relu_before_conv": True}, {"Conv": 6}),
        (small_epvt, (56, 56), {"cffn_conv": False}, {"Conv": 0}),
    ],
)
def test_a_graph_keeps_its_function(make, size, changes, added, output):
    graph = graph_of(make(size, **changes), output)
    expected = run(graph, size)
    before = {op: len(graphs.backbone_nodes(graph.graph, op)) for op in added}
    assert relative_error(run(laid_out(graph), size), expected) < 1e-5
    assert {
        op: len(graphs.backbone_nodes(graph.graph, op)) - n for op, n in before.items()
    } == added


def test_large_attention_biases_stay_accurate_in_fp16():
    model = small_swin()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 10 if name.endswith("qkv.bias") else 1
    expected = run(graph_of(model), (56, 56))
    assert relative_error(run(to_fp16(graph_of(model)), (56, 56)), expected) < 0.003


def test_a_norm_with_a_scale_and_shift_cannot_carry_the_biases():
    graph = graph_of(small_swin(), prepare=PixelModel)
    before = graphs.serialise(graph)
    assert graphs.serialise(laid_out(graph)) == before


def test_the_other_attention_layout_can_be_made_from_ours():
    graph = graphs.serialise(laid_out(graph_of(small_swin())))
    other = windows_in_batch(graph)
    assert other != graph
    assert relative_error(run(other, (56, 56)), run(graph, (56, 56))) < 1e-5


@pytest.mark.parametrize("make", [small_swin, small_epvt])
def test_a_head_that_looks_like_a_backbone_is_left_alone(make):
    graph = graph_of(make())
    for node in graph.graph:
        node.name = HEAD_PREFIX + node.name
    before = graphs.serialise(graph)
    assert graphs.serialise(laid_out(graph)) == before
    assert tokens_as_rows(before) is None


def test_the_cpu_builds_leave_a_quantised_head_alone(calibrated):
    bundle = open_bundle(calibrated)
    model = graphs.parse(bundle.read(bundle.require("graph", "int8")))
    graph, logits = model.graph, model.graph.outputs[0]
    scale = graphs.constant(graph, "scale", np.float16(0.05))
    zero = graphs.constant(graph, "zero", np.int8(0))
    codes = graphs.constant(graph, "codes", np.eye(10, dtype=np.int8) * 20)

    def head(op, *inputs, **attributes):
        graph.append(node := ir.node(op, inputs, attributes, name=f"head:/{len(graph)}"))
        return node.outputs[0]

    x = head("QuantizeLinear", head("Cast", logits, to=ir.DataType.FLOAT16.value), scale, zero)
    operands = [head("DequantizeLinear", each, scale, zero) for each in (x, codes)]
    graph.outputs[0] = out = head("Cast", head("MatMul", *operands), to=ir.DataType.FLOAT.value)
    out.name, out.type, out.shape = "out", logits.type, logits.shape
    joined = graphs.serialise(model)

    def head_of(graph):
        nodes = filter(graphs.is_head, graph)
        return [(n.op_type, [x.dtype for x in n.inputs if x.is_initializer()]) for n in nodes]

    assert not graphs.can_overflow(graph)
    expected, engine = head_of(graph), int8_engine(joined)
    assert head_of(graphs.parse(engine).graph) == expected
    assert relative_error(run(engine, (56, 56)), run(joined, (56, 56))) < 0.1
    simulation._quantise_from_fp32(graph)
    simulation._dequantise_weights(graph)
    assert head_of(graphs.tidy(model).graph) == expected

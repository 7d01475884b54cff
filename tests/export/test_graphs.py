from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

from benchmarks.attention_layout import windows_in_batch
from tests.support.miniatures import (
    FAMILIES,
    SIZE,
    onnx_logits,
    relative_error,
    scramble,
    torch_logits,
    traced,
)
from vitforge import graphs
from vitforge.calibration.activations import ACTIVATION_SCALE
from vitforge.calibration.quantised import QuantisedLinear
from vitforge.data.probes import make_probes
from vitforge.export.fp16 import to_fp16
from vitforge.export.qdq import insert_qdq
from vitforge.export.tracing import trace
from vitforge.models import create_model, ops


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x.float())


def typed_nodes(graph):
    """Each node with the type that ONNX's strict inference gives its first input."""
    proto = ir.to_proto(graph)
    onnx.checker.check_model(proto, full_check=True)
    inferred = ir.from_proto(onnx.shape_inference.infer_shapes(proto, True, True))
    return [(node.op_type, node.inputs[0].dtype) for node in inferred.graph]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("batch", [1, 2, 3, 64])
def test_any_batch_matches_pytorch_row_by_row(family, batch):
    model, images = FAMILIES[family](), make_probes(SIZE, batch)
    graph = graphs.serialise(traced(model))
    logits = onnx_logits(graph, images)
    np.testing.assert_allclose(logits, torch_logits(model, images), atol=1e-4)
    np.testing.assert_allclose(onnx_logits(graph, images[::-1]), logits[::-1], atol=1e-5)


def test_swin_tiny_is_small_and_static():
    graph = traced(create_model("swin_tiny"))
    used = Counter(node.op_type for node in graph.graph)
    assert used.total() <= 360
    assert used["Gather"] == 11
    assert not used.keys() & {"Pad", "Slice", "Concat", "Shape", "Expand", "Range", "Where"}
    assert graph.opset_imports == {"": 20}
    for node in graph.graph:
        if node.op_type in ("Reshape", "Gather", "Split"):
            assert node.inputs[1].is_initializer()


@pytest.mark.parametrize("size", [(224, 224), (256, 320)])
@pytest.mark.parametrize(
    ("name", "changes"),
    [("epvt_tiny", {}), ("epvt_tiny", {"reduction": "conv", "kernel_size": 5}), ("pvt_v2_b0", {})],
)
def test_epvt_is_exact(name, changes, size):
    model, images = scramble(create_model(name, size=size, **changes)), make_probes(size, 2)
    assert relative_error(onnx_logits(traced(model), images), torch_logits(model, images)) < 1e-5


@pytest.mark.parametrize(
    ("length", "expected"),
    [(10, [0.5, 1.5, 3, 4.5, 6, 7.5, 8.5]), (4, [0, 0.5, 1, 1.5, 2, 2.5, 3])],
)
@pytest.mark.parametrize("shape", [(1, -1, 1, 1), (1, 1, -1, 1)])
def test_exported_pooling_is_exact(length, expected, shape):
    ramp = np.arange(length, dtype=np.uint8).reshape(shape)
    graph = trace(Calling(lambda x: ops.adaptive_pool(x, 7)), torch.from_numpy(ramp))
    wanted = np.broadcast_to(np.reshape(expected, shape), (1, 7, 7, 1))
    np.testing.assert_allclose(onnx_logits(graph, ramp), wanted.reshape(1, 7, 7, 1), atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
def test_fp16_graph_keeps_only_layer_norm_in_fp32(family):
    model = FAMILIES[family]((60, 68))
    graph = to_fp16(traced(model))
    nodes = typed_nodes(graph)
    assert {dtype for op, dtype in nodes if op == "LayerNormalization"} == {ir.DataType.FLOAT}
    assert {dtype for op, dtype in nodes if op in ("MatMul", "Conv")} == {ir.DataType.FLOAT16}
    assert graph.graph.inputs[0].dtype == ir.DataType.UINT8

    images = make_probes((60, 68), 4)
    images[0], images[1] = 0, 255
    logits = onnx_logits(graph, images)
    assert logits.dtype == np.float32
    assert relative_error(logits, torch_logits(model, images)) < 0.01


def test_fp16_layer_norm_takes_large_values():
    norm, gain, shift = nn.LayerNorm(4), torch.tensor(600.0), torch.tensor(300.0)
    pixels = np.array([[1, 0, 1, 0]], np.uint8)
    model = Calling(lambda x: norm(x * gain - shift) * torch.ones(4))
    logits = onnx_logits(to_fp16(trace(model, torch.from_numpy(pixels))), pixels)
    assert logits.tolist() == [[1, -1, 1, -1]]


def test_normalize_is_fp32_in_an_fp16_graph_that_was_stored_first():
    pixels = np.array([[0, 0, 0, 0], [255, 0, 255, 0], [1, 2, 3, 4]], np.uint8)
    model = Calling(lambda x: nn.functional.normalize(x * torch.tensor(200.0), dim=-1))
    stored = graphs.serialise(trace(model, torch.from_numpy(pixels[:1])))
    expected = model(torch.from_numpy(pixels)).numpy()
    np.testing.assert_allclose(onnx_logits(stored, pixels), expected, atol=1e-6)

    graph = to_fp16(graphs.parse(stored))
    types = dict(typed_nodes(graph))
    assert {types[op] for op in ("ReduceL2", "Max", "Div")} == {ir.DataType.FLOAT}
    assert types["Mul"] == ir.DataType.FLOAT16
    np.testing.assert_allclose(onnx_logits(graph, pixels), expected, atol=1e-3)


def written_into_a_constant(x):
    constant = torch.zeros(1, 4)
    constant[:] = x
    return x + constant


@pytest.mark.parametrize(
    "function",
    [
        torch.sin,
        lambda x: x.reshape(1, 4),
        lambda x: x + torch.cat([x]),
        lambda x: x + torch.stack(tensors=(x, x)).sum(0),
        lambda x: x + torch.tensor(x.tolist()),
        lambda x: x + torch.from_numpy(x.numpy()),
        lambda x: nn.functional.linear(x, x, None),
        lambda x: nn.functional.layer_norm(x, (1, 4)),
        lambda x: nn.functional.pad(x.reshape(-1, 1, 2, 2), (1, 1, 1, 1), value=3),
        lambda x: nn.functional.normalize(x, p=1),
        written_into_a_constant,
    ],
)
def test_what_cannot_be_lowered_is_not_frozen_into_the_graph(function):
    with pytest.raises(NotImplementedError):
        trace(Calling(function), torch.zeros((1, 4), dtype=torch.uint8))


def test_quantising_a_bias_free_linear_leaves_the_norm_after_it():
    layers = nn.Sequential(nn.Linear(16, 16, bias=False), nn.LayerNorm(16))
    model = scramble(Calling(layers))
    pixels = np.random.default_rng(0).integers(0, 100, (8, 16), np.uint8)
    linear, x = layers[0], torch.from_numpy(pixels).float()
    scales = linear.weight.detach().abs().amax(1) / 127
    codes = (linear.weight.detach().T / scales).round().to(torch.int8)
    gain, offset = torch.full((16,), ACTIVATION_SCALE), torch.zeros(16)
    quantised = QuantisedLinear(gain, offset, codes, scales / ACTIVATION_SCALE, torch.zeros(16))
    graph = insert_qdq(trace(model, torch.from_numpy(pixels[:1])), {"0": quantised})
    logits = onnx_logits(graph, pixels, as_written=True)
    assert relative_error(logits, layers(x).detach().numpy()) < 0.02


def test_the_layout_that_tensorrt_is_timed_against_is_the_same_function():
    graph, images = graphs.serialise(traced(FAMILIES["swin"]())), make_probes(SIZE, 3)
    other = windows_in_batch(graph)
    assert other != graph
    np.testing.assert_allclose(onnx_logits(other, images), onnx_logits(graph, images), atol=1e-5)

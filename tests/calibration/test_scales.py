from dataclasses import astuple

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from tests.support.miniatures import (
    FAMILIES,
    MEAN,
    SIZE,
    STD,
    onnx_logits,
    relative_error,
    small_swin,
    torch_logits,
    traced,
)
from vitforge import graphs, pipeline
from vitforge.calibration.activations import ACTIVATION_SCALE
from vitforge.calibration.gptq import round_weights
from vitforge.calibration.quantised import quantise
from vitforge.calibration.scales import Calibration
from vitforge.calibration.sensitivity import float_layers
from vitforge.calibration.statistics import InputStatistics
from vitforge.data.probes import make_probes
from vitforge.engines.onnxruntime.build import int8_engine
from vitforge.export.fp16 import to_fp16
from vitforge.export.qdq import insert_qdq
from vitforge.models.pixels import folded


def scales_of(model, images, budget=1.0, precision="int8"):
    return Calibration(folded(model, MEAN, STD), model.head_name, images).scales(precision, budget)


def int8_graph(model, budget=1.0):
    scales = scales_of(model, make_probes(model.config.size, 24, seed=1), budget)
    return to_fp16(insert_qdq(traced(model), scales.layers)), scales


def statistics_of(images):
    statistics = InputStatistics(images.shape[-1])
    for tokens in images:
        statistics.add(tokens)
    return statistics


def test_scales_do_not_depend_on_batching(tmp_path):
    images = make_probes(SIZE, 10) // 8 + 100
    images[9] = np.random.default_rng(0).integers(0, 2, images[9].shape) * 255

    def scales(count, max_batch):
        (folder := tmp_path / f"{count}-{max_batch}").mkdir()
        for number, pixels in enumerate(images[:count]):
            Image.fromarray(pixels).save(folder / f"{number}.png")
        pipeline.export(
            small_swin(), bundle := tmp_path / f"b{count}-{max_batch}", max_batch=max_batch
        )
        pipeline.calibrate(bundle, folder)
        return (bundle / "scales.int8.safetensors").read_bytes()

    one = scales(10, 1)
    assert one == scales(10, 3) == scales(10, 10)
    assert one != scales(9, 3), "the tenth image, alone in a last batch of three, must count"


def test_streamed_statistics_equal_those_of_the_whole():
    torch.manual_seed(0)
    images = 1000 + torch.randn(10, 20, 4)
    statistics, tokens = statistics_of(images), images.flatten(0, 1).double()
    torch.testing.assert_close(statistics.covariance, tokens.T.cov(correction=0).float())
    assert torch.equal(statistics.second_high, images.amax(1).sort(0).values[-2])
    assert torch.equal(statistics.low, images.amin((0, 1)))


@given(st.integers(1, 70), st.integers(0, 100))
def test_no_pair_of_codes_can_saturate_sixteen_bits(width, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(200, width) @ torch.randn(width, width)
    codes, scales = round_weights(1 + 0.2 * torch.randn(8, width), inputs.T @ inputs)
    pairs = nn.functional.pad(codes.T.int(), (0, width % 2)).unflatten(1, (-1, 2))
    assert 255 * pairs.sum(2).abs().max() <= 32767
    assert torch.equal(scales, scales.half().float())


def test_compensated_rounding_beats_nearest():
    torch.manual_seed(0)
    weight, inputs = torch.randn(16, 96), torch.randn(2000, 12) @ torch.randn(12, 96)
    codes, scales = round_weights(weight, inputs.T @ inputs)
    nearest = (weight.T / scales).round()
    ours, plain = ((inputs @ (c * scales - weight.T)).norm() for c in (codes, nearest))
    assert ours < 0.6 * plain


@pytest.mark.parametrize("activation", [nn.GELU(), nn.ReLU()])
def test_one_sided_grid_keeps_zero_exact_and_spares_small_channels(activation):
    torch.manual_seed(0)
    spread = torch.ones(32).index_fill(0, torch.tensor(0), 40)
    images, layer = activation(torch.randn(30, 50, 32) * spread), nn.Linear(32, 8)
    layer.weight.data[:, 0] /= 40
    quantised = quantise(layer, statistics_of(images), "int8")
    assert quantised.offset.ndim == 0
    assert (quantised.offset / ACTIVATION_SCALE).item().is_integer()
    assert relative_error(quantised(images).numpy(), layer(images).detach().numpy()) < 0.03


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_dead_layer_stays_finite(precision):
    quantised = quantise(nn.Linear(4, 2), statistics_of(torch.zeros(3, 5, 4)), precision)
    assert all(part.half().isfinite().all() for part in astuple(quantised))


@pytest.mark.parametrize("size", [SIZE, (60, 68)])
@pytest.mark.parametrize("family", FAMILIES)
def test_both_int8_forms_match_pytorch(family, size):
    model, images = FAMILIES[family](size), make_probes(size, 16, seed=2)
    graph, scales = int8_graph(model)
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    engine = int8_engine(graphs.serialise(graph))
    used = [node.op_type for node in graphs.parse(engine).graph]
    assert used.count("MatMulIntegerToFloat") == len(scales.report)
    assert "DequantizeLinear" not in used
    expected = torch_logits(model, images)
    assert relative_error(onnx_logits(graph, images, as_written=True), expected) < 0.03
    assert relative_error(onnx_logits(engine, images), expected) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_graph_matches_pytorch(family):
    model, images = FAMILIES[family](), make_probes(SIZE, 16, seed=2)
    scales = scales_of(model, make_probes(SIZE, 24, seed=1), precision="fp8")
    graph = to_fp16(insert_qdq(traced(model), scales.layers))
    onnx.checker.check_model(ir.to_proto(graph), full_check=True)
    zeros = [node.inputs[2] for node in graph.graph if node.op_type.endswith("uantizeLinear")]
    assert [zero.const_value.dtype for zero in zeros] == [ir.DataType.FLOAT8E4M3FN] * 3 * len(
        scales.report
    )
    assert (
        relative_error(onnx_logits(graph, images, as_written=True), torch_logits(model, images))
        < 0.05
    )


def test_graph_has_the_form_that_tensorrt_wants():
    graph, _ = int8_graph(small_swin())
    for node in graph.graph:
        if node.op_type.endswith("uantizeLinear"):
            scale, zero = graphs.array_of(node, 1), graphs.array_of(node, 2)
            assert zero.dtype == np.int8
            assert not zero.any()
            assert scale.ndim == node.inputs[0].is_initializer()
    biases = {
        n.name: graphs.array_of(n, 1).dtype
        for n in graph.graph
        if "mlp.fc" in n.name and n.name.endswith(("fc1/Add", "fc2/Add"))
    }
    assert biases["layers.0.blocks.0.mlp.fc1/Add"] == np.float32, "it follows an FP32 product"
    assert biases["layers.0.blocks.0.mlp.fc2/Add"] == np.float32, "it cancels a large offset"


def test_tighter_budget_leaves_layers_in_float_and_lowers_the_error():
    model, images = small_swin(), make_probes(SIZE, 16, seed=2)
    loose, scales = int8_graph(model)
    estimate = sum(layer.logit_error**2 for layer in scales.report) ** 0.5
    tight, fewer = int8_graph(model, estimate / 3)
    errors = [
        relative_error(onnx_logits(g, images, True), torch_logits(model, images))
        for g in (loose, tight)
    ]
    assert 0 < len(fewer.layers) < len(scales.layers)
    assert estimate / 3 < errors[0] < estimate * 2
    assert errors[1] < 0.6 * errors[0]


def test_float_layers_are_no_more_than_needed():
    errors, costs = {"a": 0.5, "b": 9.0, "c": 0.4}, {"a": 1, "b": 100, "c": 100}
    assert float_layers(errors, costs, budget=1.0) == {"b"}
    assert float_layers(errors, costs, budget=4.0) == set()

"""Each CPU kernel against its plain-torch form, on sizes that fit no tile.

test_instruction_sets.py runs this file again for every other instruction set that the CPU has.
"""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.miniatures import relative_error, scramble
from vitforge.calibration.quantised import quantise, serialise_layers
from vitforge.calibration.statistics import InputStatistics
from vitforge.engines.fused import program
from vitforge.engines.fused.cpu.chains import Chain
from vitforge.engines.fused.cpu.isa import instruction_set
from vitforge.engines.fused.cpu.kernels.interpreter import WORKSPACE
from vitforge.engines.fused.cpu.memory import Region
from vitforge.engines.fused.cpu.packing import Packer
from vitforge.engines.fused.cpu.runner import Executable
from vitforge.engines.fused.cpu.schedule import Schedule
from vitforge.engines.fused.quantising import with_quantised_layers
from vitforge.models import ops, steps
from vitforge.models.swin_v2.model import cosine_attention


class Bench:
    """A chain over arrays. Unused memory holds NaN, so reading it shows in the result."""

    def __init__(self):
        self.packer, self.region, self._given = Packer(), Region(WORKSPACE), []
        self.chain = Chain(self.packer)

    def rows(self, tensor):
        rows = self.region.rows(*tensor.flatten(0, -2).shape)
        self._given.append((rows, tensor.flatten(0, -2).numpy()))
        return rows

    def result(self, rows):
        """The same whether one thread runs the chain or three share each call."""
        out = self.region.rows(rows.count, rows.width)
        self.chain.gather(rows, np.arange(rows.count)[:, None], out)
        results = []
        for threads in (1, 3):
            (schedule := Schedule(threads)).add([self.chain])
            memory = (executable := Executable(schedule, self.region.size)).new_memory()
            memory.bytes[:] = 0xFF
            for given, values in self._given:
                memory.view(given)[...] = values
            executable.run(memory)
            results.append(memory.view(out))
        np.testing.assert_array_equal(*results)
        return results[0]


@pytest.fixture
def bench():
    torch.manual_seed(0)
    with torch.no_grad():
        yield Bench()


def in_16_bits(layer):
    return steps.linear(layer, {layer: "layer"}, torch.float32)


def in_8_bits(layer, x):
    """The program's layer, and calibration's."""
    (statistics := InputStatistics(layer.in_features)).add(x)
    calibrated = quantise(layer, statistics, "int8")
    scales = serialise_layers({"layer": calibrated}, "int8")
    return with_quantised_layers(
        in_16_bits(layer), scales, {"layer"}, keep_floats=False
    ), calibrated


def assert_close(result, expected, limit):
    """Row by row, so that one wrong row among many cannot hide."""
    expected = expected.flatten(0, -2).numpy()
    assert result.shape == expected.shape
    assert all(relative_error(*rows) < limit for rows in zip(result, expected, strict=True))


def test_this_is_the_instruction_set_that_was_asked_for():
    if "EXPECTED_INSTRUCTION_SET" not in os.environ:
        pytest.skip("none was asked for")
    assert instruction_set().name == os.environ["EXPECTED_INSTRUCTION_SET"]


@pytest.mark.parametrize(
    ("count", "inputs", "outputs"), [(1, 32, 32), (50, 96, 160), (51, 64, 32), (13, 3104, 64)]
)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("bits", [8, 16])
def test_product(bench, count, inputs, outputs, activation, bits):
    layer, x = scramble(nn.Linear(inputs, outputs)), 3 * torch.randn(count + 40, inputs) + 1
    if activation:
        x = F.gelu(x)  # one-sided, which calibration treats apart
    ours, plain = in_16_bits(layer), layer
    if bits == 8:
        ours, calibrated = in_8_bits(layer, x)
        plain = calibrated.per_token
    x, residual, order = x[:count], torch.randn(count, outputs), torch.randperm(count).numpy()
    out = bench.rows(residual)
    codes = bench.chain.quantise(bench.rows(x), ours, order=order)
    bench.chain.product(codes, out, order, activation, residual=out)
    expected = residual + (getattr(F, activation)(plain(x)) if activation else plain(x))
    assert_close(bench.result(out), expected, 3e-3)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_largest_sums_neither_saturate_nor_overflow(bench, bits):
    layer, x = nn.Linear(4096, 32), torch.ones(8, 4096)
    layer.weight.copy_(torch.tensor([1.0, -1.0]).repeat(16)[:, None].expand(32, 4096))
    x[1::2] = -1
    ours = in_16_bits(layer)
    if bits == 8:  # neighbouring codes at calibration's limit of 128 between them
        codes = (layer.weight * torch.tensor([127, 1]).repeat(2048)).to(torch.int8).numpy()
        affine = np.stack([np.ones(4096), np.zeros(4096)])
        found = program.Quantised(affine, codes, np.full(32, 1 / 64), ours.bias)
        ours = program.Linear("layer", None, ours.bias, found)
    out = bench.chain.product(bench.chain.quantise(bench.rows(x), ours))
    assert_close(bench.result(out), layer(x), 3e-3)


def test_zeros_stay_exact_beside_a_tall_value(bench):
    layer, x = nn.Linear(512, 32), torch.zeros(9, 512)
    layer.weight.fill_(1)[:, :2] = 0
    x[1:, 0], x[1:, 1] = torch.arange(1, 9) * 10.0, -0.17
    out = bench.chain.product(bench.chain.quantise(bench.rows(x), in_16_bits(layer)))
    np.testing.assert_allclose(bench.result(out), layer(x), atol=1e-4)


def test_gelu_is_within_its_stated_error(bench):
    norm, x = nn.LayerNorm(4096), torch.linspace(-1, 1, 4096)[None]
    norm.weight.fill_(6)
    out = bench.rows(x)
    bench.chain.normalise(out, steps.norm(norm), out, "gelu")
    np.testing.assert_allclose(bench.result(out), F.gelu(norm(x)), atol=2.5e-4, rtol=0)


@pytest.mark.parametrize(("count", "width"), [(1, 32), (37, 96), (5, 6144)])
def test_norms(bench, count, width):
    norm, layer = scramble(nn.LayerNorm(width, 0.01)), scramble(nn.Linear(width, 32))
    x, addend = 0.2 * torch.randn(count, width) + 0.5, torch.randn(count, width)
    out = bench.rows(addend)
    bench.chain.normalise(bench.rows(x), steps.norm(norm), out, addend=out)
    assert_close(bench.result(out), addend + norm(x), 1e-5)
    bench.chain.calls.clear()
    out = bench.chain.product(bench.chain.quantise(bench.rows(x), in_16_bits(layer), 0.01))
    assert_close(bench.result(out), layer(F.layer_norm(x, [width], eps=0.01)), 3e-3)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "head_size"),
    [(1, 1, 1, 32), (49, 49, 3, 32), (144, 144, 2, 16), (33, 50, 4, 80), (10, 1051, 1, 64)],
)
@pytest.mark.parametrize("sharpness", [0.0, 0.3, 3.0])
def test_attention(bench, queries, keys, heads, head_size, sharpness):
    q = sharpness * torch.randn(1, 1, queries, heads * head_size)
    kv = torch.randn(1, 1, keys, 2 * heads * head_size) + 1
    packed = bench.chain.pack_keys(*bench.rows(kv).split(2), heads, bench.region)
    bench.chain.attend(out := bench.rows(q), packed, out)
    assert_close(bench.result(out), ops.pooled_attention(q, kv, heads, 1.0), 4e-3)


@pytest.mark.parametrize("area", [49, 35, 144])
def test_attention_with_a_bias_and_a_mask(bench, area):
    qkv, bias = torch.randn(1, area, 192) / 2, 2 * torch.randn(2, area, area)
    region = torch.randint(3, [area])
    mask = -100.0 * (region[:, None] != region)
    q, k, v = bench.rows(qkv).split(3)
    tables = bench.packer.scores(bias.numpy()), bench.packer.scores(mask[None].numpy())
    bench.chain.attend(q, bench.chain.pack_keys(k, v, 2, bench.chain.slab), q, tables)
    assert_close(bench.result(q), ops.window_attention(qkv, (bias + mask)[None], 2, 1.0), 4e-3)


@pytest.mark.parametrize(("area", "head_size"), [(1, 32), (64, 32), (35, 16), (256, 32), (9, 80)])
@pytest.mark.parametrize("noise", [0.1, 10.0])
def test_cosine_attention(bench, area, head_size, noise):
    """With little noise, every cosine is near 1: the largest sums, and the closest scores."""
    scales, bias = torch.tensor([100.0, 5.0]), -4 * torch.rand(2, area, area)
    qkv = torch.randn(2 * head_size).repeat(3) + noise * torch.randn(1, area, 6 * head_size)
    qkv[..., : 4 * head_size] *= 10 ** (6 * torch.rand(area, 1) - 3)
    qkv[:, 0, : 4 * head_size] = 0  # as padding is
    q, k, v = bench.rows(qkv).split(3)
    packed = bench.chain.pack_keys(k, v, 2, bench.chain.slab, scales.numpy())
    bench.chain.attend(q, packed, q, (bench.packer.scores(bias.numpy()), 0))
    assert_close(bench.result(q), cosine_attention(qkv, bias[None], scales), 4e-3)


def test_a_norm_is_added_to_the_rows_that_an_order_names(bench):
    norm, x, addend = scramble(nn.LayerNorm(64)), torch.randn(11, 64), torch.randn(30, 64)
    out, order = bench.rows(addend), torch.randperm(30)[:11]
    bench.chain.normalise(bench.rows(x), steps.norm(norm), out, addend=out, order=order.numpy())
    assert_close(bench.result(out), addend.index_add(0, order, norm(x)), 1e-5)


@pytest.mark.parametrize(
    ("rows", "columns", "width", "side"),
    [(1, 1, 32, 3), (5, 9, 160, 3), (6, 15, 64, 5), (3, 8, 32, 7)],
)
def test_depthwise(bench, rows, columns, width, side):
    conv = scramble(nn.Conv2d(width, width, side, padding=side // 2, groups=width))
    norm, layer = scramble(nn.LayerNorm(width)), scramble(nn.Linear(width, 32))
    x, shape = torch.randn(1, rows, columns, width), program.Shape(rows, columns, width)
    source, out, taps = bench.rows(x), bench.rows(2 * x), steps.depthwise(conv)
    branch = program.LocalBranch(taps, steps.norm(norm))
    bench.chain.add_local_branch(source, shape, range(rows), branch, out, out)
    assert_close(bench.result(out), 2 * x + norm(ops.convolve(conv, x)), 1e-5)

    strip = range(rows // 2, rows)
    codes = bench.chain.filter_and_quantise(source, shape, strip, taps, "gelu", in_16_bits(layer))
    expected = layer(F.gelu(ops.convolve(conv, x)))[:, strip.start :]
    assert_close(bench.result(bench.chain.product(codes)), expected, 3e-3)


@pytest.mark.parametrize(
    ("rows", "columns", "side"), [(14, 7, 7), (9, 23, 7), (2, 3, 7), (5, 4, 1)]
)
def test_pool(bench, rows, columns, side):
    x = torch.randn(1, rows, columns, 96)
    out = bench.chain.pool(bench.rows(x), program.Shape(rows, columns, 96), side)
    expected = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), side).permute(0, 2, 3, 1)
    assert_close(bench.result(out), expected, 1e-5)


@pytest.mark.parametrize(("width", "parts"), [(32, 4), (12, 4), (21, 7)])
def test_gather(bench, width, parts):
    x, table = torch.randn(20, width), torch.randint(-1, 20, (11, parts))
    result = bench.result(bench.chain.gather(bench.rows(x), table.numpy()))
    expected = F.pad(x, (0, 0, 0, 1))[table].flatten(1)
    np.testing.assert_array_equal(result, F.pad(expected, (0, result.shape[1] - width * parts)))

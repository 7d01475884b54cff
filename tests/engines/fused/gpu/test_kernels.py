"""Each kernel, in each of its tilings, against its plain-torch form, on sizes that fit no tile."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.miniatures import MEAN, STD, scramble
from vitforge.engines.fused.gpu import layers
from vitforge.engines.fused.gpu.kernels import attention, local, mlp, window_block
from vitforge.engines.fused.gpu.kernels.linear import Weights, linear
from vitforge.engines.fused.gpu.kernels.rows import Rows, transform_rows
from vitforge.engines.fused.gpu.kernels.stem import Stem, embed
from vitforge.engines.fused.gpu.launching import upload
from vitforge.models import SwinConfig, ops, steps
from vitforge.models.folding import fold_norm
from vitforge.models.pixels import PixelModel
from vitforge.models.swin import model as swin
from vitforge.models.swin import walk, windows

pytestmark = pytest.mark.kernels


def affine_of(norm):
    return layers.affine_of(steps.norm(norm), norm.weight.device)


def half_weights(layer):
    return layers.half_weights(steps.linear(layer, {layer: "layer"}), layer.weight.device)


def filter_taps(conv):
    return upload(steps.depthwise(conv).taps, conv.weight.device)


def assert_matches(kernel, expected, tolerance=4e-3):
    """`kernel(launch)` in every tiling that it offers and that fits this GPU."""
    from triton.runtime.errors import OutOfResources

    offered = []
    kernel(offered.append)
    for number, tiling in enumerate(offered[-1].tilings):
        try:
            result = kernel(lambda launch, tiling=tiling: launch.run(tiling)).float()
        except OutOfResources:
            assert number > 0
            continue
        assert result.shape == expected.shape
        assert (result - expected).abs().max() <= tolerance * expected.abs().max(), tiling


@pytest.fixture
def noise(device):
    return lambda *shape: torch.randn(*shape, device=device).half()


@pytest.fixture
def layer(device):
    return lambda module: scramble(nn.ModuleDict({"it": module}), seed=len(str(module)))["it"].to(
        device
    )


@pytest.mark.parametrize("width", [24, 96, 320])
def test_residual_and_layer_norm(noise, layer, width):
    x, branch, norm = 300 * noise(3, 7, width), noise(3, 7, width), layer(nn.LayerNorm(width))
    options = {"branch": branch, "eps": norm.eps, "affine": affine_of(norm), "activation": "gelu"}
    total = x.float() + branch
    assert_matches(lambda launch: transform_rows(launch, x, **options).values, F.gelu(norm(total)))
    assert_matches(lambda launch: transform_rows(launch, x, **options).summed, total)


def test_patch_merging_of_odd_sides(noise, device):
    x, order = noise(2, 5, 7, 24), torch.from_numpy(windows.merge_order((5, 7))).int().contiguous()
    padded = F.pad(x.float(), (0, 0, 0, 1, 0, 1))
    merged = torch.cat([padded[:, i::2, j::2] for j in (0, 1) for i in (0, 1)], -1).flatten(1, 2)
    assert_matches(
        lambda launch: (
            transform_rows(launch, x.flatten(1, 2), merge=order.to(device), eps=1e-5).values
        ),
        F.layer_norm(merged, [96]),
    )


@pytest.mark.parametrize(
    ("inputs", "outputs", "activation"), [(96, 40, None), (128, 264, "gelu"), (24, 16, "relu")]
)
def test_linear(noise, layer, inputs, outputs, activation):
    x, residual, fc = noise(3, 25, inputs), noise(3, 25, outputs), layer(nn.Linear(inputs, outputs))
    expected = getattr(F, activation)(fc(x.float())) if activation else fc(x.float())
    assert_matches(
        lambda launch: linear(launch, Rows(x), half_weights(fc), activation, residual),
        expected + residual,
    )


@pytest.mark.parametrize(
    ("dtype", "limit", "error"), [(torch.int8, 127, 0.0041), (torch.float8_e4m3fn, 448, 0.036)]
)
def test_8_bit_rows_and_products(noise, device, dtype, limit, error):
    if (
        dtype != torch.int8
        and device.type == "cuda"
        and torch.cuda.get_device_capability() < (8, 9)
    ):
        pytest.skip("this GPU has no FP8")
    x = noise(37, 160) * torch.logspace(-2, 2, 37, device=device)[:, None].half()
    rows = transform_rows(lambda launch: launch.run(launch.tilings[0]), x, dtype=dtype)
    restored = rows.values.float() * rows.scales[:, None]
    assert ((restored - x).abs().amax(1) <= error * x.abs().amax(1)).all(), (
        "each row fills the grid"
    )

    codes = (limit * (2 * torch.rand(72, 160, device=device) - 1)).to(dtype)
    weights = Weights(codes, noise(72).float(), torch.rand(72, device=device) / limit / 10)
    expected = restored @ codes.float().T * weights.scales + weights.bias
    assert_matches(lambda launch: linear(launch, rows, weights), expected)


@pytest.mark.parametrize(
    ("heads", "head_size", "keys"),
    [(2, 32, (7, 7)), (1, 64, (7, 7)), (2, 80, (7, 7)), (1, 32, (8, 10))],
)
def test_pooled_attention(noise, heads, head_size, keys):
    queries = noise(2, 9, 11, heads * head_size) / 3
    keys_values = noise(2, *keys, 2 * heads * head_size)
    assert_matches(
        lambda launch: attention.pooled_attention(launch, queries, keys_values, heads),
        ops.pooled_attention(queries.float(), keys_values.float(), heads, 1.0),
    )


def shifted_block(layer, width, heads, grid, window):
    """A folded block, its windows for the kernels, and the order in which it holds its tokens."""
    size = (4 * grid[0], 4 * grid[1])
    config = SwinConfig(width=width, depths=(2,), heads=(heads,), size=size, window=window)
    block = layer(swin.Block(config, 0, 1))
    block.fold_()
    order = config.window_order(0, 1)
    step = walk.window_block(block, order, {module: name for name, module in block.named_modules()})
    layout = attention.Windows.of(step, block.attn.qkv.bias.device)
    return block, layout, config.token_order(0, 1)


@pytest.mark.parametrize(
    ("grid", "window"), [((14, 14), 7), ((9, 5), 7), ((12, 24), 12), ((13, 12), 12)]
)
def test_window_attention(noise, layer, grid, window):
    block, layout, held = shifted_block(layer, 32, 2, grid, window)
    attn, qkv = block.attn, noise(1, grid[0] * grid[1], 96) / 2
    padded = attn.pad(qkv[:, held].float(), attn.folded_padding)
    expected = attn.unpad(ops.window_attention(padded, attn.bias(), 2, 1.0))
    assert_matches(
        lambda launch: attention.window_attention(launch, qkv, layout, 2)[:, held], expected
    )


@pytest.mark.parametrize(("width", "grid"), [(96, (14, 7)), (192, (7, 7)), (128, (9, 5))])
def test_window_block(noise, layer, width, grid):
    heads = width // 32
    block, layout, held = shifted_block(layer, width, heads, grid, 7)
    x, weights = (
        noise(2, grid[0] * grid[1], width),
        map(half_weights, (block.attn.qkv, block.attn.proj)),
    )
    arguments = (x, *weights, layout, heads, block.norm1.eps)
    expected = x[:, held] + block.attn(block.norm1(x[:, held].float()))
    assert_matches(lambda launch: window_block.window_block(launch, *arguments)[:, held], expected)


@pytest.mark.parametrize("width", [32, 96, 192, 256])
def test_mlp(noise, layer, width):
    x, norm, plain = noise(2, 35, width), layer(nn.LayerNorm(width)), layer(swin.Mlp(width))
    expected = x + plain(norm(x.float()))
    fold_norm(norm, plain.fc1)
    weights = half_weights(plain.fc1), half_weights(plain.fc2)
    assert_matches(lambda launch: mlp.mlp(launch, x, *weights, norm.eps), expected)


@pytest.mark.parametrize(("width", "side", "padding"), [(96, 4, 0), (32, 7, 3)])
def test_stem(layer, device, width, side, padding):
    conv, norm = layer(nn.Conv2d(3, width, side, 4, padding)), layer(nn.LayerNorm(width))
    model = PixelModel(conv, MEAN, STD).to(device)
    images = torch.randint(0, 256, (2, 22, 35, 3), dtype=torch.uint8, device=device)
    colours = steps.array(torch.stack([model.offset.flatten(), model.gain.flatten()]))
    stem = Stem.of(steps.convolution(conv, norm, {conv: "conv"}), colours, device)
    assert_matches(
        lambda launch: embed(launch, images, stem), norm(model(images).permute(0, 2, 3, 1))
    )


@pytest.mark.parametrize(("width", "side"), [(160, 3), (32, 5), (24, 7)])
def test_lpm_and_sif(noise, layer, width, side):
    conv = layer(nn.Conv2d(width, width, side, padding=side // 2, groups=width))
    first, second = layer(nn.LayerNorm(width, 1e-6)), layer(nn.LayerNorm(width, 1e-6))
    second.weight.neg_()
    x, attended = noise(2, 2, 5, 6, width)
    branch, lpm = (
        (filter_taps(conv), affine_of(first)),
        x + first(ops.convolve(conv, x.float())),
    )
    assert_matches(lambda launch: local.add_normed_branches(launch, x, branch, None, 1e-6), lpm)
    assert_matches(
        lambda launch: local.add_normed_branches(
            launch, x, branch, (attended, affine_of(second)), 1e-6
        ),
        lpm + second(attended.float()),
    )


@pytest.mark.parametrize(
    ("width", "hidden", "side", "activation"), [(160, 72, 3, "relu"), (32, 64, 5, "gelu")]
)
def test_cffn_tail(noise, layer, width, hidden, side, activation):
    conv = layer(nn.Conv2d(hidden, hidden, side, padding=side // 2, groups=hidden))
    x, wide, fc = noise(2, 5, 7, width), noise(2, 5, 7, hidden), layer(nn.Linear(hidden, width))
    arguments = (wide, filter_taps(conv), activation, half_weights(fc), x)
    expected = x + fc(getattr(F, activation)(ops.convolve(conv, wide.float())))
    assert_matches(lambda launch: local.convolve_and_project(launch, *arguments), expected)

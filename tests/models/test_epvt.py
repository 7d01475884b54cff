"""EPVT against NumPy written from the equations, and PVTv2 against timm."""

import itertools
import math

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.miniatures import scramble, small_epvt, torch_logits
from vitforge.data.probes import make_probes
from vitforge.models import CATALOGUE, ops
from vitforge.models.loading import weights


class Equations:
    """One block on one [H, W, C] map, in float64."""

    def __init__(self, block, heads):
        self.w = {name: t.double().numpy() for name, t in block.state_dict().items()}
        self.heads = heads

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w[f"{name}.bias"]

    def ln(self, name, x, eps=1e-6):
        unit = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return unit * self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def dw(self, name, x):
        kernel = self.w[f"{name}.dwconv.weight"][:, 0]
        side, (rows, columns, _) = kernel.shape[-1], x.shape
        padded = np.pad(x, [(side // 2,) * 2, (side // 2,) * 2, (0, 0)])
        taps = itertools.product(range(side), repeat=2)
        total = sum(padded[i : i + rows, j : j + columns] * kernel[:, i, j] for i, j in taps)
        return total + self.w[f"{name}.dwconv.bias"]

    def attention(self, x):
        rows, columns = (
            [slice(math.floor(i * n / 7), math.ceil((i + 1) * n / 7)) for i in range(7)]
            for n in x.shape[:2]
        )
        pooled = np.array([x[r, c].mean((0, 1)) for r in rows for c in columns])
        reduced = self.ln("attn.norm", self.linear("attn.sr", pooled), eps=1e-5)
        reduced = reduced * (1 + np.vectorize(math.erf)(reduced / math.sqrt(2))) / 2
        keys, values = np.split(self.linear("attn.kv", reduced), 2, axis=-1)
        mixed = []
        parts = (self.linear("attn.q", x), keys, values)
        for q, k, v in zip(*(np.split(p, self.heads, axis=-1) for p in parts), strict=True):
            scores = np.exp(q @ k.T / math.sqrt(q.shape[-1]))
            mixed.append(scores / scores.sum(-1, keepdims=True) @ v)
        return self.linear("attn.proj", np.concatenate(mixed, axis=-1))

    def block(self, x, lpm, sif_conv, cffn_conv):
        if lpm:
            x = x + self.ln("lpm.norm", self.dw("lpm", x))
        local = self.ln("sif.norm", self.dw("sif", x)) if sif_conv else 0
        x = x + local + self.ln("norm1", self.attention(x))
        hidden = self.linear("mlp.fc1", self.ln("norm2", x))
        hidden = self.dw("mlp", hidden) if cffn_conv else hidden
        return x + self.linear("mlp.fc2", np.maximum(hidden, 0))


@pytest.mark.parametrize("grid", [(14, 14), (10, 4)])
@pytest.mark.parametrize(
    ("kernel_size", "off"),
    [(3, None), (5, None), (7, None), (3, "lpm"), (3, "sif_conv"), (3, "cffn_conv")],
)
def test_block_follows_the_equations(grid, kernel_size, off):
    switches = {name: name != off for name in ("lpm", "sif_conv", "cffn_conv")}
    block = small_epvt(kernel_size=kernel_size, **switches).stages[1].blocks[0].double()
    assert (
        block.state_dict()[f"{'sif' if off == 'lpm' else 'lpm'}.dwconv.weight"].shape[-1]
        == kernel_size
    )
    x = np.random.default_rng(0).normal(size=(*grid, 32))
    with torch.no_grad():
        result = block(torch.from_numpy(x)[None])[0].numpy()
    np.testing.assert_allclose(result, Equations(block, heads=2).block(x, **switches), atol=1e-9)


@pytest.mark.parametrize("size", [(224, 224), (256, 320)])
@pytest.mark.parametrize("name", ["pvt_v2_b0", "pvt_v2_b2_li"])
def test_pvt_matches_timm(name, size):
    theirs = scramble(timm.create_model(name))
    ours = weights.fill(theirs.state_dict(), CATALOGUE[name].config)
    images = make_probes(size, 2)
    np.testing.assert_allclose(torch_logits(ours, images), torch_logits(theirs, images), atol=1e-4)


@given(st.integers(1, 30), st.integers(1, 30))
def test_pooling_is_torchs_adaptive_pooling(rows, columns):
    x = torch.randn(2, rows, columns, 3, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 7)
    torch.testing.assert_close(ops.adaptive_pool(x, 7), expected.permute(0, 2, 3, 1))

"""Small models of each library, and the ways to save, load and compare them."""

import re

import numpy as np
import timm
import torch
import transformers

from tests.support.miniatures import onnx_logits, scramble, torch_logits, traced
from vitforge.data.probes import make_probes
from vitforge.models.loading.recipes import UnstatedRecipeError
from vitforge.models.loading.sources import resolve
from vitforge.options import ExportOptions

DEPTHS, HEADS = [2, 2, 2, 2], [1, 2, 4, 8]
SWIN = "swin_tiny_patch4_window7_224"
SMALL = {"embed_dim": 16, "depths": DEPTHS, "num_heads": HEADS}


def read_as_stated(source, **options):
    return resolve(source, ExportOptions(**options))


def read(source, **options):
    """For tests that are not about the recipe: it is timm's, unless the checkpoint has its own."""
    try:
        return read_as_stated(source, **options)
    except UnstatedRecipeError:
        return read_as_stated(source, preprocess="timm", **options)


def saved(tmp_path, content, name="model.pth", **options):
    torch.save(content, tmp_path / name, **options)
    return tmp_path / name


def assert_same(source, theirs):
    images = make_probes(source.spec.preprocess.size, 2)
    expected = torch_logits(theirs, images)
    assert expected.shape == (2, 7)
    np.testing.assert_allclose(torch_logits(source.model, images), expected, atol=1e-4)
    np.testing.assert_allclose(onnx_logits(traced(source.model), images), expected, atol=1e-4)


def transformers_swin(kind="SwinForImageClassification", **changes):
    config = transformers.SwinConfig(**SMALL, num_labels=7, **changes)
    return scramble(getattr(transformers, kind)(config))


def timm_swin(seed=0, **changes):
    return scramble(timm.create_model(SWIN, **SMALL | {"num_classes": 7} | changes), seed)


def as_microsoft(state):
    def earlier(match):
        return f"layers.{int(match[1]) - 1}.downsample"

    renamed = {
        re.sub(r"layers\.(\d)\.downsample", earlier, k).replace("head.fc", "head"): v
        for k, v in state.items()
    }
    return renamed | {"layers.0.blocks.1.attn_mask": torch.zeros(64, 49, 49)}


def as_openmmlab(state):
    """Its merging unfolds 2x2 patches, so the channel order is taken from torch's own unfold."""
    renamed = {}
    for name, tensor in as_microsoft(state).items():
        if "downsample" in name:
            channels = tensor.shape[-1] // 4
            standard = torch.arange(4.0 * channels).reshape(2, 2, channels).permute(2, 1, 0)
            tensor = tensor[..., torch.nn.functional.unfold(standard[None], 2).flatten().long()]
        for old, new in [
            (r"^layers", "stages"),
            (r"\.attn\.", ".attn.w_msa."),
            (r"mlp\.fc1", "ffn.layers.0.0"),
            (r"mlp\.fc2", "ffn.layers.1"),
            (r"^patch_embed\.proj", "patch_embed.projection"),
            (r"^norm", "norm3"),
            (r"^(?!head)", "backbone."),
            (r"^head", "head.fc"),
        ]:
            name = re.sub(old, new, name)
        renamed[name] = tensor
    return renamed


def under(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def normalised(count=2):
    return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(0))

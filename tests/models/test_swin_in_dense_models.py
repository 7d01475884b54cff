"""Swin backbones inside detectors and segmentors, found by their tensors' names."""

import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models.loading.checkpoints import (
    SMALL,
    SWIN,
    as_microsoft,
    as_openmmlab,
    read,
    saved,
    under,
)
from tests.support.miniatures import scramble
from vitforge.models.loading import layouts, weights

# This pads the image, the windows and the merges, and its last maps are smaller than a window.
SIZE = (102, 135)
HEADS = {"neck.convs.0.weight": torch.ones(4, 16, 1, 1), "bbox_head.pos_embed": torch.ones(4)}


def assert_gives_maps(state, stages, backbone, size=SIZE):
    found = layouts.translate(state)
    config = found.family.config_from_tensors(found.tensors, size)
    config = config.as_in_library(found.layout.origin)
    used = weights.names_held(found.tensors, config)
    model = weights.fill({name: found.tensors[name] for name in used}, config)
    images = torch.randn(2, 3, *size, generator=torch.Generator().manual_seed(0))
    maps = model.pyramid(images)
    expected = list(backbone(images))
    torch.testing.assert_close([maps[s] for s in stages], expected, atol=1e-4, rtol=1e-4)
    return found


def swin_config(stages):
    return transformers.SwinConfig(**SMALL, out_indices=[stage + 1 for stage in stages])


def upernet(backbone):
    config = transformers.UperNetConfig(
        backbone_config=backbone, hidden_size=16, auxiliary_in_channels=64
    )
    return transformers.UperNetForSemanticSegmentation(config)


def mask2former(backbone):
    config = transformers.Mask2FormerConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=2
    )
    return transformers.Mask2FormerForUniversalSegmentation(config)


def deformable_detr(backbone):
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, encoder_layers=1, decoder_layers=2
    )
    return transformers.DeformableDetrForObjectDetection(config)


@pytest.mark.parametrize(
    ("make", "path", "stages"),
    [
        (upernet, "backbone", (0, 1, 2, 3)),
        (mask2former, "model.pixel_level_module.encoder", (0, 1, 2, 3)),
        (deformable_detr, "model.backbone.model", (1, 2, 3)),
    ],
)
def test_transformers_models(tmp_path, make, path, stages):
    (theirs := scramble(make(swin_config(stages)))).save_pretrained(tmp_path)
    backbone = theirs.get_submodule(path)
    # transformers renames tensors as it saves them.
    for state in theirs.state_dict(), load_file(tmp_path / "model.safetensors"):
        assert assert_gives_maps(state, stages, lambda x: backbone(x).feature_maps).outside


def test_deformable_detr_on_timms_swin():
    config = transformers.TimmBackboneConfig(backbone=SWIN, out_indices=[1, 2, 3])
    theirs = scramble(deformable_detr(config))

    def maps(images):
        return (x.permute(0, 3, 1, 2) for x in theirs.model.backbone.model(images))

    assert_gives_maps(theirs.state_dict(), (1, 2, 3), maps, (224, 224))


def renamed(theirs, names):
    tensors = layouts.translate(theirs.state_dict()).tensors
    body = {n: t for n, t in tensors.items() if not n.startswith(("norm.", "map_norms."))}
    norms = {re.sub(r"^map_norms\.", "norm", n): t for n, t in tensors.items() if "map_" in n}
    state = as_openmmlab(body) if names == "openmmlab" else under("backbone", as_microsoft(body))
    return state | under("backbone", norms)


@pytest.mark.parametrize("stages", [(0, 1, 2, 3), (1, 2, 3), (3,)])
@pytest.mark.parametrize("names", ["openmmlab", "microsoft"])
def test_openmmlab_detectors(names, stages):
    """transformers' SwinBackbone computes what these do, so it stands in under their names."""
    theirs = scramble(transformers.SwinBackbone(swin_config(stages)))
    state = renamed(theirs, names)
    found = assert_gives_maps(state | HEADS, stages, lambda x: theirs(x).feature_maps)
    assert found.outside.keys() == HEADS.keys()
    if len(stages) > 1:
        assert_gives_maps(state, stages, lambda x: theirs(x).feature_maps)


def test_a_segmentors_checkpoint_with_its_stored_config(tmp_path):
    theirs = scramble(transformers.SwinBackbone(swin_config((0, 1, 2, 3))))
    config = """model = dict(type='EncoderDecoder', backbone=dict(
        type='SwinTransformer', pretrain_img_size=224, embed_dims=16, depths=[2, 2, 2, 2],
        num_heads=[1, 2, 4, 8], strides=(4, 2, 2, 2), mlp_ratio=4, patch_norm=True, qk_scale=None,
        convert_weights=True, norm_cfg=dict(type='LN', requires_grad=True)))"""
    state = renamed(theirs, "openmmlab") | {"decode_head.conv_seg.weight": torch.ones(5, 8, 1, 1)}
    path = saved(tmp_path, {"meta": {"cfg": config}, "state_dict": state})
    ours = read(path, output="pyramid", size=SIZE, preprocess="squash").model
    images = torch.randn(1, 3, *SIZE)
    expected = list(theirs(images).feature_maps)
    torch.testing.assert_close(list(ours.pyramid(images)), expected, atol=1e-4, rtol=1e-4)

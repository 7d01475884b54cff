"""Swin V2 against timm, transformers and torchvision, on random weights."""

import argparse
from functools import partial

import numpy as np
import pytest
import timm
import torch
import transformers
from msgspec import structs
from torch import nn
from torchvision.models import swin_transformer

import vitforge
from tests.models.loading.checkpoints import SMALL, as_microsoft, saved, under
from tests.models.loading.checkpoints import read as read_stated
from tests.support.miniatures import (
    MEAN,
    STD,
    onnx_logits,
    relative_error,
    torch_logits,
    traced,
    write_images,
)
from tests.support.swin_v2 import sharpened, small_swin_v2
from vitforge import graphs, pipeline
from vitforge.data.probes import make_probes
from vitforge.engines.fused.program import CosineBlock
from vitforge.errors import EngineError, InputError
from vitforge.export.fp16 import to_fp16
from vitforge.export.program import write_program
from vitforge.models import CATALOGUE, create_model, save_checkpoint
from vitforge.models.loading import layouts, weights
from vitforge.models.pixels import folded

TINY, FINE_TUNED = "swinv2_tiny_window8_256", "swinv2_base_window12to16_192to256"
# The second pads patches, windows and merges. In the third, late maps are smaller than a window.
SIZES = [(256, 256), (262, 291), (96, 170)]
RECIPE = {"crop": 0.9, "mean": (0.5,) * 3, "std": (0.25,) * 3, "interpolation": "bicubic"}
read = partial(read_stated, **RECIPE)


def timms(name=TINY, **changes):
    return sharpened(timm.create_model(name, **SMALL | {"num_classes": 7} | changes))


def timm_folder(tmp_path, theirs, **changes):
    arguments = SMALL | changes
    timm.models.save_for_hf(theirs, tmp_path, model_args=arguments, safe_serialization=True)
    return tmp_path


def transformerss(kind="Swinv2ForImageClassification", **changes):
    fields = SMALL | {"num_labels": 7, "image_size": 256, "window_size": 8} | changes
    return sharpened(getattr(transformers, kind)(transformers.Swinv2Config(**fields)))


def torchvisions(window=8):
    parts = {
        "block": swin_transformer.SwinTransformerBlockV2,
        "downsample_layer": swin_transformer.PatchMergingV2,
    }
    shape = [4, 4], 16, SMALL["depths"], SMALL["num_heads"], [window, window]
    return sharpened(swin_transformer.SwinTransformer(*shape, num_classes=7, **parts))


def images_for(model, count=2):
    return torch.randn(count, 3, *model.config.size, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def assert_same(ours, theirs):
    images = images_for(ours, 1)
    expected = theirs(images)
    assert relative_error(ours(images), getattr(expected, "logits", expected)) < 1e-4


@torch.no_grad()
def assert_same_maps(ours, maps_of):
    images = images_for(ours)
    for found, expected in zip(ours.pyramid(images), maps_of(images), strict=True):
        assert found.shape == expected.shape and relative_error(found, expected) < 2e-4


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", [TINY, FINE_TUNED])
def test_timm(tmp_path, name, size):
    theirs = timms(name, img_size=size)
    arguments = argparse.Namespace(model_kwargs=SMALL | {"img_size": size})
    trained = saved(tmp_path, {"arch": name, "args": arguments, "state_dict": theirs.state_dict()})
    for given in theirs, timm_folder(tmp_path / "hub", theirs, img_size=size), trained:
        assert_same(read(given).model, theirs)


@pytest.mark.parametrize(
    "changes",
    [
        {"window_size": 5},
        {"window_size": [4, 6], "pretrained_window_sizes": [3, 0, 7, 2]},
        {"window_size": [8, 4, [6, 3], 2]},
        {"always_partition": True},
        {"strict_img_size": False},
    ],
    ids=str,
)
def test_timms_other_windows(tmp_path, changes):
    theirs = timms(img_size=96, **changes)
    size = (160, 136) if "strict_img_size" in changes else None
    for given in theirs, timm_folder(tmp_path, theirs, img_size=96, **changes):
        assert_same(read(given, size=size).model, theirs)


def test_timm_after_set_input_size():
    (theirs := timms()).set_input_size((128, 160), window_size=5)
    assert_same(read(theirs).model, theirs)


def test_timms_features_only(tmp_path):
    theirs = timms(features_only=True, img_size=SIZES[2])
    ours = read(theirs, output="pyramid").model
    assert_same_maps(ours, lambda x: [each.permute(0, 3, 1, 2) for each in theirs(x)])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "changes",
    [{}, {"image_size": 100, "window_size": 12, "pretrained_window_sizes": [6, 6, 6, 3]}],
    ids=["tiny", "fine-tuned"],
)
def test_transformers(tmp_path, changes, size):
    (theirs := transformerss(**changes)).save_pretrained(tmp_path)
    for given in theirs, tmp_path:
        assert_same(read(given, size=size).model, theirs)


def test_transformers_without_a_head(tmp_path):
    (theirs := transformerss("Swinv2Model")).save_pretrained(tmp_path / "model")
    ours = read(tmp_path / "model", output="embedding").model
    with torch.no_grad():
        images = images_for(ours)
        assert relative_error(ours.embedding(images), theirs(images).pooler_output) < 1e-4

    backbone = transformerss("Swinv2Backbone", out_indices=[1, 2, 3, 4])
    backbone.save_pretrained(tmp_path / "backbone")
    for given in backbone, tmp_path / "backbone":
        ours = read(given, output="pyramid", size=SIZES[1]).model
        assert_same_maps(ours, lambda x: backbone(x).feature_maps)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("window", [8, 5])
def test_torchvision(tmp_path, window, size):
    theirs = torchvisions(window)
    for given in theirs, saved(tmp_path, theirs.state_dict()):
        assert_same(read(given, size=size).model, theirs)


def test_microsofts_names(tmp_path):
    """Its checkpoints hold the tables of offsets, which show the windows and the size."""
    theirs = timms(FINE_TUNED)
    tables = {n: t for n, t in theirs.named_buffers() if n.endswith("coords_table")}
    ours = read(saved(tmp_path, {"model": as_microsoft(theirs.state_dict() | tables)})).model
    config = ours.config
    assert (config.size, config.window) == ((256, 256), 16)
    assert config.pretrained_windows == (12, 12, 12, 6)
    assert_same(ours, theirs)


@pytest.mark.parametrize("make", [timms, transformerss])
def test_the_window_of_a_bare_state_dict_is_never_guessed(tmp_path, make):
    with pytest.raises(InputError, match="--arch"):
        read(saved(tmp_path, make().state_dict()))


def test_arch_states_the_window(tmp_path):
    tiny = {"embed_dim": 96, "depths": [2, 2, 6, 2], "num_heads": [3, 6, 12, 24]}
    theirs = transformerss(**tiny, window_size=16)
    source = read(saved(tmp_path, theirs.state_dict()), arch="swin_v2_tiny_window16", size=(72, 96))
    assert source.spec.name == "swin_v2_tiny_window16"
    assert_same(source.model, theirs)


def test_an_architecture_that_the_tables_contradict_is_refused():
    tensors = layouts.translate(torchvisions().state_dict()).tensors
    config = small_swin_v2(width=16, depths=(2,) * 4, heads=(1, 2, 4, 8), window=16).config
    with pytest.raises(InputError, match="saved with 8x8 windows"):
        weights.fill(tensors, config)


@pytest.mark.parametrize("make", [partial(timms, window_size=6, img_size=96), transformerss])
def test_windows_are_found_inside_a_wrapper_with_no_config(make):
    theirs = make()
    found = layouts.translate(layouts.tensors_of(nn.ModuleDict({"body": theirs, "alias": theirs})))
    config = found.family.config_from_tensors(found.tensors, (96, 96))
    assert_same(weights.fill(found.tensors, config.as_in_library(found.layout.origin)), theirs)


def test_under_a_head_of_the_users_own(tmp_path):
    """Export checks its graph against the module."""
    backbone = timms(img_size=96, window_size=6, num_classes=0)
    theirs = nn.Sequential(backbone, nn.Linear(128, 16), nn.GELU(), nn.Linear(16, 3)).eval()
    pipeline.export(theirs, tmp_path, max_batch=2, **RECIPE)


def test_torchvisions_recipe_for_it():
    assert read_stated(torchvisions(), preprocess="torchvision").spec.preprocess.resize == (
        260,
        260,
    )


def test_our_own_checkpoint_at_another_size(tmp_path):
    save_checkpoint(small_swin_v2((64, 64)), path := tmp_path / "model.safetensors")
    assert_same(read(path, size=(40, 72)).model, small_swin_v2((40, 72)))


def test_relatives_are_named(tmp_path):
    theirs = timm.create_model("swinv2_cr_tiny_224", embed_dim=24, depths=(1, 1, 1, 1))
    with pytest.raises(InputError, match="swinv2_cr"):
        read(saved(tmp_path, under("net", theirs.state_dict())))


@pytest.mark.parametrize("name", [name for name in CATALOGUE if name.startswith("swin_v2")])
def test_built_in_models_have_timms_windows(name):
    with torch.device("meta"):
        ours, theirs = create_model(name), timm.create_model(CATALOGUE[name].timm_name)
    for stage, layer in enumerate(theirs.layers):
        block, config = layer.blocks[1], ours.config
        assert (block.window_size, block.shift_size) == (
            config.stage_window(stage),
            config.shift(stage, 1),
        )
        assert block.attn.pretrained_window_size[0] == config.pretrained_window(stage)


@pytest.mark.parametrize("size", [(64, 64), (68, 44)])
def test_graphs_at_any_batch(size):
    model = small_swin_v2(size)
    graph, images = traced(model), make_probes(size, 3)
    assert not [node for node in graph.graph if "cpb_mlp" in node.name]
    exact, expected = graphs.serialise(graph), torch_logits(model, images)
    for batch in (1, 2, 3):
        np.testing.assert_allclose(onnx_logits(exact, images[:batch]), expected[:batch], atol=1e-4)
    # Padding's keys are zeros, which FP16 must not divide by their length.
    assert relative_error(onnx_logits(to_fp16(graph), images, as_written=True), expected) < 0.01


def test_a_program_with_too_few_scales_is_malformed():
    program = write_program(folded(small_swin_v2(), MEAN, STD))
    block, *rest = program.steps
    assert isinstance(block, CosineBlock)
    with pytest.raises(EngineError, match="malformed"):
        steps = (structs.replace(block, scales=block.scales[:1]), *rest)
        type(program)(**structs.asdict(program) | {"steps": steps})


@pytest.fixture(scope="module")
def calibrated_v2(tmp_path_factory):
    """A live module, at a size that pads, and its bundle."""
    folder = tmp_path_factory.mktemp("swin_v2")
    theirs = timms(embed_dim=32, depths=[2, 2], num_heads=[1, 2], img_size=(72, 64))
    pipeline.export(theirs, folder / "bundle", max_batch=3, **RECIPE | {"mean": MEAN, "std": STD})
    pipeline.calibrate(folder / "bundle", write_images(folder / "images", 16))
    return theirs, folder / "bundle"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "fused"])
def test_int8_engines_on_the_cpu(every_cpu_backend, calibrated_v2, backend):
    pytest.importorskip("numba" if backend == "fused" else backend)
    (theirs, bundle), images = calibrated_v2, make_probes((72, 64), 3)
    assert not pipeline.build(bundle, backend=backend, device="cpu").errors
    with vitforge.load(bundle, "int8", backend, "cpu") as loaded:
        for batch in (images[:1], images[:2], images):
            assert 1e-4 < relative_error(loaded.logits(batch), torch_logits(theirs, batch)) < 0.04


def test_tensorrt_builds_it(no_gpu, calibrated_v2):
    pytest.importorskip("tensorrt_rtx")
    summary = pipeline.build(calibrated_v2[1], backend="tensorrt-rtx")
    built = {row.precision for row in summary.engines if "rtx" in row.engine}
    assert not summary.errors and built == {"fp32", "fp16", "int8"}

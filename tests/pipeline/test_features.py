"""Embeddings, pyramids and the float input."""

import numpy as np
import onnx
import pytest
import timm
import torch

import vitforge
from tests.support.miniatures import (
    FAMILIES,
    MEAN,
    STD,
    relative_error,
    scramble,
    small_swin,
    torch_logits,
)
from vitforge import pipeline
from vitforge.data.probes import make_probes
from vitforge.errors import InputError
from vitforge.precisions import FP16
from vitforge.tasks.tensors import Pyramid
from vitforge.verify.gate import Comparison

SMALL = {"embed_dim": 16, "depths": (2, 2, 2, 2), "num_heads": (1, 2, 4, 8), "img_size": (232, 264)}
TIMM = {"swin_tiny_patch4_window7_224": SMALL, "pvt_v2_b0": {}}


def normalised(pixels):
    return torch.from_numpy((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2).contiguous()


@pytest.mark.parametrize("name", TIMM)
def test_pyramid_is_timms_features(tmp_path, name):
    model, pixels = scramble(timm.create_model(name, **TIMM[name])), make_probes((232, 264), 3)
    backbone = timm.create_model(name, features_only=True, **TIMM[name]).eval()
    flat = {
        k.replace("layers.", "layers_").replace("stages.", "stages_"): v
        for k, v in model.state_dict().items()
    }
    assert not backbone.load_state_dict(flat, strict=False).missing_keys
    pipeline.export(model, tmp_path / "b", output="pyramid", size=(232, 264), max_batch=2)

    maps = vitforge.load(tmp_path / "b").features(pixels)
    with torch.no_grad():
        for ours, theirs in zip(maps, backbone(normalised(pixels)), strict=True):
            expected = theirs.permute(0, 3, 1, 2) if "swin" in name else theirs
            assert relative_error(ours, expected.numpy()) < 1e-5
    outputs = [output.name for output in onnx.load(tmp_path / "b" / "fp16.onnx").graph.output]
    assert outputs == ["stride4", "stride8", "stride16", "stride32"]


@pytest.mark.parametrize("name", TIMM)
def test_headless_model_gives_its_embedding_but_no_logits(tmp_path, name):
    model, pixels = (
        scramble(timm.create_model(name, num_classes=0, **TIMM[name])),
        make_probes((232, 264), 2),
    )
    with pytest.raises(InputError, match="--output embedding"):
        pipeline.export(model, tmp_path / "b")
    pipeline.export(model, tmp_path / "b", output="embedding", size=(232, 264), preprocess="timm")
    classifier = vitforge.load(tmp_path / "b")
    assert relative_error(classifier.features(pixels), torch_logits(model, pixels)) < 1e-5
    seen = classifier.features(classifier.preprocess(pixels[0])[None])
    assert relative_error(classifier.predict([pixels[0]])[0].values, seen[0]) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_pyramid_goes_through_every_stage(no_gpu, tmp_path, family, images, calibration_images):
    bundle = tmp_path / "b"
    pipeline.export(FAMILIES[family](), bundle, output="pyramid", input="float", max_batch=4)
    pipeline.calibrate(bundle, calibration_images)
    assert not pipeline.build(bundle).errors
    reports = (
        pipeline.parity(bundle, images).reports
        + pipeline.parity(bundle, images, simulate=True).reports
    )
    assert [(r.precision, r.verdict) for r in reports] == [
        ("int8", "inconclusive"),
        ("fp32", "pass"),
        ("fp16", "pass"),
        ("int8", "inconclusive"),
    ]
    assert all(r.agreement is None and r.logit_error < 0.06 for r in reports)
    assert {(r.top1, r.flips, r.tied_flips) for r in reports} == {(None, None, None)}


def test_small_map_cannot_hide_behind_a_large_one():
    comparison = Comparison(Pyramid().metrics(None, FP16.gate))
    large = {"stride4": np.float32([[1000]])}
    comparison.add(
        [None], large | {"stride8": np.float32([[2]])}, large | {"stride8": np.float32([[1]])}
    )
    assert comparison.logit_error == 1


def test_float_input_takes_the_conventional_batch(tmp_path):
    model, pixels = small_swin(), make_probes((56, 56), 3)
    pipeline.export(model, tmp_path / "b", input="float")
    (source,) = onnx.load(tmp_path / "b" / "fp16.onnx").graph.input
    assert source.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    classifier = vitforge.load(tmp_path / "b")
    for batch in (normalised(pixels).numpy(), pixels):
        np.testing.assert_allclose(classifier.logits(batch), torch_logits(model, pixels), atol=1e-4)


def test_tensorrt_runner_carries_floats_and_several_outputs(stand_in, tmp_path):
    pipeline.export(small_swin(), tmp_path / "b", output="pyramid", input="float", max_batch=2)
    assert not pipeline.build(tmp_path / "b", backend="tensorrt", precision="fp32").errors
    pixels = make_probes((56, 56), 5)
    on_cpu, on_gpu = (
        vitforge.load(tmp_path / "b", device=d).features(pixels) for d in ("cpu", "cuda")
    )
    for ours, expected in zip(on_gpu, on_cpu, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)

"""transformers' segmentation and detection models, against that library."""

import json

import numpy as np
import pytest
import torch
import transformers

import vitforge
from tests.models.loading.checkpoints import read
from tests.support import dense_models
from tests.support.miniatures import relative_error
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.errors import InputError

# No stage's map is a whole number of windows, or of UperNet's pooling bins.
SIZE = (160, 136)


@pytest.fixture(scope="module")
def upernet_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upernet")
    dense_models.upernet().save_pretrained(folder)
    size = dict(zip(("height", "width"), SIZE, strict=True))
    transformers.SegformerImageProcessor(size=size, do_reduce_labels=True).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def upernet_bundle(tmp_path_factory, upernet_folder, calibration_images):
    bundle = tmp_path_factory.mktemp("segmentation") / "bundle"
    pipeline.export(upernet_folder, bundle, max_batch=3)
    pipeline.calibrate(bundle, calibration_images, max_images=8)
    return bundle


def assert_same_outputs(bundle, model):
    with vitforge.load(bundle, "fp32") as loaded:
        for count in (1, 2, 3):
            pixels = make_probes(SIZE, count, count)
            with torch.no_grad():
                theirs = model(torch.from_numpy(loaded.model.preprocess.normalise(pixels)))
            for name, ours in loaded.outputs(pixels).items():
                assert relative_error(ours, theirs[name].numpy()) < 1e-4


def assert_builds_in_tensorrt(bundle, *precisions):
    pytest.importorskip("tensorrt_rtx")
    for precision in precisions:
        assert not pipeline.build(bundle, backend="tensorrt-rtx", precision=precision).errors
    built = [e for e in open_bundle(bundle).manifest.engines if e.target.backend == "tensorrt-rtx"]
    assert {engine.precision for engine in built} == set(precisions)


def test_upernet_folder_deploys_as_it_is(upernet_bundle):
    spec = open_bundle(upernet_bundle).model
    assert (spec.task, spec.ignore_index, spec.reduce_labels) == ("segmentation", 255, True)
    assert spec.classes.names[1] == "thing 1"
    assert spec.output_shapes == {"logits": (5, *SIZE)}
    assert_same_outputs(upernet_bundle, dense_models.upernet())


def test_the_heads_convolutions_run_in_int8_within_the_budget(upernet_bundle, every_cpu_backend):
    pytest.importorskip("numba")
    pytest.importorskip("openvino")
    layers = open_bundle(upernet_bundle).require("statistics", "int8").details["layers"]
    in_head = [x for x in layers if x["name"].startswith("head:/") and x["quantised"]]
    assert sum(x["multiply_adds"] for x in in_head) > 0.3 * sum(x["multiply_adds"] for x in layers)
    assert b"QLinearConv" in (upernet_bundle / "head.int8.onnx").read_bytes()

    assert not pipeline.build(upernet_bundle, device="cpu", precision="int8").errors
    with vitforge.load(upernet_bundle, "fp32") as exact:
        wanted = exact.outputs(pixels := make_probes(SIZE, 3, seed=9))["logits"]
    for backend in ("fused", "openvino", "onnxruntime"):
        with vitforge.load(upernet_bundle, "int8", backend) as loaded:
            assert 1e-3 < relative_error(loaded.outputs(pixels)["logits"], wanted) < 0.05


def test_upernet_builds_in_tensorrt(upernet_bundle):
    assert_builds_in_tensorrt(upernet_bundle, "fp16", "int8")


def test_upernet_gives_its_backbone(upernet_folder):
    images = torch.randn(2, 3, *SIZE)
    ours = read(upernet_folder, output="pyramid").model.pyramid(images)
    theirs = dense_models.upernet().backbone(images).feature_maps
    torch.testing.assert_close(ours, tuple(theirs), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (dense_models.mask2former, ["class_queries_logits", "masks_queries_logits"]),
        (dense_models.deformable_detr, ["logits", "pred_boxes"]),
    ],
)
def test_detectors_give_what_their_post_processing_reads(tmp_path, images, model, names):
    (theirs := model()).save_pretrained(tmp_path / "hub")
    bundle = tmp_path / "bundle"
    pipeline.export(tmp_path / "hub", bundle, size=SIZE, preprocess="squash", max_batch=3)
    spec = open_bundle(bundle).model
    assert (spec.task, list(spec.output_shapes)) == ("tensors", names)
    assert_same_outputs(bundle, theirs)
    assert_builds_in_tensorrt(bundle, "fp16")
    simulated = pipeline.parity(bundle, images, precision="fp16", simulate=True, max_images=2)
    assert np.isfinite(simulated.worst.logit_error) and simulated.worst.logit_error < 0.02


def test_code_that_comes_with_a_folder_is_never_run(tmp_path):
    dense_models.upernet().save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"architectures": ["Custom"], "auto_map": {"AutoModel": "custom.Custom"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="not one of transformers' own"):
        read(tmp_path)

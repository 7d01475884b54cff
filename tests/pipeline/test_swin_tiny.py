"""The published Swin-T, on real images, through the whole pipeline."""

import importlib.util
import shlex

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import vitforge
from tests.support.readme import readme_steps
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.cli import main
from vitforge.data.loading import LoadedImage
from vitforge.models import CATALOGUE
from vitforge.models.reference import TorchRunner, source_model
from vitforge.precisions import PRECISIONS
from vitforge.verify.gate import judge
from vitforge.verify.parity import compare

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def summary(every_cpu_backend, sample_data, tmp_path_factory):
    """By the README's own command."""
    folder = tmp_path_factory.mktemp("swin")
    for name in ("calibration", "val", "val.txt"):
        (folder / name).symlink_to(sample_data / "imagenet" / name)
    (line,) = (text for _, text in readme_steps() if text.startswith("vitforge deploy"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(shlex.split(line, comments=True)[1:]) == 0
    return pipeline.info(folder / "swin-t")


def test_every_engine_that_ran_passes_on_800_images(summary):
    judged = {row.engine: row.report for row in summary.engines if row.report}
    assert {"onnxruntime cpu fp32", "onnxruntime cpu int8"} <= judged.keys()
    assert {report.precision for report in judged.values()} == {"fp32", "fp16", "int8"}
    for name, report in judged.items():
        assert (name, report.verdict, report.images) == (name, "pass", 800)
        assert report.reference_top1 == 687 / 800
    assert summary.calibration["int8"]["quantised_share"] >= 0.85
    assert all(report.logit_error <= 0.05 for report in judged.values())
    assert summary.verdict == "pass"
    if importlib.util.find_spec("tensorrt_rtx"):
        assert sum("tensorrt-rtx" in row.engine for row in summary.engines) == 3


def test_the_fused_engine_is_the_default_with_every_layer_in_int8(summary):
    (default,) = (x for x in pipeline.info(summary.bundle, device="cpu").engines if x.is_default)
    assert (default.engine, default.status, default.report.images) == (
        "fused cpu int8",
        "pass",
        800,
    )
    assert default.report.logit_error <= 0.032
    assert all(layer["quantised_per_token"] for layer in summary.calibration["int8"]["layers"])


def test_packed_it_is_under_45_mb_and_gives_the_same_logits(summary, sample_data, tmp_path):
    vitforge.pack(summary.bundle, tmp_path, precision="int8", backend="fused", device="cpu")
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 45e6
    paths = sorted((sample_data / "imagenet" / "val").iterdir())[:8]
    with vitforge.load(summary.bundle, device="cpu") as full, vitforge.load(tmp_path) as packed:
        pixels = np.stack([packed.preprocess(path) for path in paths])
        np.testing.assert_array_equal(packed.logits(pixels), full.logits(pixels))


def test_file_to_logits_equals_timm(summary, sample_data):
    paths = [
        path
        for d in ("calibration", "val")
        for path in sorted((sample_data / "imagenet" / d).iterdir())[:8]
    ]
    theirs = timm.create_model(f"hf-hub:{CATALOGUE['swin_tiny'].hub_id}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    with torch.no_grad():
        expected = theirs(torch.stack([transform(Image.open(p).convert("RGB")) for p in paths]))

    bundle = open_bundle(summary.bundle)
    pixels = np.stack([bundle.model.preprocess(path) for path in paths])
    in_torch = TorchRunner(source_model(bundle), bundle.model.preprocess)
    np.testing.assert_allclose(in_torch.run(pixels)["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(
        vitforge.load(summary.bundle, "fp32").logits(pixels), expected, atol=1e-4
    )


def test_classes_have_their_imagenet_names(summary, sample_data):
    picture = sample_data / "imagenet" / "calibration" / "n02110341_dalmatian.JPEG"
    assert vitforge.load(summary.bundle).predict([picture])[0].labels[0].startswith("dalmatian")


def test_even_the_int8_gate_fails_a_wrong_shift_mask(summary, sample_data):
    bundle = open_bundle(summary.bundle)
    preprocess, right, wrong = bundle.model.preprocess, source_model(bundle), source_model(bundle)
    for module in wrong.modules():
        if getattr(module, "mask", None) is not None:
            module.mask = module.mask.flip(0)
    paths = sorted((sample_data / "imagenet" / "val").iterdir())[:200]
    images = [LoadedImage(preprocess(path), None, path.name, path) for path in paths]
    counts = compare(
        *(TorchRunner(m, preprocess) for m in (wrong, right)),
        images,
        PRECISIONS["int8"].gate,
        bundle.model,
    )
    assert judge(counts, PRECISIONS["int8"].gate, random_weights=False).verdict == "fail"


def test_transformers_model_from_file_to_logits(sample_data, tmp_path):
    name = "microsoft/swin-tiny-patch4-window7-224"
    paths = sorted((sample_data / "imagenet" / "calibration").iterdir())[:6]
    inputs = transformers.ViTImageProcessorPil.from_pretrained(name)(
        [Image.open(path).convert("RGB") for path in paths], return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.SwinForImageClassification.from_pretrained(name)(**inputs).logits

    classifier = vitforge.load(pipeline.export(name, tmp_path / "bundle").bundle)
    logits = classifier.logits(np.stack([classifier.preprocess(path) for path in paths]))
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert classifier.model.classes.find("n01443537") == 1

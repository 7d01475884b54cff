"""Whichever file of a bundle is damaged, the command that the error gives mends it."""

import shutil

import pytest

from tests.support.miniatures import small_swin
from tests.support.remedies import follow
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.errors import BundleError
from vitforge.models import save_checkpoint


def test_every_damaged_file_is_mended(every_cpu_backend, no_gpu, calibration_images, tmp_path):
    save_checkpoint(small_swin(depths=(1,), heads=(1,)), model := tmp_path / "m.safetensors")
    pipeline.export(
        model, whole := tmp_path / "whole", mean=(0.1, 0.2, 0.3), max_batch=2, preprocess="timm"
    )
    pipeline.calibrate(whole, calibration_images, max_logit_error=0.5)
    pipeline.build(whole, device="cpu")
    before = open_bundle(whole).manifest
    assert {"program", "scales", "probe-logits"} < {artifact.kind for artifact in before.artifacts}
    for number, artifact in enumerate(before.artifacts):
        path = shutil.copytree(whole, tmp_path / str(number))
        (path / artifact.file).write_bytes(b"damaged") if number % 2 else (
            path / artifact.file
        ).unlink()
        with pytest.raises(BundleError) as caught:
            open_bundle(path).read(artifact)
        assert follow(caught.value, MODEL=model, DIR=calibration_images) == 0, artifact
        mended = open_bundle(path)
        assert all(map(mended.is_intact, before.artifacts)), artifact
        assert all(each in mended.manifest.artifacts for each in before.artifacts), artifact

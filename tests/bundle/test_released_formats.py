"""Bundles as released formats wrote them must open for ever. Never regenerate these folders."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import vitforge
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.models.reference import TorchRunner, source_model
from vitforge.verify.self_check import read_probes

RELEASED = sorted(Path(__file__).parent.glob("format*/*"))


@pytest.fixture(params=RELEASED, ids=lambda path: f"{path.parent.name}-{path.name}")
def bundle(request, tmp_path):
    return open_bundle(shutil.copytree(request.param, tmp_path / "bundle"))


def test_it_opens_whole(bundle):
    assert all(bundle.is_intact(artifact) for artifact in bundle.manifest.artifacts)
    assert bundle.model.classes.names == ("a", "b", "c")
    assert [(row.status, bool(row.timing)) for row in pipeline.info(bundle.path).engines] == [
        ("pass", True)
    ] * 2


def test_its_weights_and_engines_still_give_its_stored_logits(bundle):
    probes = read_probes(bundle, "fp32")
    assert probes.find_fault(TorchRunner.of(source_model(bundle), bundle.model), [8]) is None
    assert not pipeline.build(bundle.path, device="cpu").errors
    logits = vitforge.load(bundle.path, "fp32", device="cpu").logits(probes.images)
    np.testing.assert_allclose(logits, probes.expected, atol=1e-4)

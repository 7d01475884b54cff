"""Bundles as released formats wrote them must open for ever. Never regenerate these folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vitforge
from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.engines.fused.cpu.backend import FusedCpu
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
    ] * (2 + bundle.path.joinpath("program.safetensors").exists())


def test_its_weights_and_engines_still_give_its_stored_logits(bundle):
    probes = read_probes(bundle, "fp32")
    assert probes.find_fault(TorchRunner.of(source_model(bundle), bundle.model), [8]) is None
    assert not pipeline.build(bundle.path, device="cpu").errors
    logits = vitforge.load(bundle.path, "fp32", device="cpu").logits(probes.images)
    np.testing.assert_allclose(logits, probes.expected, atol=1e-4)


def test_a_stored_fused_program_still_gives_the_stored_logits(every_cpu_backend, tmp_path):
    path = shutil.copytree(Path(__file__).parent / "format2" / "swin", tmp_path / "bundle")
    bundle = open_bundle(path)
    (engine,) = (each for each in bundle.manifest.engines if each.target.backend == "fused")
    runner = FusedCpu().open(bundle, engine)
    assert read_probes(bundle, "int8").find_fault(runner, [1, 8]) is None


def test_format_1_features_lose_their_flips_and_are_rewritten_only_by_a_change(images, tmp_path):
    pipeline.export(small_swin(), tmp_path, output="embedding")
    pipeline.parity(tmp_path, images, device="cpu")
    stored = json.loads((file := tmp_path / "manifest.json").read_text())
    stored["verdicts"][0].update(flips=0, tied_flips=0)
    file.write_text(old := json.dumps(stored | {"format_version": 1}))

    (report,) = open_bundle(tmp_path).manifest.verdicts
    assert (report.verdict, report.flips, report.tied_flips) == ("pass", None, None)
    assert vitforge.load(tmp_path) and file.read_text() == old
    pipeline.bench(tmp_path, batch=[1], seconds=0.01, device="cpu")
    stored = json.loads(file.read_text())
    assert (stored["format_version"], stored["verdicts"][0]["flips"]) == (2, None)

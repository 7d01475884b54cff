"""A packed bundle runs as the full one does, and never on a pass that it has not earned."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import vitforge
from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.cli import main
from vitforge.data.probes import make_probes
from vitforge.engines.streams import StreamRunner
from vitforge.errors import BundleError, UnavailableError

PIXELS = make_probes((56, 56), 5, seed=9)


@pytest.fixture(scope="module")
def packed_original(deployed_original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    vitforge.pack(deployed_original, folder, precision="int8", device="cpu")
    return folder


@pytest.fixture
def packed(packed_original, tmp_path):
    return shutil.copytree(packed_original, tmp_path / "packed")


def contents(folder):
    files = (x for x in folder.rglob("*") if x.is_file() and x.name != ".vitforge.lock")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_it_holds_one_engine_and_gives_the_same_logits(packed, deployed):
    assert sorted(contents(packed)) == [
        "engines/onnxruntime-cpu-int8.onnx",
        "engines/onnxruntime-cpu-int8.probes.safetensors",
        "manifest.json",
        "probes.int8.safetensors",
        "probes.safetensors",
    ]
    with vitforge.load(packed) as small, vitforge.load(deployed, "int8") as full:
        np.testing.assert_array_equal(small.logits(PIXELS), full.logits(PIXELS))
        assert small.fingerprint == full.fingerprint, "a job may resume with either"
        assert "carried" not in small.reason
    (row,) = pipeline.info(packed).engines
    assert (row.status, row.is_default, row.report.images) == ("pass", True, 210)


def test_the_default_is_packed_unless_others_are_asked_for(deployed, tmp_path, capsys):
    assert main(["pack", str(deployed), str(tmp_path / "one"), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["engines"]
    assert row["engine"] == pipeline.info(deployed).default
    assert main(["pack", str(deployed), f"file://{tmp_path}/both", "--device", "cpu"]) == 0
    assert "Packed" in capsys.readouterr().out
    assert len(pipeline.info(tmp_path / "both").engines) == 2
    assert vitforge.load(tmp_path / "both").engine.name == row["engine"]

    summary = vitforge.pack(tmp_path / "both", tmp_path / "again", precision="fp32")
    assert [row.engine for row in summary.engines] == ["onnxruntime cpu fp32"]
    with pytest.raises(UnavailableError, match="packed with only onnxruntime cpu fp32"):
        vitforge.pack(tmp_path / "again", tmp_path / "none", precision="int8")
    with pytest.raises(UnavailableError, match="packed with only onnxruntime cpu fp32"):
        vitforge.load(tmp_path / "again", "int8")


def test_only_a_passed_engine_is_packed(calibrated, deployed, tmp_path, caplog, monkeypatch):
    with pytest.raises(UnavailableError, match=r"fp32: not checked.*vitforge deploy"):
        vitforge.pack(calibrated, tmp_path / "out")
    with edit_bundle(deployed) as draft:
        passed = next(r for r in draft.manifest.verdicts if r.precision == "int8")
        draft.record(replace(passed, image_set="hard", verdict="fail"))
    with pytest.raises(UnavailableError, match="int8: fail"):
        vitforge.pack(deployed, tmp_path / "out", precision="int8")
    assert not (tmp_path / "out").exists()
    assert len(vitforge.pack(deployed, tmp_path / "out", device="cpu").engines) == 1
    assert "Left out" in caplog.text
    monkeypatch.setattr("vitforge.host.cpu_kind", lambda: "riscv64")
    with pytest.raises(UnavailableError, match="not checked"):
        vitforge.pack(deployed, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "value"),
    [("vitforge.host.cpu_kind", lambda: "riscv64"), ("onnxruntime.__version__", "9.9.9")],
    ids=["another CPU", "an upgrade"],
)
def test_a_pass_is_carried_over_only_by_the_same_outputs(
    packed, images, capsys, monkeypatch, tmp_path, name, value
):
    monkeypatch.setattr(name, value)
    summary = pipeline.info(packed)
    assert (summary.verdict, "only if it reproduces" in summary.reason) == ("inconclusive", True)
    assert main(["predict", str(packed), str(images / "000.png")]) == 0
    assert "its pass was carried over" in capsys.readouterr().err

    # The self-check allows an INT8 engine ten times this error.
    run = StreamRunner.run
    monkeypatch.setattr(StreamRunner, "run", lambda *x: {"logits": run(*x)["logits"] * 1.011})
    vitforge.pack(packed, tmp_path / "copy")  # which must not record what it gives now
    for bundle in (packed, tmp_path / "copy"):
        with pytest.raises(UnavailableError, match=r"0\.011 \(limit 0\.01\).*deploy FULL_BUNDLE"):
            vitforge.load(bundle)


def test_timing_it_elsewhere_does_not_pass_it_there(packed, monkeypatch):
    monkeypatch.setattr("vitforge.host.cpu_kind", lambda: "riscv64")
    pipeline.bench(packed, batch=[1], seconds=0.01)
    assert "carried over" in vitforge.load(packed).reason


def test_a_failure_on_this_cpu_outranks_a_pass_from_another(deployed, tmp_path, monkeypatch):
    with edit_bundle(deployed) as draft:
        passed = next(r for r in draft.manifest.verdicts if r.precision == "int8")
        elsewhere = replace(passed.target, hardware="riscv64")
        draft.record(replace(passed, target=elsewhere, verdict="fail"))
    vitforge.pack(deployed, tmp_path / "out", precision="int8")
    monkeypatch.setattr("vitforge.host.cpu_kind", lambda: "riscv64")
    with pytest.raises(UnavailableError, match="int8: fail"):
        vitforge.load(tmp_path / "out")


def test_a_tensorrt_engine_is_not_carried_to_another_version(
    stand_in, calibrated, images, quick_timings, tmp_path
):
    vitforge.deploy(calibrated, eval=images, backend="tensorrt", precisions=["fp16"])
    vitforge.pack(calibrated, tmp_path / "out")
    with vitforge.load(tmp_path / "out") as classifier:
        assert classifier.engine.name == "tensorrt cuda fp16"
    stand_in.trt.__version__ = "11.0.0.1"
    with pytest.raises(UnavailableError, match=r"11\.0\.0.*FULL_BUNDLE"):
        vitforge.load(tmp_path / "out")


def test_packing_again_replaces_the_bundle_and_nothing_else(packed, deployed):
    (packed / "notes.txt").write_text("mine")
    pipeline.report(packed)
    vitforge.pack(deployed, packed, precision="fp32")
    assert vitforge.load(packed).engine.precision == "fp32"
    listed = {artifact.file for artifact in open_bundle(packed).manifest.artifacts}
    assert contents(packed).keys() == listed | {"manifest.json", "notes.txt"}


def test_a_failed_write_leaves_the_earlier_bundle(packed, deployed, monkeypatch):
    before, rename = contents(packed), os.replace

    def full_at_the_commit(source, target):
        if target == packed / "manifest.json":
            raise OSError(28, "No space left on device")
        rename(source, target)

    monkeypatch.setattr(os, "replace", full_at_the_commit)
    with pytest.raises(BundleError, match="No space"):
        vitforge.pack(deployed, packed, precision="fp32")
    assert contents(packed) == before


def test_it_never_destroys_anything_else(packed, deployed, tmp_path):
    (other := tmp_path / "other").mkdir()
    for folder in (other, packed):
        (folder / "fp32.onnx").write_text("mine")
    for folder, why in (
        (deployed, "a full bundle"),
        (other, "not a bundle"),
        (packed, "overwrite"),
    ):
        before = contents(folder)
        with pytest.raises(BundleError, match=why):
            vitforge.pack(deployed, folder, precision="fp32")
        assert contents(folder) == before


def test_commands_that_need_the_full_bundle_say_so(packed, images, tmp_path, capsys):
    before = contents(packed)
    for command in (
        ["build", packed],
        ["build", packed, "--print-command"],
        ["calibrate", packed, "--images", images],
        ["parity", packed, "--images", images],
        ["deploy", packed, "--eval", images],
        ["triton-repo", packed, tmp_path / "repository"],
    ):
        assert main(list(map(str, command))) == 2
        assert "is a packed bundle" in capsys.readouterr().err
    with pytest.raises(BundleError, match="is a packed bundle"):
        pipeline.export(small_swin(), packed)
    assert contents(packed) == before


def test_info_tells_of_missing_files(deployed, packed, capsys):
    (deployed / "fp16.onnx").unlink()
    (deployed / "weights.safetensors").write_bytes(b"cut short")
    summary = pipeline.info(deployed)
    assert sorted(summary.missing) == ["fp16.onnx", "weights.safetensors"]
    assert (summary.verdict, sorted(summary.graphs)) == ("pass", ["fp32.onnx", "int8.onnx"])

    (deployed / "probes.int8.safetensors").unlink()
    statuses = {row.precision: row.status for row in pipeline.info(deployed).engines}
    assert statuses == {"fp32": "pass", "int8": "missing"}

    (packed / "engines/onnxruntime-cpu-int8.onnx").unlink()
    assert pipeline.info(packed).default is None
    main(["info", str(packed)])
    for text in (capsys.readouterr().out, pipeline.report(packed).read_text()):
        assert "Missing or cut short: engines/onnxruntime-cpu-int8.onnx" in text
        assert "pack the full bundle again" in text

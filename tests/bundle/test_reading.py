import hashlib
import json
import shutil

import numpy as np
import onnx
import pytest

import vitforge
from tests.support.miniatures import SIZE
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.errors import BundleError, EngineError

INT8_ENGINE = "engines/onnxruntime-cpu-int8.onnx"


def edit_manifest(bundle, old, new):
    path = bundle / "manifest.json"
    path.write_text(path.read_text().replace(old, new))


def test_moved_bundle_gives_the_same_logits(deployed, tmp_path):
    images = make_probes(SIZE, 3)
    before = vitforge.load(deployed).logits(images)
    moved = shutil.move(deployed, tmp_path / "else where")
    assert np.array_equal(vitforge.load(moved).logits(images), before)


def test_bundle_names_no_outside_path(deployed, tmp_path_factory):
    base = str(tmp_path_factory.getbasetemp()).encode()
    assert not any(base in path.read_bytes() for path in deployed.rglob("*") if path.is_file())


def test_missing_file_is_named(deployed):
    (deployed / "fp32.onnx").unlink()
    with pytest.raises(BundleError, match=r"fp32\.onnx is missing"):
        vitforge.load(deployed, precision="fp32")


def test_truncated_engine_is_a_hash_error_that_build_mends(deployed):
    engine = deployed / INT8_ENGINE
    engine.write_bytes(engine.read_bytes()[:-100])
    with pytest.raises(BundleError, match=f"{INT8_ENGINE} does not match its hash"):
        vitforge.load(deployed, precision="int8")
    pipeline.build(deployed, device="cpu")
    assert vitforge.load(deployed, precision="int8").engine.precision == "int8"


@pytest.mark.parametrize("file", ["../outside.onnx", "/etc/hostname", "engines/../../x"])
def test_manifest_cannot_point_outside(deployed, file):
    edit_manifest(deployed, INT8_ENGINE, file)
    with pytest.raises(BundleError, match="inside the bundle"):
        open_bundle(deployed)


def test_link_cannot_lead_outside(deployed, tmp_path):
    (deployed / INT8_ENGINE).rename(tmp_path / "outside")
    (deployed / INT8_ENGINE).symlink_to(tmp_path / "outside")
    with pytest.raises(BundleError, match="out of the bundle"):
        vitforge.load(deployed, precision="int8")


def test_graph_cannot_read_a_side_file(calibrated, tmp_path, monkeypatch):
    graph = calibrated / "fp32.onnx"
    old = hashlib.sha256(graph.read_bytes()).hexdigest()
    onnx.save(onnx.load(graph), tmp_path / "g.onnx", save_as_external_data=True, location="side")
    shutil.copy(tmp_path / "g.onnx", graph)
    edit_manifest(calibrated, old, hashlib.sha256(graph.read_bytes()).hexdigest())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(BundleError, match="side file"):
        pipeline.build(calibrated, device="cpu")
    with pytest.raises(EngineError):
        vitforge.load(calibrated)


def test_newer_or_damaged_manifest_says_so(deployed):
    (deployed / "manifest.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(BundleError, match="Upgrade vitforge"):
        open_bundle(deployed)
    (deployed / "manifest.json").write_text('{"format_version": 1, "mod')
    with pytest.raises(BundleError, match="damaged"):
        open_bundle(deployed)

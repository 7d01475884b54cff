"""Every whole model's ONNX file says how to feed it, and goes on being right."""

import json
import shutil
from pathlib import Path

import pytest

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, metadata_in, small_swin
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.preprocess import Preprocess

pytestmark = pytest.mark.usefixtures("no_gpu")


def stated(bundle):
    first, *others = map(metadata_in, bundle.rglob("*.onnx"))
    assert others and all(other == first for other in others)
    return first


def recipe_in(metadata):
    fields = json.loads(metadata["preprocess"]).items()
    return Preprocess(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields})


def test_graphs_and_engines_have_it(deployed):
    assert len(list(deployed.rglob("*.onnx"))) == 4
    found, model = stated(deployed), open_bundle(deployed).model
    assert (found["task"], found["input"], found["scores"]) == ("classification", "uint8", "raw")
    assert tuple(json.loads(found["labels"])) == model.classes.names
    assert recipe_in(found) == model.preprocess


def test_new_names_reach_every_file_and_void_no_pass(deployed, caplog):
    before = pipeline.info(deployed).default
    pipeline.export(small_swin(), deployed, classes=AWKWARD_NAMES)
    assert json.loads(stated(deployed)["labels"]) == AWKWARD_NAMES
    summary = pipeline.build(
        deployed, device="cpu"
    )  # it must make the very bytes that the renaming did
    assert [(row.status, bool(row.timing)) for row in summary.engines] == [("pass", True)] * 2
    assert summary.default == before and "voids" not in caplog.text
    bundle = open_bundle(deployed)
    assert all(map(bundle.is_intact, bundle.manifest.artifacts))


def test_a_file_that_missed_the_renaming_is_dropped(deployed):
    (deployed / "int8.onnx").unlink()
    pipeline.export(small_swin(), deployed, classes=AWKWARD_NAMES)
    assert open_bundle(deployed).manifest.find("graph", "int8") is None
    assert json.loads(stated(deployed)["labels"]) == AWKWARD_NAMES


def test_a_new_recipe_or_task_reaches_every_file(deployed):
    pipeline.export(small_swin(), deployed, preprocess="letterbox", fill=114, task="multilabel")
    found = stated(deployed)
    assert (found["task"], recipe_in(found).fill) == ("multilabel", "#727272")
    assert recipe_in(found) == open_bundle(deployed).model.preprocess


def test_packing_gives_it_to_an_engine_from_format_1(tmp_path, monkeypatch):
    old = shutil.copytree(Path(__file__).parents[1] / "bundle/format1/swin", tmp_path / "old")
    passed_on = open_bundle(old).manifest.verdicts[0].target
    monkeypatch.setattr("vitforge.host.cpu_kind", lambda: passed_on.hardware)
    monkeypatch.setattr("onnxruntime.__version__", passed_on.version)
    assert vitforge.pack(old, tmp_path / "packed", device="cpu").verdict == "pass"
    assert json.loads(stated(tmp_path / "packed")["labels"]) == ["a", "b", "c"]
    assert "passed parity" in vitforge.load(tmp_path / "packed", "int8").reason

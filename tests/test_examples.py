import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import ExifTags, Image

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, small_swin
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.preprocess import Preprocess
from vitforge.data.probes import make_probes
from vitforge.models import save_checkpoint
from vitforge.pipeline.onnx_metadata import with_metadata
from vitforge.precisions import PRECISIONS

ROOT = Path(__file__).parents[1]


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *sys.path]))}
    run = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_export_example(tmp_path, images):
    save_checkpoint(small_swin(), tmp_path / "m.safetensors")
    said = python(
        "examples/export_model.py", tmp_path / "m.safetensors", tmp_path / "b", images, "timm"
    )
    assert "fp32: pass" in said


def run_onnx_client(graph, image, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["onnx_client.py", str(graph), str(image)])
    runpy.run_path(str(ROOT / "examples/onnx_client.py"))


def test_onnx_client_is_twenty_lines_with_no_vitforge():
    lines = (ROOT / "examples/onnx_client.py").read_text().splitlines()[1:]
    assert len([line for line in lines if line and not line.startswith("#")]) <= 20
    imported = {line.split()[1] for line in lines if line.startswith(("import ", "from "))}
    assert imported == {"json", "sys", "numpy", "onnxruntime", "PIL"}


@pytest.mark.parametrize(
    "recipe",
    [{}, {"preprocess": "squash", "interpolation": "bilinear"}, {"crop_offset": "floor"}],
    ids=str,
)
def test_onnx_client_answers_as_predict_does(recipe, tmp_path, capsys, monkeypatch):
    bundle = tmp_path / "bundle"
    pipeline.export(small_swin(), bundle, classes=AWKWARD_NAMES, **recipe)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    with vitforge.load(bundle) as classifier:
        for size, mode, exif in (
            ((64, 74), "RGB", b""),
            ((99, 70), "L", b""),
            ((61, 90), "RGB", turned),
        ):
            picture = Image.fromarray(make_probes(size)[-1]).convert(mode)
            picture.save(file := tmp_path / "picture.jpg", exif=exif)
            run_onnx_client(bundle / "fp32.onnx", file, monkeypatch)
            label, _, probability = capsys.readouterr().out.rpartition(" ")
            (expected,) = classifier.predict([file])
            assert label == expected.labels[0]
            assert float(probability) == pytest.approx(expected.probabilities[0], rel=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"preprocess": Preprocess((56, 56), (56, 56), "letterbox")},
        {"preprocess": Preprocess((56, 56), (62, 62), channels="bgr")},
        {"preprocess": Preprocess((56, 56), (62, 62), resizer="opencv")},
        {"task": "multilabel"},
        {"input": "float"},
        {"gives_probabilities": True},
    ],
    ids=["letterbox", "bgr", "opencv", "multilabel", "float", "probabilities"],
)
def test_onnx_client_refuses_what_it_cannot_follow(
    change, named_original, images, tmp_path, monkeypatch
):
    model = replace(open_bundle(named_original).model, **change)
    graph = with_metadata((named_original / "fp32.onnx").read_bytes(), model)
    (tmp_path / "model.onnx").write_bytes(graph)
    with pytest.raises(SystemExit, match="cannot follow"):
        run_onnx_client(tmp_path / "model.onnx", images / "000.png", monkeypatch)


def test_demo_has_enough_images_for_every_gate(tmp_path):
    python("examples/demo_images.py", tmp_path)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) * 3 // 4 >= max(
        each.gate.images for each in PRECISIONS.values()
    )


@pytest.mark.gpu
def test_pycuda_example(calibrated, images):
    pytest.importorskip("pycuda")
    pipeline.build(calibrated, device="cuda", precision="fp32")
    said = python("examples/pycuda_feed.py", calibrated, images / "000.png")
    result = json.loads(
        python("-m", "vitforge", "predict", calibrated, images / "000.png", "--json")
    )
    assert f": {result['predictions'][0]['labels'][0]} (" in said


def test_gpu_check_reports_what_is_missing_and_resumes(tmp_path):
    check = ["-m", "benchmarks.gpu_check", "--output", tmp_path / "out.json", "--work", tmp_path]
    check += ["--device", "cpu", "--only", "machine", "--only", "*/stock-export/tensorrt"]
    assert "machine: done" in python(*check)
    assert "machine" not in python(*check)
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert parts["swin_tiny/stock-export/tensorrt"]["status"] == "unavailable"

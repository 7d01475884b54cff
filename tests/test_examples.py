import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.models import save_checkpoint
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

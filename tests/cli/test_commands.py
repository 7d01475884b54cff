import json
import shutil
import subprocess
import sys

import pytest

from tests.support.miniatures import small_swin
from vitforge import pipeline
from vitforge.cli import main
from vitforge.models import save_checkpoint

pytestmark = pytest.mark.usefixtures("no_gpu")


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, err

    return run


def test_each_stage_in_turn(run, tmp_path, calibration_images, images):
    save_checkpoint(small_swin(), model := tmp_path / "model.safetensors")
    bundle = tmp_path / "bundle"
    assert run("export", model, "-o", bundle, "--max-batch", 4, "--preprocess", "timm")[0] == 0
    assert run("calibrate", bundle, "--images", calibration_images)[0] == 0
    assert run("build", bundle, "--device", "cpu")[0] == 0

    status, report, _ = run("parity", bundle, "--images", images, "--precision", "fp32", "--json")
    assert (status, report["verdict"], report["images"], report["agreement"]) == (0, "pass", 40, 1)
    assert (report["top1"], report["reference_top1"]) == (None, None)
    assert 0 < report["logit_error"] < 1e-4
    status, text, _ = run("parity", bundle, "--images", images)
    assert status == 3
    assert "give 160 more" in text
    assert "simulated pass" in run("parity", bundle, "--images", images, "--precision", "fp16")[1]

    status, text, _ = run("bench", bundle, "--batch", "1,3", "--seconds", 0.01)
    assert status == 0
    assert all(
        words in text for words in ("images/s", "with copies", "no decoding, no HTTP", "cores")
    )
    assert "onnxruntime cpu fp32 *" in run("info", bundle)[1]
    assert run("build", bundle, "--print-command")[1].count("--stronglyTyped") == 3


def test_failed_parity_is_exit_1(run, deployed, images, monkeypatch):
    monkeypatch.setattr("vitforge.models.reference.source_model", lambda _: small_swin(seed=1))
    assert run("parity", deployed, "--images", images)[0] == 1
    assert run("predict", deployed, images)[0] == 2


def test_empty_image_folder_is_exit_2_and_leaves_no_engine(run, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    status, _, err = run(
        "deploy", "epvt_tiny", "--random-weights", "-o", tmp_path / "a", "--images", empty
    )
    assert (status, (tmp_path / "a").exists()) == (2, False)
    assert "holds no images" in err
    pipeline.export(small_swin(), tmp_path / "b")
    assert run("calibrate", tmp_path / "b", "--images", empty, "--json")[0] == 2
    assert run("build", tmp_path / "b", "--precision", "int8")[0] == 2
    assert not list((tmp_path / "b").rglob("*int8*"))


def test_every_report_on_random_weights_says_so(run, tmp_path, images):
    bundle = tmp_path / "bundle"
    for command in (
        ["export", "epvt_tiny", "--random-weights", "--size", 32, 32, "-o", bundle],
        ["parity", bundle, "--images", images],
        ["bench", bundle, "--batch", 1, "--seconds", 0.01],
        ["predict", bundle, images / "000.png"],
        ["info", bundle],
    ):
        status, out, err = run(*command)
        assert status == 0
        assert "random" in out + err
        assert run(*command, "--json")[1]["random_weights"] is True


def test_predict_reports_a_bad_image_and_answers_the_rest(run, deployed, images, tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    shutil.copy(images / "000.png", folder / "a [red]\x1b.png")
    (folder / "b.jpg").write_text("x")
    status, result, _ = run("predict", deployed, folder, "--top-k", 2, "--json")
    good, bad = result["predictions"]
    assert (status, len(good["indices"])) == (2, 2)
    assert "b.jpg is not an image" in bad["error"]
    assert "a [red]\\x1b.png" in run("predict", deployed, folder)[1]


def test_info_says_what_this_machine_can_run(run):
    places = {
        (p["backend"], p["device"]): p["can_run"] for p in run("info", "--json")[1]["backends"]
    }
    assert [place for place, can_run in places.items() if can_run] == [("onnxruntime", "cpu")]


def test_predict_imports_neither_torch_nor_onnx(deployed, images):
    script = (
        "import sys; from vitforge.cli import main; "
        "sys.exit(main() or bool({'torch', 'onnx'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script, "predict", deployed, images]).returncode == 0
    )

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch

import vitforge
from tests.support.miniatures import SIZE, scramble, small_epvt, small_swin, write_images
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.data.probes import make_probes
from vitforge.errors import InputError, WrongResultError
from vitforge.models import save_checkpoint

pytestmark = pytest.mark.usefixtures("no_gpu", "quick_timings")


def hashes(bundle):
    return {a.file: a.sha256 for a in open_bundle(bundle).manifest.artifacts}


def test_one_folder_is_split_and_each_engine_gets_its_true_status(images, tmp_path):
    summary = vitforge.deploy(small_epvt(), tmp_path / "b", images=write_images(tmp_path / "i", 48))
    rows = {row.engine: row for row in summary.engines if "rtx" not in row.engine}
    assert {name: row.status for name, row in rows.items()} == {
        "onnxruntime cpu fp32": "pass",
        "onnxruntime cpu int8": "inconclusive",
        "fp16.onnx": "simulated pass",
        "int8.onnx": "simulated inconclusive",
    }
    report = rows["onnxruntime cpu int8"].report
    assert (summary.calibration["int8"]["images"], report.images, report.more_images) == (
        12,
        36,
        164,
    )
    assert report.reference == "the live PyTorch module"
    assert (summary.default, summary.verdict) == ("onnxruntime cpu fp32", "pass")


def test_calibration_images_do_not_judge_int8(deployed, calibration_images):
    int8, fp32 = pipeline.parity(deployed, calibration_images).reports
    assert (int8.images, int8.calibration_images, int8.verdict) == (0, 24, "inconclusive")
    assert fp32.images == 24


class TestReuse:
    @pytest.fixture
    def again(self, tmp_path, calibration_images, images):
        self.bundle, self.model = tmp_path / "bundle", small_swin()
        self.images = shutil.copytree(calibration_images, tmp_path / "images")

        def deploy(**options):
            save_checkpoint(self.model, tmp_path / "m.safetensors")
            where = {"images": self.images, "eval": images, "device": "cpu", "max_batch": 4}
            vitforge.deploy(
                tmp_path / "m.safetensors", self.bundle, preprocess="timm", **where, **options
            )
            return hashes(self.bundle)

        self.before = deploy()
        return deploy

    def changed(self, after):
        return {file for file in after if after[file] != self.before.get(file)}

    def test_nothing_changed_means_nothing_runs(self, again, monkeypatch):
        times = {
            path: path.stat().st_mtime_ns
            for path in self.bundle.rglob("*.*")
            if path.name[0] != "."
        }
        monkeypatch.setattr("onnxruntime.InferenceSession", None)
        assert again() == self.before
        assert {path: path.stat().st_mtime_ns for path in times} == times

    def test_one_weight_voids_everything(self, again):
        with torch.no_grad():
            self.model.layers[0].blocks[0].mlp.fc1.weight[0, 0] += 0.5
        assert self.before.keys() - self.changed(again()) <= {
            "probes.safetensors",
            "calibration.int8.json",
        }
        manifest = open_bundle(self.bundle).manifest
        assert len(manifest.verdicts) == 2
        assert not {report.engine for report in manifest.verdicts} & set(self.before.values())

    def test_one_image_under_the_same_name_voids_int8_alone(self, again):
        write_images(self.images, 1, seed=9)
        assert self.changed(again()) == {
            "calibration.int8.json",
            "scales.int8.safetensors",
            "int8.onnx",
            "probes.int8.safetensors",
            "engines/onnxruntime-cpu-int8.onnx",
        }

    def test_another_crop_voids_calibration_and_verdicts(self, again):
        pipeline.export(self.model, self.bundle, max_batch=4, crop=0.8)
        assert not open_bundle(self.bundle).manifest.verdicts
        assert not (self.bundle / "int8.onnx").exists()
        assert "int8.onnx" in self.changed(again(crop=0.8))

    def test_damaged_files_are_made_again(self, again):
        for name in ("weights.safetensors", "fp16.onnx", "int8.onnx"):
            (self.bundle / name).write_bytes(b"")
        assert again() == self.before
        bundle = open_bundle(self.bundle)
        assert all(bundle.is_intact(artifact) for artifact in bundle.manifest.artifacts)


def test_server_finishes_a_bundle_without_torch(calibrated, images):
    script = (
        "import sys; sys.modules['torch'] = None; from vitforge.cli import main; sys.exit(main())"
    )
    arguments = ["deploy", calibrated, "--eval", images, "--device", "cpu", "--json"]
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    reports = [row["report"] for row in json.loads(run.stdout)["engines"]]
    assert {(r["precision"], r["reference"]) for r in reports} == {
        ("fp32", "fp32.onnx"),
        ("int8", "fp32.onnx"),
    }


def test_live_module_is_left_as_it_was(tmp_path):
    model = small_swin().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pipeline.export(model, tmp_path / "b")
    assert model.training
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_modified_timm_model_is_followed_or_refused(tmp_path):
    model = scramble(timm.create_model("pvt_v2_b0", num_classes=5))
    options = {"size": (64, 64), "preprocess": "timm"}
    model.stages[3].blocks[1].mlp.act = torch.nn.ReLU()
    pipeline.export(model, tmp_path / "late", **options)
    assert "backbone:/stride16" in open_bundle(tmp_path / "late").model.head_inputs

    model.stages[0].blocks[0].mlp.act = torch.nn.ReLU()
    with pytest.raises(WrongResultError, match="stage 1 differs"):
        pipeline.export(model, tmp_path / "early", **options)
    assert not (tmp_path / "early").exists()


def test_labels_numbered_from_1_are_not_a_pass(deployed, images, tmp_path):
    paths = sorted(images.iterdir())
    classifier = vitforge.load(deployed, precision="fp32")
    answers = [prediction.indices[0] for prediction in classifier.predict(paths)]

    def parity(shift):
        lines = (f"{p.name} {(a + shift) % 10}" for p, a in zip(paths, answers, strict=True))
        (tmp_path / "labels.txt").write_text("\n".join(lines))
        return pipeline.parity(
            deployed, images, labels=tmp_path / "labels.txt", precision="fp32"
        ).worst

    assert (parity(0).verdict, parity(0).top1) == ("pass", 1.0)
    assert parity(1).verdict == "inconclusive"
    assert "label mismatch" in parity(1).reason


def test_int8_without_images_is_refused_if_asked_for(images, tmp_path):
    with pytest.raises(InputError, match="--images"):
        vitforge.deploy(small_swin(), tmp_path / "b", eval=images, precisions=["int8"])


def test_images_a_second_counts_images_not_batches(deployed):
    for timings in pipeline.bench(deployed, batch=[4], seconds=0.01).timings.values():
        assert timings[0].images_per_second == pytest.approx(4 / (timings[0].p50_ms / 1000))


def test_normalisation_options_reach_the_graph(tmp_path):
    model, pixels = small_swin(), make_probes(SIZE, 2)
    pipeline.export(model, tmp_path / "b", mean=(0.0, 0.5, 1.0), std=(1.0, 0.5, 0.25))
    normalised = (pixels / 255 - [0.0, 0.5, 1.0]) / [1.0, 0.5, 0.25]
    expected = model(torch.from_numpy(normalised).float().permute(0, 3, 1, 2)).detach()
    np.testing.assert_allclose(vitforge.load(tmp_path / "b").logits(pixels), expected, atol=1e-4)

"""A bundle loses its settings, calibration and verdicts only to a change, and says so."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import vitforge
from tests.support.miniatures import (
    AWKWARD_NAMES,
    metadata_in,
    small_epvt,
    small_swin,
    write_images,
)
from tests.support.remedies import follow
from vitforge import pipeline
from vitforge.bundle import edit_bundle, open_bundle
from vitforge.cli import main
from vitforge.data.probes import make_probes
from vitforge.errors import InputError, UnavailableError
from vitforge.models import save_checkpoint
from vitforge.pipeline.portable_graphs import probe_stride
from vitforge.testing import assert_parity

pytestmark = pytest.mark.usefixtures("no_gpu", "quick_timings")

SETTINGS = {"classes": AWKWARD_NAMES, "mean": (0.1, 0.2, 0.3), "resize": 70, "max_batch": 3}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    save_checkpoint(small_swin(), file := tmp_path_factory.mktemp("model") / "m.safetensors")
    return file


@pytest.fixture
def deploy(checkpoint, calibration_images, images, tmp_path):
    def run(**options):
        where = {
            "images": calibration_images,
            "eval": images,
            "device": "cpu",
            "preprocess": "timm",
        }
        vitforge.deploy(checkpoint, tmp_path / "b", **where | options)
        return open_bundle(tmp_path / "b").manifest

    return run


@pytest.mark.parametrize("format_version", [1, 2])
def test_settings_that_are_left_out_stay(deploy, checkpoint, tmp_path, caplog, format_version):
    before = deploy(**SETTINGS, max_logit_error=0.004)
    if format_version == 1:
        stored = json.loads((file := tmp_path / "b" / "manifest.json").read_text())
        del stored["settings"]
        file.write_text(json.dumps(stored | {"format_version": 1}))
    pipeline.export(checkpoint, tmp_path / "b")
    after = deploy(preprocess=None)
    assert len(before.verdicts) == 2 and replace(after, settings=before.settings) == before
    assert "voids" not in caplog.text

    # Format 1's settings may have been the old checkpoint's, so new weights do not inherit them.
    pipeline.export(small_swin(seed=1), tmp_path / "b")
    assert (open_bundle(tmp_path / "b").model == before.model) == (format_version == 2)


def test_settings_outlive_retraining_but_not_another_architecture(deploy, tmp_path, caplog):
    before = deploy(**SETTINGS)
    pipeline.export(small_swin(seed=1), tmp_path / "b")
    assert open_bundle(tmp_path / "b").model == before.model
    assert "the weights voids the INT8 calibration and the verdicts of onnxruntime" in caplog.text
    pipeline.export(small_swin(seed=1), tmp_path / "b", crop=0.5)
    assert open_bundle(tmp_path / "b").model.preprocess.resize == (112, 112)
    for folder in ("b", "fresh"):
        pipeline.export(small_epvt(num_classes=4), tmp_path / folder)
    assert open_bundle(tmp_path / "b").model == open_bundle(tmp_path / "fresh").model


def test_new_names_or_batch_size_void_nothing_and_a_new_mean_says_so(
    deploy, checkpoint, tmp_path, caplog
):
    before = deploy()
    pipeline.export(checkpoint, tmp_path / "b", classes=AWKWARD_NAMES, max_batch=5)
    after = open_bundle(tmp_path / "b").manifest
    # The ONNX files hold the names, so their hashes change.
    assert [a.file for a in after.artifacts] == [a.file for a in before.artifacts]
    assert [replace(r, engine="") for r in after.verdicts] == [
        replace(r, engine="") for r in before.verdicts
    ]
    assert {r.engine for r in after.verdicts} == {engine.sha256 for engine in after.engines}
    assert after.model.classes.names == tuple(AWKWARD_NAMES) and "voids" not in caplog.text
    pipeline.export(checkpoint, tmp_path / "b", mean=(0.5, 0.5, 0.5))
    assert "The change to mean voids the INT8 calibration" in caplog.text


def test_equal_graphs_are_both_there_with_their_own_verdicts(deploy, tmp_path):
    manifest = deploy(max_logit_error=1e-6, device=None, precisions=["fp32", "fp16", "int8"])
    fp16, int8 = (manifest.find("graph", precision) for precision in ("fp16", "int8"))
    assert fp16.sha256 == int8.sha256
    assert all(map(open_bundle(tmp_path / "b").is_intact, manifest.artifacts))
    statuses = {row.engine: row.status for row in pipeline.info(tmp_path / "b").engines}
    assert statuses["fp16.onnx"] == "simulated pass"
    assert statuses["int8.onnx"] == "simulated inconclusive", "40 images are too few for INT8"
    old = {engine.sha256 for engine in manifest.engines if engine.precision == "int8"}
    engines = deploy(max_logit_error=1.0).engines
    assert old.isdisjoint(engine.sha256 for engine in engines if engine.precision == "int8")


@pytest.mark.parametrize("spelling", ["", "/."])
def test_one_folder_for_both_is_split(deploy, images, spelling):
    manifest = deploy(images=images, eval=f"{images}{spelling}")
    assert {(r.images, r.calibration_images) for r in manifest.verdicts} == {(30, 0)}


def test_a_copy_of_the_calibration_folder_is_refused_at_once(deploy, calibration_images, tmp_path):
    with pytest.raises(InputError, match="would also calibrate"):
        deploy(eval=shutil.copytree(calibration_images, tmp_path / "copy"))
    assert not (tmp_path / "b").exists()


def test_class_folders_name_a_model_that_has_no_names(deploy, tmp_path, checkpoint):
    names = [f"{letter} dog" for letter in "abcdefghij"]
    for seed, name in enumerate(reversed(names)):
        write_images(tmp_path / "val" / name, 1, seed=20 + seed)
    assert deploy(eval=tmp_path / "val", precisions=["fp32"]).model.classes.names == tuple(names)
    assert json.loads(metadata_in(tmp_path / "b" / "fp32.onnx")["labels"]) == names
    pipeline.export(checkpoint, tmp_path / "b")
    assert open_bundle(tmp_path / "b").model.classes.names == tuple(names)


def test_a_url_is_no_bundle_folder(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="cannot be a URL"):
        pipeline.export(checkpoint, "s3://bucket/x")
    assert not list(tmp_path.iterdir())


def test_a_failure_is_cleared_by_the_command_that_the_error_gives(deployed, images):
    with edit_bundle(deployed) as draft:
        passed = next(r for r in draft.manifest.verdicts if r.precision == "int8")
        draft.record(replace(passed, image_set="hard", verdict="fail"))
    pipeline.parity(deployed, images, precision="fp32", forget_failures=True)
    with pytest.raises(UnavailableError, match="int8: fail") as caught:
        vitforge.load(deployed, "int8")
    follow(caught.value, DIR=images)
    assert vitforge.load(deployed, "int8").engine.precision == "int8"


def test_an_upgrade_is_mended_by_the_command_that_the_error_gives(deployed, images, monkeypatch):
    with edit_bundle(deployed) as draft:
        int8 = draft.manifest.engines[-1]
        timings = (t for t in draft.manifest.timings if t.engine == int8.sha256)
        for timing in list(timings):
            draft.record(replace(timing, images_per_second=1e9))
    monkeypatch.setattr("onnxruntime.__version__", "9.9.9")
    with pytest.raises(UnavailableError, match=r"9\.9\.9") as caught:
        vitforge.load(deployed)
    assert follow(caught.value, DIR=images) == 0
    assert vitforge.load(deployed).engine.here.version == "9.9.9"


def test_assert_parity_does_not_pass_by_a_simulation_that_was_not_asked_for(deployed, images):
    with pytest.raises(AssertionError, match="No fp16 engine can run here"):
        assert_parity(deployed, images, precision="fp16")
    assert assert_parity(deployed, images, precision="fp16", simulate=True).verdict == "pass"


def test_a_full_temporary_folder_is_a_clear_error(deployed, images, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b", 0))  # noqa: SIM115
    with pytest.raises(UnavailableError, match="TMPDIR"):
        pipeline.parity(deployed, images)


@pytest.mark.parametrize(
    ("width", "size"), [(192, (224, 224)), (96, (800, 1344)), (128, (384, 384)), (32, (480, 224))]
)
def test_a_pyramids_probes_meet_every_channel_row_and_column(width, size):
    shapes = {str(n): (width << n, size[0] // (4 << n), size[1] // (4 << n)) for n in range(4)}
    marks = np.zeros(sum(map(np.prod, shapes.values())), bool)
    marks[:: probe_stride(shapes)] = True
    assert marks.sum() < 50_000
    for shape in shapes.values():
        seen, marks = marks[: np.prod(shape)].reshape(shape), marks[np.prod(shape) :]
        assert all(seen.any(axes).all() for axes in ((0, 1), (0, 2), (1, 2)))


def test_label_and_decoding_options_reach_the_images(checkpoint, tmp_path, capsys):
    (folder := tmp_path / "scans").mkdir()
    for number, pixels in enumerate(make_probes((64, 64), 3)):
        Image.fromarray(pixels[..., 0].astype(np.uint16) << 4).save(folder / f"{number}.png")
    (table := tmp_path / "labels.csv").write_text("file,fold,kind\n0.png,1,2\n1.png,1,3\n2.png,1,4")
    labelled = ["--labels", str(table), "--precision", "fp32", "--json"]
    deploy = [
        "deploy",
        str(checkpoint),
        "--preprocess=timm",
        "-o",
        str(tmp_path / "b"),
        "--eval",
        str(folder),
        *labelled,
    ]
    for options, named in (([], "--label-column"), (["--label-column", "kind"], "--bit-depth")):
        assert main(deploy + options) == 2
        assert named in capsys.readouterr().err
    assert main([*deploy, "--label-column", "kind", "--bit-depth", "12"]) == 3
    capsys.readouterr()
    main(["parity", str(tmp_path / "b"), "--images", str(folder), *labelled, "--label-column", "3"])
    assert json.loads(capsys.readouterr().out)["labelled_images"] == 3

import os
import shlex
import shutil
from dataclasses import replace

import pytest

import vitforge
from tests.support.miniatures import AWKWARD_NAMES, small_swin
from vitforge import pipeline
from vitforge.bundle import open_bundle
from vitforge.cli import main
from vitforge.errors import InputError
from vitforge.report.flips import flips_page
from vitforge.report.overview import _timings
from vitforge.report.wording import layer_shares
from vitforge.tasks.results import Flip, Score

pytestmark = pytest.mark.usefixtures("no_gpu")


def open_alone(page, file):
    """It loads nothing else, and fits a wide window and a narrow one."""
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(file.as_uri())
    assert fetched == [file.as_uri()]
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_deploys_report_has_the_choice_and_its_evidence(page, deployed):
    summary = pipeline.info(deployed)
    open_alone(page, deployed / "report.html")
    assert f"{summary.default}, and it passed" in page.inner_text("#choice")
    assert summary.reason in page.inner_text("#choice")
    text = page.text_content("body")
    for row in summary.engines:
        assert f"{row.report.logit_error:.2g}" in text and f"{row.timing.p99_ms:,.2f}" in text
    assert all(layer["name"] in text for layer in summary.calibration["int8"]["layers"])
    fp32, int8 = (dot.bounding_box() for dot in page.locator(".chart .dot").all())
    assert fp32["y"] < int8["y"]
    speeds = [row.timing.images_per_second for row in summary.engines]
    assert (fp32["x"] - int8["x"]) * (speeds[0] - speeds[1]) >= 0


def test_report_follows_the_bundle_and_names_no_outside_path(page, deployed, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    pipeline.build(deployed, backend="tensorrt-rtx", precision="fp16")
    open_alone(page, deployed / "report.html")
    assert "tensorrt-rtx cuda fp16" in page.inner_text("#unrun")
    pipeline.export(small_swin(seed=1), deployed, max_batch=10)
    text = (deployed / "report.html").read_text()
    assert "has not passed parity" in text and "cpu int8" not in text
    assert tmp_path.name not in text


def test_reports_commands_run(page, deployed, images, calibration_images, monkeypatch):
    monkeypatch.setattr("vitforge.verify.benchmark._for", lambda timer, _: iter([timer()]))
    monkeypatch.chdir(deployed.parent)
    os.symlink(images, "EVAL_DIR")
    os.symlink(calibration_images, "CALIBRATION_DIR")
    graph = (deployed / "int8.onnx").read_bytes()
    open_alone(page, pipeline.report(deployed))
    commands = [shlex.split(line)[1:] for line in page.inner_text("#commands").splitlines()]
    statuses = {command[0]: main(command) for command in commands}
    assert statuses == {"calibrate": 0, "build": 0, "parity": 3, "bench": 0, "report": 0}
    assert (deployed / "int8.onnx").read_bytes() == graph


def test_flips_show_both_answers_as_text(page, named_original, images, tmp_path, monkeypatch):
    bundle = shutil.copytree(named_original, tmp_path / "bundle")
    (folder := tmp_path / "set").mkdir()
    names = [f"<img src=x onerror=alert({n})>.png" for n in range(8)]
    for name, path in zip(names, sorted(images.iterdir()), strict=False):
        shutil.copy(path, folder / name)
    ours = vitforge.load(bundle).predict([folder / names[0]])[0]
    reference = small_swin()
    reference.head.fc.bias.data[other := (ours.indices[0] + 1) % 10] += 50
    monkeypatch.setattr("vitforge.models.reference.source_model", lambda _: reference)
    result = pipeline.parity(bundle, folder, show_flips=tmp_path / "flips.html")

    open_alone(page, tmp_path / "flips.html")
    assert page.locator("figure").count() == result.worst.flips > 0
    card = page.locator("figure", has_text=names[0])
    assert card.locator("td").all_inner_texts() == [
        *(AWKWARD_NAMES[other], "100.0%", card.locator("td").nth(2).inner_text()),
        *(ours.labels[0], "0.0%", f"{ours.probabilities[0]:.1%}"),
    ]
    assert card.locator("img").evaluate("image => image.naturalWidth") == 56


def test_pages_overwrite_only_pages_and_flips_stay_out_of_the_bundle(deployed, images, tmp_path):
    with pytest.raises(InputError, match="outside"):
        pipeline.parity(deployed, images, show_flips=deployed / "engines" / "flips.html")
    (mine := tmp_path / "mine.html").write_text("mine")
    assert main(["report", str(deployed), "-o", str(mine)]) == 2
    assert main(["parity", str(deployed), "--images", str(images), "--show-flips", str(mine)]) == 2
    assert mine.read_text() == "mine"


def test_report_states_each_rows_evidence_and_the_whole_gate(page, deployed):
    open_alone(page, pipeline.report(deployed))
    rows = [row for row in pipeline.info(deployed).engines if row.report]
    assert page.locator(".evidence").all_inner_texts() == [
        f"Judged on {row.report.images} images against {row.report.reference}." for row in rows
    ]
    assert "drop in top-1 of at most 0.5 point; and at least 200" in page.inner_text("#gates")
    assert "resize" in page.inner_text("#assumptions")


def test_one_machines_bars_share_a_scale_and_float_layers_add_no_error(deployed):
    bundle = open_bundle(deployed)
    timings = [
        replace(t, target=replace(t.target, version=str(t.batch))) for t in bundle.manifest.timings
    ]
    bundle.manifest = replace(bundle.manifest, timings=tuple(timings))
    assert list(_timings(bundle)) == [timings[0].machine]
    layers = [
        {"name": name, "logit_error": error, "multiply_adds": 1, "quantised": name != "float"}
        for name, error in (("float", 9), ("small", 3), ("large", 4))
    ]
    shares = [(layer.name, layer.error_share) for layer in layer_shares(layers)]
    assert shares == [("large", 0.64), ("small", 0.36), ("float", 0)]


def test_tied_flips_are_marked(page, deployed, images):
    bundle, scores = open_bundle(deployed), [Score("cat", 0.5, 0.49), Score("dog", 0.5, 0.51)]
    report = replace(bundle.manifest.verdicts[0], flips=1, tied_flips=1)
    flips = [Flip(images / "000.png", 0, scores, is_tied=tied) for tied in (False, True)]
    page.set_content(flips_page(bundle.model, [report], {report.name: flips}, images))
    assert ["not counted" in x for x in page.locator("figure").all_inner_texts()] == [False, True]
    assert "Changed images: 1." in page.inner_text("body")


def test_a_flips_path_that_cannot_be_written_is_refused_first(deployed, tmp_path):
    (tmp_path / "link.html").symlink_to(tmp_path / "absent" / "flips.html")
    (tmp_path / "file").touch()
    for name in ("link.html", "file/flips.html"):
        with pytest.raises(InputError, match="cannot be written"):
            pipeline.parity(deployed, tmp_path / "no images", show_flips=tmp_path / name)

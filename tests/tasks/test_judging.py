"""Each task through `parity`, its tables, its pages and `assert_parity`."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vitforge
from tests.report.test_pages import open_alone
from vitforge import pipeline
from vitforge.cli import main
from vitforge.errors import InputError
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.testing import assert_parity

pytestmark = pytest.mark.usefixtures("no_gpu")

FIGURE = {
    "multilabel": "mAP",
    "binary": "mAP",
    "regression": "MAE",
    "segmentation": "mIoU",
    "embedding": "cosine similarity",
}


def labels_for(bundle, images, place):
    """The bundle's own answers, as labels."""
    paths = sorted(images.iterdir())
    with vitforge.load(bundle) as model:
        results = dict(zip((path.name for path in paths), model.predict(paths), strict=True))
    if bundle.name == "embedding":
        return None
    if bundle.name == "segmentation":
        place.mkdir()
        for name, result in results.items():
            Image.fromarray(result.mask).save(place / name)
    elif bundle.name == "regression":
        place.write_text(json.dumps({n: (r.values + 1).tolist() for n, r in results.items()}))
    else:
        scores = np.array([result.probabilities for result in results.values()])
        flags = (scores > np.median(scores, axis=0)).astype(int).tolist()
        place.write_text(json.dumps(dict(zip(results, flags, strict=True))))
    return place


@pytest.mark.parametrize("task", FIGURE)
def test_each_tasks_figure_is_reported(bundle_for, images, tmp_path, capsys, task):
    bundle = shutil.copytree(bundle_for(task), tmp_path / task)
    labels = labels_for(bundle, images, tmp_path / "labels")
    (report,) = assert_parity(bundle, images, labels=labels).reports
    assert report.figures[FIGURE[task]] == pytest.approx(1, abs=1e-3)
    command = ["parity", str(bundle), "--images", str(images), "--junit", str(tmp_path / "j.xml")]
    assert main(command + ["--labels", str(labels)] * bool(labels)) == 0
    page = pipeline.report(bundle).read_text()
    for text in (capsys.readouterr().out, (tmp_path / "j.xml").read_text(), page):
        assert FIGURE[task] in text and "top-1" not in text
        assert f"on 40 images against {report.reference}" in text


def test_a_baseline_holds_map(bundle_for, images, tmp_path):
    bundle = shutil.copytree(bundle_for("multilabel"), tmp_path / "multilabel")
    labels = labels_for(bundle, images, tmp_path / "labels")
    (report,) = pipeline.parity(bundle, images, labels=labels).reports
    for before, verdict in ((1.0, "pass"), (1.1, "fail")):
        old = {"precision": "fp32", "image_set": report.image_set, "top1": None}
        (file := tmp_path / "old.json").write_text(
            json.dumps({"reports": [old | {"figures": {"mAP": before}}]})
        )
        assert pipeline.parity(bundle, images, labels=labels, baseline=file).verdict == verdict
    with pytest.raises(InputError, match="no top-1"):
        pipeline.parity(bundle, images, labels=labels, min_top1=0.5)


@pytest.mark.parametrize("task", ["multilabel", "regression", "segmentation"])
def test_a_wrong_engine_fails_and_its_flips_are_shown(
    page, bundle_for, images, tmp_path, monkeypatch, task
):
    bundle = shutil.copytree(bundle_for(task), tmp_path / task)
    assert_parity(bundle, images)
    real = EngineUnderTest.run

    def shifted(subject, batch, crowded=False):
        outputs = real(subject, batch)
        return outputs | {"logits": np.roll(outputs["logits"], 1, axis=-1)}

    monkeypatch.setattr(EngineUnderTest, "run", shifted)
    with pytest.raises(AssertionError, match="fail"):
        assert_parity(bundle, images, show_flips=tmp_path / "flips.html")
    open_alone(page, tmp_path / "flips.html")
    card = page.locator("figure").first
    assert card.locator("img").count() == (3 if task == "segmentation" else 1)
    assert card.locator("td b").count() == 0 < card.locator("td").count()

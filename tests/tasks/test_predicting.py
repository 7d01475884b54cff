"""Each task's answers, in Python, on stdout and in a job's files."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import vitforge
from tests.support.jobs import read_rows
from tests.support.miniatures import small_swin, torch_logits
from tests.tasks.conftest import NAMES
from vitforge.cli import main
from vitforge.errors import InputError


@pytest.fixture
def photos(images, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name in ("000.png", "001.png", "002.png"):
        shutil.copy(images / name, folder)
    return folder


def seen(classifier, paths):
    return np.stack([classifier.preprocess(path) for path in paths])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_answers_are_pytorchs(bundle_for, photos, count):
    paths = sorted(photos.iterdir())[:count]
    for task, width in (("multilabel", 3), ("binary", 1), ("regression", 3)):
        with vitforge.load(bundle_for(task)) as model:
            logits = torch_logits(small_swin(num_classes=width), seen(model, paths))
            results = model.predict(paths)
        if task == "regression":
            assert np.allclose([r.values for r in results], logits, atol=1e-5)
            assert results[0].labels == NAMES and not results[0].probabilities
        else:
            sigmoids = torch.from_numpy(logits).sigmoid()
            assert np.allclose([r.probabilities for r in results], sigmoids, atol=1e-5)
            for result, row in zip(results, logits, strict=True):
                assert result.positives == [result.labels[n] for n in np.flatnonzero(row > 0)]


def test_top_k_ranks_only_classes(bundle_for, photos):
    with vitforge.load(bundle_for("multilabel")) as model:
        every, best = (model.predict([photos / "000.png"], k)[0] for k in (None, 2))
    assert best.probabilities == sorted(every.probabilities, reverse=True)[:2]
    with pytest.raises(InputError, match="regression"):
        vitforge.load(bundle_for("regression")).predict([photos / "000.png"], 2)


@pytest.mark.parametrize("task", ["multilabel", "regression", "embedding", "tensors"])
def test_every_format_holds_the_same_numbers(bundle_for, photos, tmp_path, capsys, task):
    (photos / "bad.png").write_text("bad")
    with vitforge.load(bundle_for(task)) as model:
        right = model.predict([photos / "001.png"])[0]

    def numbers(row):
        arrays = (row.get("outputs") or {}).values() or [row.get("probabilities") or row["values"]]
        return np.concatenate([np.ravel(each) for each in arrays])

    expected = pytest.approx(numbers(vars(right)), abs=1e-4)
    for suffix in ("jsonl", "csv", "parquet"):
        for resumed in (0, 4):
            result = vitforge.predict(bundle_for(task), photos, tmp_path / f"out.{suffix}")
            assert (result.images, result.bad_images, result.resumed) == (4, 1, resumed)
    assert numbers(read_rows(tmp_path / "out.jsonl")[1]) == expected
    assert numbers(parquet.read_table(tmp_path / "out.parquet").to_pylist()[1]) == expected
    with (tmp_path / "out.csv").open() as file:
        header, _, row, _, bad = csv.reader(file)
    assert len(header) == len(row) == len(bad) and bad[-1] == "image"
    assert np.float32(row[1 + (task == "multilabel") : -2]) == expected
    assert not right.labels or header[-5:-2] == ["cat", "'=dog", "<b>eel"]

    command = ["predict", str(bundle_for(task)), str(photos / "001.png")]
    assert main([*command, "--json"]) == 0
    assert numbers(json.loads(capsys.readouterr().out)["predictions"][0]) == expected
    assert main(command) == 0
    assert {"embedding": "[64]", "tensors": "logits ["}.get(task, "=dog") in capsys.readouterr().out
    assert main([*command, "--overlay", "-o", str(tmp_path / "more.jsonl")]) == 2


def test_large_tensors_go_to_files(bundle_for, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vitforge.service.answers.MAX_VALUES_PER_ROW", 10)
    vitforge.predict(bundle_for("tensors"), photos, tmp_path / "out.jsonl")
    with vitforge.load(bundle_for("tensors")) as model:
        right = model.outputs(seen(model, [photos / "001.png"]))
    with np.load(tmp_path / read_rows(tmp_path / "out.jsonl")[1]["arrays"]) as saved:
        assert list(saved) == list(right)
        assert all(np.allclose(saved[name], right[name][0], atol=1e-4) for name in right)


def test_mask_has_the_upright_pictures_size(bundle_for, photos, tmp_path):
    picture = Image.open(photos / "000.png").resize((200, 120))
    (exif := Image.Exif())[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    with vitforge.load(bundle_for("segmentation")) as model:
        plain, turned = model.predict([picture, tmp_path / "turned.png"])
    assert plain.mask.shape == (120, 200) and (plain.mask == turned.mask).mean() > 0.999
    assert (plain.mask[:, :40] == 255).all() and (plain.mask[20:100, 60:140] < 32).all()
    assert plain.shares == [(plain.mask == index).mean() for index in plain.indices]


def test_large_outputs_make_small_batches(bundle_for, images, monkeypatch):
    monkeypatch.setattr("vitforge.outputs.BATCH_OUTPUT_BYTES", 1)
    with vitforge.load(bundle_for("segmentation")) as model:
        replica, sizes = model.replicas[0], []
        run = replica.run
        replica.run = lambda batch, crowded: sizes.append(len(batch)) or run(batch, crowded)
        model.predict(sorted(images.iterdir()))
    assert sizes == [1] * 40


def test_masks_are_palette_pngs_and_the_job_resumes(bundle_for, photos):
    bundle, out = bundle_for("segmentation"), photos / "masks"
    (photos / "deep").mkdir()
    Image.open(photos / "000.png").resize((90, 50)).save(photos / "deep" / "000.png")
    Image.open(photos / "002.png").save(photos / "001.jpg")
    assert vitforge.predict(bundle, photos, out).images == 5
    rows = read_rows(out / "index.jsonl")
    assert [r["mask"] for r in rows] == [
        "000.png",
        "001.png",
        "001_png.png",
        "002.png",
        "deep/000.png",
    ]
    with vitforge.load(bundle) as model:
        for row, right in zip(rows, model.predict([row["path"] for row in rows]), strict=True):
            saved = Image.open(out / row["mask"])
            assert saved.mode == "P" and (np.asarray(saved) == right.mask).mean() > 0.999

    (out / "002.png").unlink()
    (out / "new.png").write_text("the user's own")
    shutil.copy(photos / "000.png", photos / "new.png")
    again = vitforge.predict(bundle, photos, out)
    assert (again.images, again.resumed) == (6, 4)  # the masks are not taken for inputs
    assert (out / "002.png").exists() and (out / "new.png").read_text() == "the user's own"
    assert main(["predict", str(bundle), str(photos), "-o", str(out), "--overlay"]) == 0
    for row in read_rows(out / "index.jsonl"):
        assert Image.open(out / row["overlay"]).size == Image.open(row["path"]).size
    assert vitforge.predict(bundle, photos, out, overlay=True).resumed == 6


def test_masks_never_replace_the_users_files(bundle_for, photos, tmp_path):
    before = (photos / "000.png").read_bytes()
    for output in (photos, photos / "000.png", tmp_path / "mask.png"):
        with pytest.raises(InputError, match="folder"):
            vitforge.predict(bundle_for("segmentation"), photos, output)
    assert (photos / "000.png").read_bytes() == before


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_rows_name_their_masks(bundle_for, photos, tmp_path, suffix):
    vitforge.predict(bundle_for("segmentation"), photos, out := tmp_path / f"out.{suffix}")
    if suffix == "csv":
        rows = list(csv.DictReader(out.read_text().splitlines()))
    else:
        rows = parquet.read_table(out).to_pylist()
    assert (
        rows[0]["mask"] == f"out.{suffix}.masks/000.png" and (tmp_path / rows[0]["mask"]).exists()
    )

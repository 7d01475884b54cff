"""A recipe is never guessed, and a transform or saved outputs prove it from file to answer."""

import csv
import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import vitforge
from tests.models.loading.checkpoints import read_as_stated, timm_swin, transformers_swin
from tests.support.miniatures import relative_error, small_swin
from tests.support.transforms import TRANSFORMS, T, pillow
from vitforge import pipeline
from vitforge.bundle import open_bundle, references
from vitforge.cli import main
from vitforge.data.probes import make_probes
from vitforge.data.saved_outputs import read_saved_outputs
from vitforge.data.transforms import apply_transform
from vitforge.errors import InputError, UnavailableError, WrongResultError
from vitforge.models import save_checkpoint

pytestmark = pytest.mark.usefixtures("no_gpu", "quick_timings")

FP32 = {"precisions": ["fp32"], "device": "cpu"}
SQUASH = TRANSFORMS["squash"][0]


@pytest.fixture(scope="module")
def model():
    bare = small_swin(depths=(1,), heads=(2,))
    del bare.hparams
    return bare


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    save_checkpoint(model, file := tmp_path_factory.mktemp("model") / "m.safetensors")
    return file


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(34):
        (pixels,) = make_probes(tuple(random.integers(70, 170, 2).tolist()), 1, number)
        Image.fromarray(pixels).save(folder / f"photo {number}.jpg")
    return folder


@pytest.fixture(scope="module")
def squashing_original(checkpoint, tmp_path_factory):
    return pipeline.export(checkpoint, tmp_path_factory.mktemp("b"), preprocess="squash").bundle


@pytest.fixture
def squashing(squashing_original, tmp_path):
    return shutil.copytree(squashing_original, tmp_path / "squashing")


def their_logits(model, transform, photos):
    paths = sorted(photos.iterdir())
    inputs = np.stack([apply_transform(transform, Image.open(path)) for path in paths])
    with torch.no_grad():
        return [path.name for path in paths], model(torch.from_numpy(inputs))


def write_csv(file, rows, **dialect):
    with file.open("w", newline="") as stream:
        csv.writer(stream, **dialect).writerows(rows)
    return file


def as_csv(file, names, values, digits=".9g"):
    rows = (
        [n, *(format(x, digits) for x in v)] for n, v in zip(names, values.tolist(), strict=True)
    )
    return write_csv(file, rows)


def our_logits(bundle, photos):
    with vitforge.load(bundle, "fp32") as loaded:
        return loaded.logits(np.stack([loaded.preprocess(p) for p in sorted(photos.iterdir())]))


@pytest.mark.parametrize("options", [{}, {"mean": 0.5, "std": 0.5}, {"resize": 64}])
def test_an_unstated_recipe_stops_everything(model, checkpoint, photos, tmp_path, options):
    for given in model, checkpoint:
        with pytest.raises(InputError, match=r"(?s)--expect.*transform=.*--preprocess"):
            vitforge.deploy(given, tmp_path / "b", images=photos, **options)
    assert not (tmp_path / "b").exists()


def test_a_live_modules_pretrained_cfg_counts_only_with_its_stock_head():
    tuned = timm_swin()
    tuned.pretrained_cfg = tuned.pretrained_cfg | {"crop_pct": 0.8}
    for module in tuned, transformers_swin():
        with pytest.raises(InputError, match="Nothing states"):
            read_as_stated(module)
    assert read_as_stated(tuned, preprocess="timm").spec.preprocess.resize == (280, 280)
    assert read_as_stated(timm_swin(num_classes=1000)).spec.preprocess.resize == (248, 248)


def test_a_live_modules_processor_counts_only_for_the_model_it_was_saved_with(tmp_path):
    (base := transformers_swin()).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"size": 224, "image_mean": 0.3}')
    assert read_as_stated(type(base).from_pretrained(tmp_path)).spec.preprocess.mean == (0.3,) * 3
    tuned = type(base).from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    with pytest.raises(InputError, match="Nothing states"):
        read_as_stated(tuned)


def test_a_transform_is_followed_judged_and_kept(model, checkpoint, photos, tmp_path):
    transform = TRANSFORMS["opencv letterbox"][0]
    vitforge.deploy(model, bundle := tmp_path / "b", eval=photos, transform=transform, **FP32)
    before = open_bundle(bundle).manifest
    (report,) = before.verdicts
    assert (report.verdict, report.reference) == ("pass", references.MODULE_AND_TRANSFORM)
    expected = their_logits(model, transform, photos)[1].numpy()
    assert relative_error(our_logits(bundle, photos), expected) < 1e-5
    pipeline.export(checkpoint, bundle)
    assert open_bundle(bundle).manifest == before
    pipeline.export(checkpoint, bundle, transform=pillow(T.Resize((64, 96))))
    recipe = open_bundle(bundle).model.preprocess
    assert (recipe.size, recipe.fit, recipe.resizer) == ((64, 96), "squash", None)


def test_a_step_that_only_real_files_meet_fails_parity(model, photos, tmp_path):
    odd = Image.open(photos / "photo 3.jpg").size

    def transform(image):
        return SQUASH(image.rotate(180) if image.size == odd else image)

    summary = vitforge.deploy(model, tmp_path / "b", eval=photos, transform=transform, **FP32)
    assert summary.verdict == "fail"


@pytest.mark.parametrize(
    "name",
    [
        *("squash", "timm", "torchvision", "squash then crop", "ImageOps.pad", "pad first"),
        *("opencv crop", "opencv letterbox", "yolo", "grey", "v2 bilinear antialias=True"),
    ],
)
def test_the_recipe_is_found_from_saved_outputs(model, photos, tmp_path, name):
    transform, options = TRANSFORMS[name]
    file = as_csv(tmp_path / "out.csv", *their_logits(model, transform, photos))
    hints = {"resize": options["resize"]} if name == "squash then crop" else {}
    found = read_as_stated(model, expect=file, expect_folders=[photos], **hints).spec.preprocess
    wanted = read_as_stated(model, **options).spec.preprocess
    assert all(np.array_equal(found(path), wanted(path)) for path in photos.iterdir())


def test_deploy_searches_once_and_replaces_a_kept_recipe(
    model, checkpoint, photos, squashing, tmp_path, caplog
):
    names, logits = their_logits(model, TRANSFORMS["opencv squash"][0], photos)
    file = as_csv(tmp_path / "out.csv", names, logits.softmax(1), ".6f")
    arguments = ["deploy", checkpoint, "-o", squashing, "--eval", photos, "--precision", "fp32"]
    assert main([*map(str, arguments), "--expect", str(file)]) == 0
    assert caplog.text.count("Searching") == 1
    assert open_bundle(squashing).manifest.verdicts[0].reference == references.SAVED_OUTPUTS
    pipeline.export(checkpoint, squashing)
    assert relative_error(our_logits(squashing, photos), logits.numpy()) < 1e-5


def test_a_wrong_recipe_fails(model, checkpoint, photos, squashing, tmp_path, capsys):
    names, logits = their_logits(model, TRANSFORMS["opencv squash"][0], photos)
    file = as_csv(tmp_path / "out.csv", names, logits)
    for arguments, named in (
        (["parity", squashing, "--images", photos], "out.csv"),
        (["deploy", squashing, "--eval", photos, "--precision", "fp32"], "out.csv"),
        (
            [
                "deploy",
                checkpoint,
                "-o",
                tmp_path / "b",
                "--eval",
                photos,
                "--preprocess",
                "squash",
            ],
            "--resizer opencv",
        ),
    ):
        assert main([*map(str, arguments), "--expect", str(file), "--json"]) == 1
        assert named in capsys.readouterr().out
    assert not (tmp_path / "b").exists()


def test_another_models_outputs_fit_no_recipe(model, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vitforge.data.output_recipe._BUDGET", 40)
    file = as_csv(tmp_path / "out.csv", *their_logits(small_swin(seed=1), SQUASH, photos))
    with pytest.raises(WrongResultError, match="No recipe gives"):
        read_as_stated(model, expect=file, expect_folders=[photos])


def test_usual_recipes_are_found_when_the_search_is_misled(model, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vitforge.data.output_recipe._BUDGET", 1)
    file = as_csv(tmp_path / "out.csv", *their_logits(model, TRANSFORMS["opencv crop"][0], photos))
    found = read_as_stated(model, expect=file, expect_folders=[photos]).spec.preprocess
    assert (found.resize, found.resizer, found.interpolation) == ((64, 64), "opencv", "bicubic")


def test_square_pictures_do_not_settle_a_recipe(model, tmp_path):
    (folder := tmp_path / "squares").mkdir()
    for number, pixels in enumerate(make_probes((90, 90), 4)):
        Image.fromarray(pixels).save(folder / f"{number}.png")
    file = as_csv(tmp_path / "out.csv", *their_logits(model, SQUASH, folder))
    with pytest.raises(InputError, match="more than one recipe"):
        read_as_stated(model, expect=file, expect_folders=[folder])


def saved_forms(folder, names, logits):
    pairs, headings = list(zip(names, logits.tolist(), strict=True)), list("abcdefghij")
    yield as_csv(folder / "probabilities.csv", names, logits.softmax(1), ".4f")
    yield as_csv(folder / "sigmoids.csv", names, logits.sigmoid(), ".5g")
    yield as_csv(folder / "logarithms.csv", names, logits.log_softmax(1))
    yield as_csv(folder / "unit.csv", names, torch.nn.functional.normalize(logits))
    rows = [[n, f"val/{name}", 3, *row] for n, (name, row) in enumerate(pairs)]
    yield write_csv(folder / "pandas.csv", [["", "path", "label", *headings], *rows])
    rows = [[name, *(str(x).replace(".", ",") for x in row)] for name, row in pairs]
    yield write_csv(folder / "german.csv", [["Bild", *headings], *rows], delimiter=";")
    lines = (json.dumps({"image": name, "top": 0.5, "scores": row}) for name, row in pairs)
    (folder / "lines.jsonl").write_text("\n".join(lines))
    np.savez(folder / "arrays.npz", files=names, labels=np.arange(len(names)), logits=logits)
    np.savez(folder / "keyed.npz", **dict(pairs))
    yield from (folder / name for name in ("lines.jsonl", "arrays.npz", "keyed.npz"))


@pytest.mark.parametrize(("name", "verdict"), [("squash", "pass"), ("opencv squash", "fail")])
def test_each_form_of_file_can_pass_and_fail(model, photos, squashing, tmp_path, name, verdict):
    for file in saved_forms(tmp_path, *their_logits(model, TRANSFORMS[name][0], photos)):
        assert pipeline.parity(squashing, photos, expect=file, device="cpu").verdict == verdict, (
            file
        )


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("photo 1.jpg,3\nphoto 2.jpg,4", "not just the top classes"),
        ("photo 1.jpg" + ",0" * 9 + ",1", "no fractional values"),
        ("other.jpg" + ",0.5" * 10, "names no image"),
        ("photo 1.jpg" + ",0.5" * 10 + "\nphoto 2.jpg" + ",0.5" * 9, "line 2"),
        ("photo 1.jpg" + ",0.5" * 9 + ",nan", "NaN or infinity for photo 1"),
    ],
)
def test_a_file_that_proves_nothing_is_refused(photos, squashing, tmp_path, text, named):
    (file := tmp_path / "out.csv").write_text(text)
    with pytest.raises(InputError, match=named):
        pipeline.parity(squashing, photos, expect=file)
    assert not open_bundle(squashing).manifest.verdicts


def test_indexed_columns_may_be_in_any_order(photos, tmp_path):
    name = min(photos.iterdir()).name
    (file := tmp_path / "out.csv").write_text(f"logit_2,image,logit_0,logit_1\n2.5,{name},0.5,1.5")
    assert read_saved_outputs(file, [photos]).tables["logit"].tolist() == [[0.5, 1.5, 2.5]]


def test_several_outputs_are_read_by_name(model, photos, tmp_path):
    paths = sorted(photos.iterdir())[:6]
    with torch.no_grad():
        (maps,) = model.pyramid(torch.stack([SQUASH(Image.open(path)) for path in paths]))
    np.savez(file := tmp_path / "maps.npz", images=list(map(str, paths)), stride4=maps)
    assert read_as_stated(model, expect=file, output="pyramid").spec.preprocess.fit == "squash"


def test_a_bundle_that_needs_opencv_says_so_when_it_is_loaded(model, tmp_path, monkeypatch):
    pipeline.export(model, tmp_path, preprocess="squash", resizer="opencv")
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(UnavailableError, match=r"\[opencv\]"):
        vitforge.load(tmp_path)


SCRIPT = """
import torchvision.transforms as T
from torch import nn

from tests.models.loading.checkpoints import timm_swin
from tests.support.miniatures import scramble


def build():
    backbone = timm_swin(num_classes=0, in_chans=1, depths=[1], num_heads=[1], img_size=56)
    head = scramble(nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 1)))
    steps = [T.Resize(64), T.CenterCrop(56), T.Grayscale(), T.ToTensor(), T.Normalize(0.5, 0.5)]
    return nn.Sequential(backbone, head), T.Compose(steps)


def module():
    return build()[0]
"""


def test_a_grey_model_with_its_own_head_by_transform_and_by_outputs(photos, tmp_path):
    (script := tmp_path / "net.py").write_text(SCRIPT)
    module, transform = runpy.run_path(script)["build"]()
    paths = sorted(photos.iterdir())
    with torch.no_grad():
        values = module(torch.stack([transform(Image.open(path)) for path in paths]))
    file = as_csv(tmp_path / "out.csv", [path.name for path in paths], values.sigmoid())
    for name, options, reference in (
        ("build", {}, references.MODULE_AND_TRANSFORM),
        ("module", {"expect": file}, references.SAVED_OUTPUTS),
    ):
        vitforge.deploy(
            f"{script}:{name}", tmp_path / name, eval=photos, task="multilabel", **FP32 | options
        )
        (report,) = open_bundle(tmp_path / name).manifest.verdicts
        assert (report.verdict, report.reference) == ("pass", reference)
        with vitforge.load(tmp_path / name) as loaded:
            ours = loaded.outputs(np.stack([loaded.preprocess(path) for path in paths]))
        assert relative_error(ours["logits"], values.numpy()) < 1e-5

"""Each task through the server and its front page."""

import base64
import io
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import vitforge
from tests.support.serving import multipart, running
from tests.tasks.conftest import NAMES
from vitforge import pipeline

TASKS = ("segmentation", "multilabel", "regression", "embedding", "tensors")


@pytest.fixture(scope="module")
def models(bundle_for, named_original):
    bundles = {task: bundle_for(task) for task in TASKS} | {"pets": named_original}
    with ExitStack() as held:
        yield {name: held.enter_context(vitforge.load(path)) for name, path in bundles.items()}


@pytest.fixture
def client(models):
    with running(models) as client:
        yield client


@pytest.fixture
def file(images):
    return (images / "000.png").read_bytes()


def test_predict_serves_every_task(client, models, file):
    for name, model in models.items():
        reply = client(f"/v1/models/{name}/predict", *multipart([("a", file), ("b", file)])).body
        (right,), (_, answer) = model.predict([file]), reply["predictions"]
        assert reply["task"] == model.task.name
        if name == "segmentation":
            mask = Image.open(io.BytesIO(base64.b64decode(answer["mask"])))
            assert mask.size == (answer["width"], answer["height"]) == (72, 64)
            assert (np.asarray(mask) == right.mask).mean() > 0.999
        elif name == "tensors":
            assert all(
                np.allclose(answer["outputs"][n], x, atol=1e-4) for n, x in right.outputs.items()
            )
        else:
            field = "probabilities" if right.probabilities else "values"
            assert np.allclose(answer[field], getattr(right, field), atol=1e-5)
        assert client(f"/v1/models/{name}/predict", b"text").status == 400
    assert client.metric("vitforge_queued_bytes") == 0


def test_a_mask_can_come_as_a_plain_png(client, file):
    url, accept = "/v1/models/segmentation/predict", {"Accept": "image/png"}
    assert Image.open(io.BytesIO(client(url, file, accept).body)).mode == "P"
    body, headers = multipart([("a", file), ("b", file)])
    assert client(url, body, headers | accept).status == 400


def test_masks_are_charged_to_the_queue(models):
    noise = np.random.default_rng(0).integers(0, 2, (900, 900), bool)
    Image.fromarray(noise).save(picture := io.BytesIO(), "PNG")
    with running({"m": models["segmentation"]}, max_queued_bytes=300_000) as client:
        assert client("/v1/models/m/predict", picture.getvalue()).status == 200
        assert client("/v1/models/m/predict?overlay=true", picture.getvalue()).status == 413


def test_classify_ranks_sigmoids_and_refuses_other_tasks(client, models, file):
    (ranked,) = client("/v1/models/multilabel/classify", file).body["predictions"]
    right = sorted(models["multilabel"].predict([file])[0].probabilities, reverse=True)
    assert [each["probability"] for each in ranked] == pytest.approx(right, abs=1e-5)
    reply = client("/v1/models/regression/classify", file)
    assert reply.status == 400 and "/predict" in reply.body["error"]


def test_parity_judges_a_served_segmenter(client, bundle_for, images):
    assert pipeline.parity(bundle_for("segmentation"), images, url=client.url).verdict == "pass"


def test_page_shows_each_task_and_names_its_model(page, client, models, images, file):
    page.goto(client.url)
    for task in TASKS:
        page.select_option("#model", task)
        page.set_input_files("#files", images / "000.png")
        card, (right,) = page.locator("article").first, models[task].predict([file])
        expect(card.locator(".about")).to_have_text(task)
        if task == "segmentation":
            expect(card.locator("li span")).to_have_text(right.labels)
            expect(card.locator(".overlay")).to_have_js_property("naturalWidth", 72)
            assert (
                card.locator(".overlay").bounding_box() == card.locator(".picture").bounding_box()
            )
        elif task == "multilabel":
            expect(card.locator("li")).to_have_count(3)
            assert sorted(card.locator("li.yes span").all_inner_texts()) == sorted(right.positives)
        elif task == "regression":
            expect(card.locator("li span")).to_have_text(NAMES)
        else:
            expect(card.locator("li b").first).to_contain_text("[")

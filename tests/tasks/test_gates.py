"""Each task's gate passes an engine with honest noise, and fails wrong ones."""

import tracemalloc
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score, jaccard_score

from vitforge.bundle import ModelSpec
from vitforge.data.classes import Classes
from vitforge.data.folders import MaskFile
from vitforge.data.loading import LoadedImage
from vitforge.data.preprocess import Preprocess
from vitforge.precisions import PRECISIONS
from vitforge.tasks.multilabel import average_precision
from vitforge.tasks.table import task_of
from vitforge.verify import parity
from vitforge.verify.gate import Comparison, judge

# About the relative error of a sound engine.
NOISE = {"fp32": 2e-6, "fp16": 1e-3, "int8": 0.03}
PIXELS = np.zeros((32, 32, 3), np.uint8)


def spec(task, shape, **changes):
    output = "embedding" if task == "embedding" else "logits"
    preprocess, classes = Preprocess((32, 32), (32, 32), "squash"), Classes.numbered(shape[0])
    model = ModelSpec("m", {}, preprocess, classes, 64, False, "uint8", output, {output: shape})
    return replace(model, task=None if task == "embedding" else task, ignore_index=255, **changes)


def run(task, ours, theirs, precision="int8", targets=None, path=Path("x"), **changes):
    model, gate = spec(task, theirs.shape[1:], **changes), PRECISIONS[precision].gate
    comparison = Comparison(task_of(model).metrics(model, gate))
    images = [LoadedImage(PIXELS, None, "", path, t) for t in targets or [None] * len(ours)]
    for start in range(0, len(ours), 32):
        part = slice(start, start + 32)
        comparison.add(images[part], *({model.output: np.float32(x[part])} for x in (ours, theirs)))
    judgement = judge(comparison, gate, random_weights=False)
    figures = vars(comparison.metrics.figures())
    return SimpleNamespace(**vars(judgement), **figures, error=comparison.logit_error)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def noisy(values, precision):
    return values + NOISE[precision] * values.std() * normal(*values.shape, seed=9)


def scenes(count=200, side=128):
    """Two large regions an image, with logits that cross gently at an upright edge."""
    edge = np.random.default_rng(0).uniform(0.2, 0.8, (count, 1, 1)) * side
    ramp = np.tanh((np.arange(side) - edge) / 20).repeat(8, axis=1)
    return np.float32(np.stack([ramp, -ramp], axis=1) * 5)


RIGHT = {
    "multilabel": 3 * normal(400, 20) - 4,
    "regression": normal(400, 3) * [1, 10, 100],
    "embedding": normal(400, 256),
    "segmentation": scenes(),
    "tensors": normal(400, 5, 4),
}


@pytest.mark.parametrize("precision", NOISE)
@pytest.mark.parametrize("task", RIGHT)
def test_noise_passes_but_mixed_rows_and_nans_fail(task, precision):
    right = RIGHT[task]
    sound = right * (1 + NOISE[precision] * normal(*right.shape, seed=9))
    assert run(task, sound, right, precision).verdict == "pass"
    assert run(task, right[::-1], right, precision).verdict == "fail"
    assert run(task, right * np.nan, right, precision).verdict == "fail"
    assert run(task, sound[:5], right[:5], precision).verdict == "inconclusive"


def test_saying_no_to_a_thousand_rare_labels_fails():
    right = np.full((200, 1000), -8.0)
    right[np.arange(200), np.arange(200)] = 2
    found = run("multilabel", np.minimum(right, -1), right)
    assert found.error < 0.1 and found.agreement > 0.99
    assert found.verdict == "fail" and "positives" in found.reason


def test_a_binary_engine_with_a_bias_fails():
    right = normal(2000, 1) * np.tile([[0.3], [8]], (1000, 1))
    found = run("multilabel", right + 0.3, right)
    assert found.error < 0.1 and found.verdict == "fail"


@pytest.mark.parametrize("precision", NOISE)
def test_decisions_that_the_reference_ties_do_not_count(precision):
    right = RIGHT["multilabel"].copy()
    right[:, 0] = NOISE[precision] / 10
    found = run("multilabel", right * np.r_[-1, [1] * 19], right, precision)
    assert (found.verdict, found.flips, found.tied_flips) == ("pass", 0, 400)
    assert len(found.flipped_images) == 200 and found.flipped_images[0].is_tied


def test_a_head_that_gives_probabilities_decides_at_one_half():
    right = 0.5 + 0.03 * np.sign(normal(200, 1))
    assert (
        run("multilabel", np.full_like(right, 0.49), right, gives_probabilities=True).verdict
        == "fail"
    )


def test_map_is_scikit_learns_and_a_drop_in_it_fails():
    truths = normal(600, 4, seed=1) > 0.5
    right = np.float32(0.3 * (normal(600, 4) + 2 * truths) - 20)  # every decision is no
    wrong = right + 0.5 * normal(600, 4, seed=2)
    found = run("multilabel", wrong, right, targets=[frozenset(np.flatnonzero(t)) for t in truths])
    assert found.others["mAP"] == pytest.approx(average_precision_score(truths, wrong))
    assert found.others["reference mAP"] == pytest.approx(average_precision_score(truths, right))
    assert found.verdict == "fail" and "mAP drops" in found.reason


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=30))
def test_average_precision_with_tied_scores(pairs):
    scores, truths = map(np.array, zip(*pairs, (2, True), strict=True))
    assert average_precision(scores, truths) == pytest.approx(
        average_precision_score(truths, scores)
    )


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_large_mean_does_not_hide_a_useless_regression(precision):
    right = 1000 + normal(200, 1)
    found = run("regression", np.full_like(right, 1000), right, precision)
    assert found.error < 0.002 and found.verdict == "fail" and "spread" in found.reason


def test_a_large_value_does_not_hide_a_small_one_and_a_constant_one_passes():
    right = normal(200, 3) * [1000, 1, 0] + [0, 0, 0.3]
    assert "value '1'" in run("regression", right * [1, 0, 1], right).reason
    assert run("regression", right + np.r_[0, 0, 1e-4], right, "fp16").verdict == "pass"
    assert (
        run("regression", np.nextafter(np.float32(right + 1e5), 0), right + 1e5, "fp32").verdict
        == "pass"
    )


def test_mae_and_a_rise_in_it():
    right = normal(400, 1)
    truth = right + 0.01 * normal(400, 1, seed=1)
    found = run("regression", right + 0.09, right, targets=list(map(tuple, truth.tolist())))
    assert found.others["MAE"] == pytest.approx(np.abs(right + 0.09 - truth).mean(), rel=1e-4)
    assert found.others["reference MAE"] == pytest.approx(np.abs(right - truth).mean(), rel=1e-4)
    assert found.verdict == "fail" and "MAE rises" in found.reason


def test_embeddings_that_keep_only_their_common_part_fail():
    found = run("embedding", 30 + normal(300, 64, seed=1), 30 + normal(300, 64))
    assert found.error < 0.1 and found.others["cosine similarity"] > 0.998
    assert found.verdict == "fail" and "neighbour" in found.reason


def test_one_wrong_embedding_in_thousands_fails_and_near_copies_do_not():
    right = normal(2000, 64)
    found = run("embedding", np.r_[right[:-1], right[:1]], right)
    assert found.error < 0.1 and found.verdict == "fail"
    frames = normal(30, 256).repeat(10, axis=0) + 0.01 * normal(300, 256, seed=1)
    assert run("embedding", noisy(frames, "int8"), frames).verdict == "pass"


@pytest.mark.parametrize(("side", "token"), [(128, 1), (512, 4)])
@pytest.mark.parametrize("axis", [2, 3])
def test_a_mask_shifted_by_one_token_fails(side, token, axis):
    right = scenes(side=side)
    shifted = np.concatenate([right[..., :token], right[..., :-token]], axis=3)
    right, shifted = (np.swapaxes(each, 3, axis) for each in (right, shifted))
    found = run("segmentation", noisy(shifted, "int8") if token > 1 else shifted, right)
    assert found.error < 0.1 and found.agreement > 0.98  # neither of these would notice
    assert found.verdict == "fail" and ("down" if axis == 2 else "right") in found.reason
    assert run("segmentation", noisy(right, "int8") + 0.1, right).verdict == "pass"


def test_pixels_count_unless_the_reference_ties_them():
    right = scenes()
    for gap, verdict in ((0.01, "pass"), (0.2, "fail")):
        close = np.concatenate([right, right[:, :1] - gap], axis=1)
        assert (
            run("segmentation", close + np.r_[0, 0, 2 * gap][:, None, None], close).verdict
            == verdict
        )


def test_miou_is_taken_at_the_labels_size_and_a_lost_class_fails(tmp_path):
    right = np.concatenate([scenes(), np.full((200, 1, 8, 128), -5, np.float32)], axis=1)
    right[:, 2, 3, 2:5] = 5.3
    wrong = np.minimum(right, np.float32([9, 9, 4.5])[:, None, None])

    def masks(logits):
        tensor = torch.from_numpy(logits)
        return torch.nn.functional.interpolate(tensor, (24, 200), mode="bilinear").argmax(1).numpy()

    truths = np.roll(masks(right), 1, axis=2).astype(np.uint8)
    truths[:, :2] = 255
    Image.new("RGB", (200, 24)).save(picture := tmp_path / "picture.png")
    for number, truth in enumerate(truths):
        Image.fromarray(truth).save(tmp_path / f"{number}.png")
    targets = [MaskFile(tmp_path / f"{number}.png") for number in range(200)]
    found = run("segmentation", wrong, right, targets=targets, path=picture)
    for name, logits in (("mIoU", wrong), ("reference mIoU", right)):
        theirs = jaccard_score(truths[:, 2:].ravel(), masks(logits)[:, 2:].ravel(), average="macro")
        assert found.others[name] == pytest.approx(theirs, abs=1e-4)
    assert found.agreement > 0.99 and found.verdict == "fail" and "mIoU drops" in found.reason


def test_the_worst_output_is_named_and_one_that_is_all_zero_is_no_failure():
    gate = PRECISIONS["fp16"].gate
    right = {"boxes": normal(32, 4), "logits": normal(32, 9), "unused": np.zeros((32, 1))}
    for ours, reason in ((right, "within"), (right | {"boxes": 2 * right["boxes"]}, "'boxes'")):
        comparison = Comparison(task_of(model := spec("tensors", (9,))).metrics(model, gate))
        comparison.add([None] * 32, ours, right)
        assert reason in judge(comparison, gate, random_weights=False).reason


def test_memory_and_disk_do_not_grow_with_the_images(monkeypatch):
    logits, sizes = normal(1, 20, 64, 64), []
    monkeypatch.setattr("vitforge.outputs.BATCH_OUTPUT_BYTES", 2 * logits.nbytes)
    monkeypatch.setattr(parity, "CACHE_BYTES", 5 * logits.nbytes)
    model, wrong = spec("segmentation", logits.shape[1:]), noisy(logits, "int8")

    def runner(values):
        def run(batch, crowded=False):
            sizes.append(len(batch))
            return {"logits": values.repeat(len(batch), axis=0)}

        return SimpleNamespace(run=run)

    def cost(count):
        reference = parity.CachingRunner(runner(logits))
        images = (LoadedImage(PIXELS + n, None, "", Path()) for n in range(count))
        tracemalloc.start()
        parity.compare(runner(wrong), reference, images, PRECISIONS["int8"].gate, model)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak, reference._file.seek(0, 2)

    (few, disk), (many, more_disk) = cost(60), cost(240)
    assert max(sizes) == 2 and many < 1.1 * few and disk == more_disk <= parity.CACHE_BYTES

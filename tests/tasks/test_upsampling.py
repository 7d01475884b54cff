import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from vitforge.data.preprocess import Preprocess
from vitforge.tasks.upsampling import mask_of

SQUASH, HIDDEN = Preprocess((64, 64), (64, 64), "squash"), np.uint8(255)


def resized(scores, height, width):
    scores = torch.from_numpy(np.ascontiguousarray(scores))[None]
    return functional.interpolate(scores, (height, width), mode="bilinear")[0].numpy()


def assert_is_best(mask, scores):
    """Where two classes tie to within rounding, torch's own kernels differ among themselves."""
    chosen = np.take_along_axis(scores, mask[None].astype(int), 0)[0]
    assert (scores.max(0) - chosen).max() < 1e-5


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


sides, points = st.integers(1, 300), st.integers(1, 64)


@given(st.integers(2, 20), points, points, sides, sides, st.integers(0, 99))
def test_mask_is_the_argmax_of_the_resized_scores(classes, h, w, height, width, seed):
    scores = noise(classes, h, w, seed=seed)
    mask = mask_of(scores, SQUASH, (width, height), HIDDEN)
    assert_is_best(mask, resized(scores, height, width))


def test_mask_is_transformers_own():
    from transformers import SegformerImageProcessor

    scores = noise(150, 16, 16)
    (theirs,) = SegformerImageProcessor().post_process_semantic_segmentation(
        SimpleNamespace(logits=torch.from_numpy(scores)[None]), target_sizes=[(211, 333)]
    )
    assert np.array_equal(mask_of(scores, SQUASH, (333, 211), HIDDEN), theirs)


def test_equal_scores_go_to_the_first_class():
    scores = np.repeat(noise(3, 8, 8), 2, axis=0)
    assert set(np.unique(mask_of(scores, SQUASH, (90, 70), HIDDEN))) == {0, 2, 4}


def test_what_the_crop_hid_has_the_ignore_index():
    scores = noise(5, 16, 16)
    mask = mask_of(scores, Preprocess((64, 64), (64, 64)), (256, 128), HIDDEN)
    assert (mask[:, :64] == 255).all() and (mask[:, 192:] == 255).all()
    assert_is_best(mask[:, 64:192], resized(scores, 128, 128))


@pytest.mark.parametrize("top", [0, -16, -32])
def test_padding_is_cut_off_before_resizing(top):
    letterbox = SimpleNamespace(size=(64, 64), geometry=lambda _: (32, 64, top, 0))
    scores = noise(5, 64, 64)
    mask = mask_of(scores, letterbox, (300, 150), HIDDEN)
    chosen = resized(scores[:, -top : 32 - top], 150, 300)
    assert (mask == chosen.argmax(0)).mean() > 0.9999


def test_more_than_255_classes():
    scores = noise(300, 6, 6)
    mask = mask_of(scores, SQUASH, (50, 40), np.uint16(65535))
    assert mask.max() > 255
    assert_is_best(mask, resized(scores, 40, 50))


@pytest.mark.parametrize("side", [2, 64])
def test_twelve_megapixels_take_a_few_masks_of_memory(side):
    scores = resized(noise(150, 4, 4), side, side)
    tracemalloc.start()
    mask = mask_of(scores, SQUASH, (4000, 3000), HIDDEN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * mask.nbytes

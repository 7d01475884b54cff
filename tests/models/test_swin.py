from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.models.swin_transformer import SwinTransformer, checkpoint_filter_fn

from tests.support.miniatures import onnx_logits, scramble, small_swin, torch_logits, traced
from vitforge.data.probes import make_probes
from vitforge.errors import InputError
from vitforge.models import SwinConfig
from vitforge.models.loading import weights
from vitforge.models.swin import windows

DEPTHS, HEADS = (2, 2, 2, 2), (1, 2, 4, 8)


def timm_swin(size, window):
    return SwinTransformer(
        img_size=size, embed_dim=16, depths=DEPTHS, num_heads=HEADS, window_size=window
    ).eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("size", "window"),
    [((224, 224), 7), ((192, 224), 7), ((200, 264), 7), ((67, 101), 7), ((384, 384), 12)],
)
def test_matches_timm_before_and_after_export(size, window):
    trained_size = (32 * window, 32 * window)
    tensors = scramble(timm_swin(trained_size, window)).state_dict()
    theirs = timm_swin(size, window)
    theirs.load_state_dict(checkpoint_filter_fn(tensors, theirs))
    config = SwinConfig(width=16, depths=DEPTHS, heads=HEADS, window=window, size=trained_size)
    ours = weights.fill(tensors, replace(config, size=size))

    images = make_probes(size, 3)
    expected = torch_logits(theirs, images)
    np.testing.assert_allclose(torch_logits(ours, images), expected, atol=1e-4)
    np.testing.assert_allclose(onnx_logits(traced(ours), images), expected, atol=1e-4)


def test_shift_mask_counts():
    mask = windows.shift_mask((14, 14), (7, 7), (3, 3))
    assert (mask == -100).sum((1, 2)).tolist() == [0, 1176, 1176, 1776]
    assert set(np.unique(mask)) == {0, -100}


@given(st.tuples(*[st.integers(7, 30)] * 2), st.tuples(*[st.integers(0, 3)] * 2), st.booleans())
def test_windowing_loses_no_token(grid, shift, pad_first):
    raster, windowed = (
        windows.raster_order(grid),
        windows.window_order(grid, (7, 7), shift, pad_first).ravel(),
    )
    assert len(windowed) % 49 == 0
    assert np.array_equal(windowed[windows.positions(windowed, raster)], raster)


def test_transposed_input_is_refused():
    with pytest.raises(InputError, match=r"size=\(64, 56\)"):
        small_swin((56, 64))(torch.zeros(1, 3, 64, 56))

"""From a segmentation model's scores to a mask at the picture's own size.

The result is that of resizing every class's scores bilinearly (torch's `align_corners=False`) and
taking each pixel's highest. Done in that order, 150 classes at 12 megapixels would take 7 GB. But a
pixel's scores are a weighted mean of four neighbouring points' scores, and two things follow. Where
the same class wins at all four, it wins everywhere between them. And a class that loses to one
other class at all four wins nowhere between them. So few pixels and classes need any arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge.data.masks import Mask
from vitforge.data.preprocess import Preprocess
from vitforge.outputs import Values

Indices = NDArray[np.intp]

# The longest side of a tile, in pixels, and about how many values one step works on.
_TILE_SIDE, _VALUES_PER_STEP = 64, 1 << 19


@dataclass(frozen=True)
class _Runs:
    """One axis of the picture, cut into runs of pixels that lie between the same two points.

    A run of rows and a run of columns make a *tile*. `pixels` and `weights` are [longest, runs]; a
    shorter run repeats its last pixel. A weight is that of the point `after`.
    """

    visible: slice
    lengths: Indices
    before: Indices
    after: Indices
    pixels: Indices
    weights: Values


def winners(scores: Values) -> tuple[NDArray[np.uint16], Values]:
    """Each point's best class and that class's score, from [classes, h, w].

    NumPy's argmax over the first axis would copy the whole array.
    """
    best = scores.max(0)
    classes = np.zeros(best.shape, np.uint16)
    for index in reversed(range(len(scores))):  # the first of equal classes wins
        np.putmask(classes, scores[index] == best, index)
    return classes, best


def mask_of(
    scores: Values, preprocess: Preprocess, size: tuple[int, int], hidden: np.unsignedinteger[Any]
) -> Mask:
    """The mask of a picture of `size` (width, height). `scores` cover the model's whole input.

    Pixels that the crop hid from the model get the value `hidden`, whose type is the mask's.
    """
    (width, height), (rows, columns, top, left) = size, preprocess.geometry(size)
    down = _runs(height, rows, top, preprocess.size[0], scores.shape[1])
    across = _runs(width, columns, left, preprocess.size[1], scores.shape[2])
    mask = np.full((height, width), hidden)
    if down is None or across is None:
        return mask
    scores = np.ascontiguousarray(scores)
    best = winners(scores)[0].astype(mask.dtype)
    corners = [
        best[y][:, x] for y in (down.before, down.after) for x in (across.before, across.after)
    ]
    mask[down.visible, across.visible] = (
        corners[0].repeat(across.lengths, 1).repeat(down.lengths, 0)
    )

    ys, xs = np.nonzero(np.logical_or.reduce([corner != corners[0] for corner in corners[1:]]))
    step = max(1, _VALUES_PER_STEP // max(len(down.pixels) * len(across.pixels), 4 * len(scores)))
    for start in range(0, len(ys), step):
        _settle(
            mask, scores, best, down, across, ys[start : start + step], xs[start : start + step]
        )
    return mask


def _runs(length: int, resized: int, offset: int, side: int, points: int) -> _Runs | None:
    """The picture's `length` pixels were resized to `resized`, and the model saw `side` of those
    from `offset` on, which is negative where it saw padding. It gave `points` scores for them.

    None if it saw no pixel's centre.
    """
    in_input = (np.arange(length) + 0.5) * resized / length - offset
    if not len(seen := np.flatnonzero((in_input >= 0) & (in_input < side))):
        return None
    # In float32 and in torch's order, so that the same weights come out.
    scale, half = np.float32(resized * points / (length * side)), np.float32(0.5)
    places = scale * (seen.astype(np.float32) + half) - half - np.float32(offset * points / side)
    # The picture's edge repeats its own scores, and takes none from the padding beside it.
    first = (0.5 - offset) * points / side - 0.5 if offset < 0 else 0
    last = (resized - offset - 0.5) * points / side - 0.5 if resized - offset < side else points
    held = np.clip(np.clip(places, np.float32(first), np.float32(last)), 0, points - 1)
    before = held.astype(np.intp)

    # The pixels held at an edge get runs of their own, or they would lengthen every tile.
    is_new = np.r_[True, (np.diff(before) != 0) | np.diff(held == places)]
    into_run = np.arange(len(seen)) - np.flatnonzero(is_new)[np.cumsum(is_new) - 1]
    starts = np.flatnonzero(into_run % _TILE_SIDE == 0)
    lengths = np.diff(np.r_[starts, len(seen)])
    members = starts + np.minimum(np.arange(lengths.max())[:, None], lengths - 1)
    return _Runs(
        visible=slice(seen[0], seen[-1] + 1),
        lengths=lengths,
        before=before[starts],
        after=np.minimum(before[starts] + 1, points - 1),
        pixels=seen[members],
        weights=(held - before).astype(np.float32)[members],
    )


def _settle(
    mask: Mask, scores: Values, best: Mask, down: _Runs, across: _Runs, ys: Indices, xs: Indices
) -> None:
    """Fill in the tiles of the row runs `ys` and column runs `xs`, whose corners disagree."""
    places = np.stack(
        [
            y[ys] * scores.shape[2] + x[xs]
            for y in (down.before, down.after)
            for x in (across.before, across.after)
        ]
    )
    corners = scores.reshape(len(scores), -1).take(places, axis=1)  # [classes, 4, tiles]
    tiles = np.arange(len(ys))
    can_win = np.ones((len(scores), len(tiles)), bool)
    for winner in best.reshape(-1)[places]:
        can_win &= (corners >= np.ascontiguousarray(corners[winner, :, tiles].T)).any(1)

    # Each tile tries its candidates in turn. With the busiest tiles first, a turn is a slice.
    counts = can_win.sum(0)
    candidates, firsts = np.nonzero(can_win.T)[1], np.cumsum(counts) - counts
    tiles = np.argsort(-counts, kind="stable")
    ys, xs = ys[tiles], xs[tiles]
    lower, right = down.weights.take(ys, 1)[:, None], across.weights.take(xs, 1)
    highest = np.full((len(lower), len(right), len(tiles)), -np.inf, np.float32)
    chosen = np.zeros(highest.shape, mask.dtype)
    for turn in range(counts.max()):
        busy = np.s_[..., : np.count_nonzero(counts > turn)]
        classes = candidates[firsts[tiles[busy]] + turn]
        a, b, c, d = np.ascontiguousarray(corners[classes, :, tiles[busy]].T)
        x, y = right[busy], lower[busy]
        values = (1 - y) * ((1 - x) * a + x * b) + y * ((1 - x) * c + x * d)
        # Candidates come in rising order, so a class that takes the lead is also the larger index.
        np.maximum(
            chosen[busy], (values > highest[busy]) * classes.astype(mask.dtype), out=chosen[busy]
        )
        np.maximum(highest[busy], values, out=highest[busy])
    mask[down.pixels[:, ys][:, None], across.pixels[:, xs]] = chosen

"""Limits on figures that were measured on a sample, and the verdict that they give.

A figure past its limit fails only if its whole 95% interval is past it too. Otherwise the verdict
is inconclusive, with the number of further images that would settle it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitforge.tasks.results import Judgement

Z_95 = 1.959964
# Images are dealt in turn into this many groups, whose differences show a figure's sampling noise.
GROUPS = 10
_T_95 = 2.262  # Student's t for GROUPS - 1 degrees of freedom

Groups = NDArray[np.bool_]
ALL_GROUPS: Groups = np.ones(GROUPS, bool)


@dataclass(frozen=True)
class Limit:
    """`value` should be at most `allowed`, and `excess` is what to say if it is not.

    `lower_bound(growth)` is the value's 95% lower bound, for a sample that is `growth` times as
    large as these `images` and otherwise like them.
    """

    excess: str
    value: float
    allowed: float
    images: int
    lower_bound: Callable[[float], float]
    needs_labels: bool = False

    def more_images(self) -> int:
        """How many more images would put the whole interval past the limit, if the value holds."""
        growth = 1.05
        while self.lower_bound(growth) <= self.allowed and growth < 1e9:
            growth *= 1.05
        return math.ceil(self.images * (growth - 1))


def agreement_limit(what: str, flips: int, trials: int, allowed: float, images: int) -> Limit:
    """A limit on the share of independent `trials` that flipped."""
    return Limit(
        too_little(what, flips / trials, allowed),
        *(flips / trials, allowed, images),
        lambda growth: wilson_lower(flips * growth, trials * growth),
    )


def grouped_limit(
    excess: Callable[[float], str],
    measure: Callable[[Groups], float],
    allowed: float,
    images: int,
    needs_labels: bool = False,
) -> Limit:
    """A limit on any figure, such as a drop in mIoU, that `measure` gives for chosen groups.

    Its noise is the jackknife's: how much the figure moves as each group is left out in turn.
    Whole images are left out because the pixels of one image are far from independent.
    """
    value, noise = measure(ALL_GROUPS), 0.0
    if value > allowed:
        left_out = [measure(np.arange(GROUPS) != group) for group in range(GROUPS)]
        noise = _T_95 * math.sqrt((GROUPS - 1) * np.var(left_out))
    return Limit(
        *(excess(value), value, allowed, images),
        lambda growth: value - noise / math.sqrt(growth),
        needs_labels,
    )


def too_little(what: str, disagreement: float, allowed: float) -> str:
    return f"{what} {1 - disagreement:.2%} is under {1 - allowed:.1%}"


def too_large_a_drop(what: str, drop: float, allowed: float) -> str:
    return f"{what} drops {100 * drop:.2f} points, over {100 * allowed:.1f}"


def judge_limits(limits: Sequence[Limit], doubt: Judgement | None) -> Judgement:
    """`doubt` is an inconclusive verdict, which stands unless a limit fails."""
    exceeded = [limit for limit in limits if limit.value > limit.allowed]
    for limit in exceeded:
        if limit.lower_bound(1) > limit.allowed:
            return Judgement("fail", f"{limit.excess}, beyond sampling noise")
    if doubt:
        return doubt
    if exceeded:
        limit = max(exceeded, key=Limit.more_images)
        more = limit.more_images()
        kind = "labelled images" if limit.needs_labels else "images (unlabelled ones serve)"
        return Judgement(
            "inconclusive", f"{limit.excess}; about {more:,} more {kind} would settle it", more
        )
    return Judgement("pass", "every figure is within its limit")


def wilson_lower(events: float, trials: float) -> float:
    """The lower end of the 95% Wilson interval for a proportion."""
    spread = Z_95 * math.sqrt(events * (trials - events) / trials + Z_95**2 / 4)
    return (events + Z_95**2 / 2 - spread) / (trials + Z_95**2)

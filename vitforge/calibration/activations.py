"""Choose how a layer's input is quantised: code = round((x * gain + offset) / ACTIVATION_SCALE).

The activation scale is one constant for every layer. The per-channel `gain` does the real scaling,
and holds the SmoothQuant factors (Xiao et al., 2023); the weights are divided by it. `offset` acts
as the zero point. Both are rounded to FP16 here, so that the graph holds exactly the numbers that
the weights were fitted to.
"""

import torch
from torch import Tensor

from vitforge.calibration.statistics import InputStatistics

# A power of two, so that its multiples are exact in FP16. It is small so that the weight scales,
# which grow as it shrinks, do not become FP16 subnormals.
ACTIVATION_SCALE = 2.0**-7
# The share of each channel's range that moves from the input into the weights.
SMOOTHQUANT_ALPHA = 0.65
# Ranges are widened by this factor, since new images exceed those seen in calibration.
HEADROOM = 1.1
# A channel's peak is an outlier if it is this many times what every other image reached.
OUTLIER_RATIO = 1.25
# GELU never goes below -0.17. An input that stays above this is taken to be one-sided.
ONE_SIDED = -0.2
_TINY = 1e-4


def fit_int8_activation(statistics: InputStatistics, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain [width] and the offset, which is [width] or, for a one-sided input, 0-D."""
    if statistics.low.min() > ONE_SIDED:
        return _one_sided(statistics.low, statistics.high, statistics.second_high)
    return _centred(statistics.low, statistics.high, weight)


def fit_fp8_activation(statistics: InputStatistics) -> tuple[Tensor, Tensor]:
    """Return the gain and offset for FP8, which centres the input but uses no SmoothQuant.

    FP8's error is relative to the value, so balancing channels gains nothing, but moving values
    towards zero does. The largest value seen maps to 128, well under FP8's maximum of 448.
    """
    is_one_sided = statistics.low.min() > ONE_SIDED
    centre = torch.zeros(()) if is_one_sided else statistics.mean
    reach = torch.maximum(statistics.high - centre, centre - statistics.low).max().clamp(min=_TINY)
    gain = _as_fp16(128 * ACTIVATION_SCALE / reach)
    return gain.repeat(len(statistics.high)), _as_fp16(-centre * gain)


def _centred(low: Tensor, high: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Centre each channel on zero, and balance its range against its weights by SmoothQuant."""
    reach = ((high - low) / 2).clamp(min=_TINY)
    reach = reach.maximum(reach.median())  # a quiet channel may be louder on other images
    importance = weight.norm(dim=0).clamp(min=_TINY)
    balance = importance ** (1 - SMOOTHQUANT_ALPHA) / reach**SMOOTHQUANT_ALPHA
    gain = _as_fp16(balance * 127 * ACTIVATION_SCALE / (HEADROOM * (reach * balance).max()))
    return gain, _as_fp16(-(low + high) / 2 * gain)


def _one_sided(low: Tensor, high: Tensor, second_high: Tensor) -> tuple[Tensor, Tensor]:
    """For an input after GELU or ReLU: scale each channel, with one zero point for them all.

    Most values lie at or near zero, so channels are not centred and zero stays an exact code.
    Channels in late layers fire for particular classes, which the calibration set may lack. So
    every channel's range covers the largest outlier, meaning a peak that only one image produced.
    A channel gets a wider range than that only if its own peak needs it.
    """
    outliers = torch.where(high > OUTLIER_RATIO * second_high, high, 0)
    floor = torch.stack([outliers.max(), HEADROOM * high.median(), -low.min()]).max()
    shrink = 1 / (OUTLIER_RATIO * high).maximum(floor).clamp(min=_TINY)
    below_zero = -(low * shrink).min().clamp(max=0)
    steps_per_unit = 255 / (1 + below_zero)
    zero_point = (below_zero * steps_per_unit).round() - 128
    return _as_fp16(shrink * steps_per_unit * ACTIVATION_SCALE), zero_point * ACTIVATION_SCALE


def _as_fp16(values: Tensor) -> Tensor:
    limit = torch.finfo(torch.float16).max
    return values.clamp(-limit, limit).half().float()

"""Round weights to 8 bits, passing each column's error on to those not yet rounded.

The method is GPTQ (Frantar et al., 2023). INT8 codes also obey a rule for x86 CPUs without VNNI,
which add each two neighbouring uint8 x int8 products in 16 bits and saturate: neighbours that sum
to at most 128 in magnitude never can. That costs about half a bit, where 7-bit weights cost one.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
PAIR_LIMIT = 128
# Added to the covariance's diagonal, relative to its mean, to avoid overfitting to the images.
DAMPING = 0.1
_BLOCK = 32


def round_weights(
    weight: Tensor,
    covariance: Tensor,
    dtype: torch.dtype = torch.int8,
    scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] -> codes [inputs, outputs] and FP16-exact scales [outputs]."""
    scales = weight_scales(weight, dtype) if scales is None else scales
    nearest = _nearest_fp8 if dtype == FP8 else _nearest_int8
    order = covariance.diagonal().argsort(descending=True, stable=True)
    spread = _error_spread(covariance[order][:, order])
    remaining = (weight / scales[:, None]).T[order].contiguous()
    width, columns = len(order), order.tolist()
    codes = np.zeros((width + width % 2, len(weight)), np.float32)
    for start in range(0, width, _BLOCK):
        block = slice(start, start + _BLOCK)
        # NumPy views: its calls cost a fraction of torch's on rows this short.
        errors, within = remaining[block].numpy(), spread[block, block].numpy()
        for row, column in enumerate(columns[block]):
            codes[column] = nearest(errors[row], codes[column ^ 1])
            errors[row] -= codes[column]
            errors[row + 1 :] -= within[row, row + 1 :, None] * errors[row]
        remaining[block.stop :].addmm_(spread[block, block.stop :].T, remaining[block], alpha=-1)
    return torch.from_numpy(codes[:width]).to(dtype), scales


def _nearest_int8(
    values: NDArray[np.float32], neighbours: NDArray[np.float32]
) -> NDArray[np.float32]:
    return np.rint(values).clip(-127, 127).clip(-PAIR_LIMIT - neighbours, PAIR_LIMIT - neighbours)


def _nearest_fp8(values: NDArray[np.float32], _: object) -> NDArray[np.float32]:
    return torch.from_numpy(values.clip(-FP8_MAX, FP8_MAX)).to(FP8).float().numpy()


def weight_scales(weight: Tensor, dtype: torch.dtype) -> Tensor:
    scales = weight.abs().amax(1) / (FP8_MAX if dtype == FP8 else 127)
    if dtype == torch.int8:
        pairs = torch.nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
        scales = scales.maximum(pairs.sum(2).abs().amax(1) / PAIR_LIMIT)
    return scales.clamp(min=torch.finfo(torch.float16).tiny).half().float()


def _error_spread(covariance: Tensor) -> Tensor:
    """Upper triangular; row i says how much of input i's rounding error each later one takes."""
    damped = covariance.clone()
    damped.diagonal().add_(DAMPING * covariance.diagonal().mean().clamp(min=1e-12))
    # The upper Cholesky factor of the inverse is the inverse of the factor taken in reverse order.
    factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    spread = torch.linalg.solve_triangular(factor, torch.eye(len(factor)), upper=True)
    return (spread / spread.diagonal()[:, None]).contiguous()

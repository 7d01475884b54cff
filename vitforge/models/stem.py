"""Change what a model's first convolution takes, so that every engine takes three channels."""

import torch
from torch import Tensor

from vitforge.models.family import Tensors

STEM_WEIGHT, STEM_BIAS = "patch_embed.proj.weight", "patch_embed.proj.bias"
# A grey recipe repeats its value in all three channels, so any weights that add up to 1 are exact.
# These are luma's (ITU-R BT.601), so that colour pixels sent straight to an engine are right too.
GREY_WEIGHTS = torch.tensor([[0.299, 0.587, 0.114]])


def stem_channels(tensors: Tensors) -> int | None:
    weight = tensors.get(STEM_WEIGHT)
    return weight.shape[1] if weight is not None and weight.ndim == 4 else None


def with_input_mix(tensors: Tensors, mix: Tensor, shift: Tensor | None = None) -> Tensors:
    """Weights that take `pixel` where `tensors` took `mix @ pixel + shift`.

    `mix` is [their channels, 3]. With a shift, this is exact only if the stem reads no padding.
    """
    weight = tensors[STEM_WEIGHT].cpu().double()
    mixed = {STEM_WEIGHT: torch.einsum("oihw,ic->ochw", weight, mix.double()).float()}
    if shift is not None:
        bias = tensors[STEM_BIAS].cpu() + weight.sum((2, 3)) @ shift.double()
        mixed[STEM_BIAS] = bias.float()
    return tensors | mixed


def with_three_channels(tensors: Tensors) -> Tensors:
    return with_input_mix(tensors, GREY_WEIGHTS) if stem_channels(tensors) == 1 else tensors

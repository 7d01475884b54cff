"""Folded torch layers as parts of a fused program. Each family's walk is written with these."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from vitforge.engines.fused import program

# Each layer's name in its model.
Names = Mapping[nn.Module, str]


@dataclass(frozen=True)
class Backbone:
    """What a family's walk finds. A pyramid's maps are taken after each of `stages`.

    `before_pooling` runs only for an embedding or logits, and `map_norms`, by stage, only for maps.
    """

    stem: program.Convolution
    stages: list[list[program.Step]]
    before_pooling: tuple[program.Step, ...] = ()
    image_padding: tuple[int, int] = (0, 0)
    map_norms: Mapping[int, program.Norm] = field(default_factory=dict)


def linear(layer: nn.Linear, names: Names, dtype: torch.dtype = torch.float16) -> program.Linear:
    """No kernel holds weights in more than 16 bits, so by default they are stored in FP16."""
    return program.Linear(names[layer], array(layer.weight.to(dtype)), array(layer.bias))


def convolution(conv: nn.Conv2d, after: nn.LayerNorm, names: Names) -> program.Convolution:
    assert conv.bias is not None
    weight = conv.weight.permute(0, 2, 3, 1).flatten(1).half()
    layer = program.Linear(names[conv], array(weight), array(conv.bias))
    geometry = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
    return program.Convolution(layer, *geometry, norm(after))


def norm(layer: nn.LayerNorm) -> program.Norm:
    affine = array(torch.stack([layer.weight, layer.bias])) if layer.elementwise_affine else None
    return program.Norm(layer.eps, affine)


def depthwise(conv: nn.Conv2d) -> program.Depthwise:
    assert conv.bias is not None
    taps = torch.cat([conv.weight.flatten(1).T, conv.bias[None]])
    return program.Depthwise(array(taps), conv.kernel_size[0])


def array(tensor: Tensor) -> program.Array:
    return np.ascontiguousarray(tensor.detach().cpu().numpy())

"""A program as a function of kernel launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitforge.engines.fused import program
from vitforge.engines.fused.gpu import blocks, layers
from vitforge.engines.fused.gpu.kernels.stem import Stem, embed
from vitforge.engines.fused.gpu.launching import Launcher
from vitforge.engines.fused.gpu.limits import require_supported

# uint8 [B, H, W, 3] -> float32 [B, classes]
Network = Callable[[Launcher, Tensor], Tensor]

_ON_GPU: dict[type, Callable[[Any, torch.device], Network]] = {
    program.Convolution: layers.Convolution,
    program.Merge: layers.Merge,
    program.WindowBlock: blocks.WindowBlock,
    program.PooledBlock: blocks.PooledBlock,
    program.Norm: layers.Norm,
    program.Head: layers.Head,
}


def load_network(source: program.Program, device: torch.device) -> Network:
    """`source` must end in a head with a classifier, and have no other output."""
    require_supported(source)
    stem, padding = Stem.of(source.stem, source.colours, device), source.image_padding
    steps = [_ON_GPU[type(step)](step, device) for step in source.steps]

    def network(launch: Launcher, images: Tensor) -> Tensor:
        x = embed(launch, images, stem, padding)
        for step in steps:
            x = step(launch, x)
        return x

    return network

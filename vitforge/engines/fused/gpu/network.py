"""A program as a function of kernel launches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vitforge.engines.fused import program
from vitforge.engines.fused.gpu import blocks, layers
from vitforge.engines.fused.gpu.kernels.stem import Stem, embed
from vitforge.engines.fused.gpu.launching import Launcher
from vitforge.errors import EngineError

# uint8 [B, H, W, 3] -> float32 [B, classes]
Network = Callable[[Launcher, Tensor], Tensor]

MAX_STEM_WIDTH, MAX_POOLED_WIDTH, MAX_POOLED_HEAD = 256, 512, 128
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
    _require_widths_that_fit(source)
    stem, padding = Stem.of(source.stem, source.colours, device), source.image_padding
    steps = [_ON_GPU[type(step)](step, device) for step in source.steps]

    def network(launch: Launcher, images: Tensor) -> Tensor:
        x = embed(launch, images, stem, padding)
        for step in steps:
            x = step(launch, x)
        return x

    return network


def _require_widths_that_fit(source: program.Program) -> None:
    if (width := source.stem.layer.bias.size) > MAX_STEM_WIDTH:
        raise EngineError(
            f"The fused GPU kernels take a first stage at most {MAX_STEM_WIDTH} wide, not {width}. "
            "Use another backend."
        )
    for step, (_, _, width) in source.steps_with_shapes():
        if not isinstance(step, program.PooledBlock):
            continue
        if width > MAX_POOLED_WIDTH or width // step.heads > MAX_POOLED_HEAD:
            raise EngineError(
                f"The fused GPU kernels take pooled attention to a width of {MAX_POOLED_WIDTH} and "
                f"a head size of {MAX_POOLED_HEAD}, not {width} with {step.heads} heads. "
                "Use another backend."
            )

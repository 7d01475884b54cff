"""Wrap a model so that it takes an engine's input and gives an engine's outputs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vitforge.bundle import ModelSpec
from vitforge.models.base import Model
from vitforge.names import OUTPUT, output_names, stages_read


class PixelModel(nn.Module):
    """uint8 [B, H, W, 3] -> `output`. `mean` and `std` are on the usual 0..1 scale.

    With `input="float"`, it takes normalised [B, 3, H, W] instead. A pyramid is a tuple of maps:
    those of `stages`, or else of all.
    """

    offset: Tensor
    gain: Tensor

    def __init__(
        self,
        model: nn.Module,
        mean: Sequence[float],
        std: Sequence[float],
        output: str = "logits",
        input: str = "uint8",
        stages: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.model, self.output, self.input, self.stages = model, output, input, stages
        self.register_buffer(
            "offset", 255 * torch.tensor(mean, dtype=torch.float32).reshape(3, 1, 1)
        )
        self.register_buffer(
            "gain", 1 / (255 * torch.tensor(std, dtype=torch.float32).reshape(3, 1, 1))
        )

    def forward(self, images: Tensor) -> Any:
        # TensorRT allows nothing but a cast on uint8, so that comes before the transpose.
        x = images.float()
        if self.input == "uint8":
            x = (x.permute(0, 3, 1, 2) - self.offset) * self.gain
        if self.output == OUTPUT:
            return self.model(x)
        result = getattr(self.model, self.output)(x)
        return result if self.stages is None else tuple(result[stage] for stage in self.stages)


def folded(
    model: Model,
    mean: Sequence[float],
    std: Sequence[float],
    output: str = "logits",
    input: str = "uint8",
    stages: Sequence[int] | None = None,
) -> PixelModel:
    """A frozen copy of `model` with folded weights: the form that is exported and calibrated."""
    copied = copy.deepcopy(model)
    copied.fold_()
    return PixelModel(copied, mean, std, output, input, stages).eval().requires_grad_(False)


def folded_backbone(model: Model, spec: ModelSpec, input: str = "uint8") -> PixelModel:
    """The folded part of `spec` that is ours: all of it, or what its own head reads."""
    mean, std = spec.preprocess.mean, spec.preprocess.std
    if spec.head_inputs is None:
        return folded(model, mean, std, spec.output, input)
    stages = stages_read(spec.head_inputs, len(model.config.depths))
    return folded(model, mean, std, "pyramid", input, stages)


def as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def output_shapes(model: Model, output: str) -> dict[str, tuple[int, ...]]:
    """Each graph output's name, and its shape for one image."""
    if output == OUTPUT:
        return {OUTPUT: (model.config.num_classes,)}
    with torch.no_grad():
        results = as_tuple(getattr(model, output)(torch.zeros(1, 3, *model.config.size)))
    names = output_names(output, len(results))
    return {name: tuple(result.shape[1:]) for name, result in zip(names, results, strict=True)}

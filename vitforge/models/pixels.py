"""Wrap a model so that it takes an engine's input and gives an engine's outputs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models.base import Model
from vitforge.names import OUTPUT, output_names


class PixelModel(nn.Module):
    """uint8 [B, H, W, 3] -> `output`. `mean` and `std` are on the usual 0..1 scale.

    With `input="float"`, it takes normalised [B, 3, H, W] instead. A pyramid is a tuple of maps.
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
    ) -> None:
        super().__init__()
        self.model, self.output, self.input = model, output, input
        self._uses_head = output == OUTPUT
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
        if not self._uses_head:
            return getattr(self.model, self.output)(x)
        return main_tensor(self.model(x))


def main_tensor(result: Any) -> Tensor:
    """What a module's forward returned: its logits or, if it has no head, its embedding."""
    if isinstance(result, Tensor):
        return result
    for name in ("logits", "pooler_output"):  # transformers wraps them
        value = result.get(name) if isinstance(result, dict) else getattr(result, name, None)
        if isinstance(value, Tensor):
            return value
    raise InputError(
        f"The module returns a {type(result).__name__} with no logits, so the export cannot be "
        "checked against it. Give a module that returns one tensor, or save its state_dict() and "
        "give that file."
    )


def folded(
    model: Model,
    mean: Sequence[float],
    std: Sequence[float],
    output: str = "logits",
    input: str = "uint8",
) -> PixelModel:
    """A frozen copy of `model` with folded weights: the form that is exported and calibrated."""
    copied = copy.deepcopy(model)
    copied.fold_()
    return PixelModel(copied, mean, std, output, input).eval().requires_grad_(False)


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

"""A user's module, made callable as our own models are."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models.heads.results import named_tensors
from vitforge.models.stem import GREY_WEIGHTS

T = TypeVar("T")


class LiveModule(nn.Module):
    """A copy of the user's module, on the CPU in FP32: normalised [B, 3, H, W] -> its outputs.

    `shapes` has each output's name and its shape for one image, in the order that `forward` returns
    them. `channels` is how many the module itself takes. If that is 1, it is given the grey value.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.module = _explained(module, example, lambda: copy.deepcopy(module))
        self.module.to("cpu", torch.float32).eval().requires_grad_(False)
        results = _explained(module, example, lambda: self._find_channels(example))
        named = named_tensors(results)
        self.shapes = {name: _shape_of(name, x, len(example)) for name, x in named.items()}
        self.example_outputs = self._as_tuple(named)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self._as_tuple(named_tensors(self._call(images)))

    def _call(self, images: Tensor) -> object:
        if self.channels == 1:
            images = (images * GREY_WEIGHTS.reshape(3, 1, 1)).sum(1, keepdim=True)
        with torch.autocast("cpu", enabled=False):
            return self.module(images)

    def _find_channels(self, example: Tensor) -> object:
        self.channels = 3
        try:
            return self._call(example.clone())
        except Exception as with_colour:  # this is the user's code, which may raise anything
            self.channels = 1
            try:
                return self._call(example)
            except Exception:
                raise with_colour from None

    def _as_tuple(self, named: dict[str, Tensor]) -> tuple[Tensor, ...]:
        # The reshape puts back a batch of one that the module squeezed away.
        # It is left out where it is not needed, since an engine would copy a large output for it.
        pairs = zip(named.values(), self.shapes.values(), strict=True)
        return tuple((x if x.shape[1:] == s else x.reshape(-1, *s)).float() for x, s in pairs)


def _explained(module: nn.Module, example: Tensor, action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:  # this is the user's code, which may raise anything
        raise InputError(
            f"The {type(module).__name__} cannot be copied and called on images of shape "
            f"{list(example.shape)} ({type(error).__name__}: {error}). Give a module whose forward "
            "takes such a batch and nothing else, and --size if it was made for another size."
        ) from error


def _shape_of(name: str, tensor: Tensor, batch: int) -> tuple[int, ...]:
    if tensor.shape[:1] != (batch,) or not tensor.numel():
        raise InputError(
            f"For {batch} images the module's `{name}` has shape {list(tensor.shape)}, and an "
            "engine's outputs have a row for each image and a shape that does not depend on the "
            "picture. Return the scores and boxes before any threshold or non-maximum suppression, "
            "and no loss."
        )
    return tuple(tensor.shape[1:]) or (1,)

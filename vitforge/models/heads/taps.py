"""Find where a user's module computes each of its backbone's stage maps.

Libraries name and lay out their stages differently, so the maps are found by value: a *tap* is an
output of one of the backbone's layers that equals one of our own model's maps.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vitforge.models.heads.live import LiveModule
from vitforge.precisions import FP32

# Finding the order of more tokens than this would take too much memory.
_MOST_REORDERED_TOKENS = 4096

# Turns our [B, C, H, W] map into the form that a library holds it in.
Layout = Callable[[Tensor], Tensor]
_LAYOUTS: tuple[Layout, ...] = (
    lambda x: x.flatten(2).transpose(1, 2),
    lambda x: x.permute(0, 2, 3, 1),
    lambda x: x,
)

# A layer's name, which call of it this is, and the tensor's place among what it returns.
Site = tuple[str, int, int]


@dataclass(frozen=True)
class Tap:
    stage: int
    layout: Layout


def backbone_layers(module: nn.Module, others: Collection[str]) -> dict[str, nn.Module]:
    """The layers of `module` that are part of its backbone. `others` name the other tensors."""
    layers: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        held = [key for key, _ in layer.named_parameters(name)]
        # The module's own code may follow a layer that is all of it, but never an inner one.
        if name and (not set(held) & set(others) if held else _is_ours(layer)):
            layers[name] = layer
    return layers


def find_taps(
    live: LiveModule, layers: Mapping[str, nn.Module], example: Tensor, maps: Sequence[Tensor]
) -> dict[Site, Tap]:
    """Run `live` on `example`, for which our model gave `maps`."""
    taps = {}

    def look(site: Site, tensor: Tensor) -> Tensor:
        for stage, ours in enumerate(maps):
            if tensor.numel() == ours.numel() and (layout := _layout_of(tensor, ours)):
                taps[site] = Tap(stage, layout)
        return tensor

    with _intercepting(layers, look):
        live(example.clone())
    return taps


@contextmanager
def feeding(
    layers: Mapping[str, nn.Module], taps: Mapping[Site, Tap], maps: Sequence[Tensor]
) -> Iterator[None]:
    """For one forward pass, the layers give `maps` in place of the maps that they compute."""

    def swap(site: Site, tensor: Tensor) -> Tensor:
        if (tap := taps.get(site)) is None:
            return tensor
        return tap.layout(maps[tap.stage]).contiguous()

    with _intercepting(layers, swap):
        yield


@contextmanager
def _intercepting(
    layers: Mapping[str, nn.Module], change: Callable[[Site, Tensor], Tensor]
) -> Iterator[None]:
    calls = Counter[str]()

    def hook(name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        calls[name] += 1
        if isinstance(output, Tensor):
            return change((name, calls[name], 0), output)
        if type(output) in (tuple, list):
            return type(output)(
                change((name, calls[name], place), x) if isinstance(x, Tensor) else x
                for place, x in enumerate(output)
            )
        return output

    with ExitStack() as hooks:
        for name, layer in layers.items():
            # First in line, so that hooks with which the module collects its maps get ours.
            hooks.enter_context(layer.register_forward_hook(partial(hook, name), prepend=True))
        yield


def _layout_of(theirs: Tensor, ours: Tensor) -> Layout | None:
    for layout in _LAYOUTS:
        if is_close(theirs, layout(ours)):
            return layout
    # Our own Swin holds its tokens in window order, and a user's module may be built on it.
    as_tokens = _LAYOUTS[0]
    tokens = as_tokens(ours)
    may_be_reordered = theirs.shape == tokens.shape and is_close(theirs.sum(1), tokens.sum(1))
    if may_be_reordered and tokens.shape[1] <= _MOST_REORDERED_TOKENS:
        order = torch.cdist(theirs[0].double(), tokens[0].double()).argmin(1)
        if is_close(theirs, tokens[:, order]):
            return lambda x: as_tokens(x).index_select(1, order)
    return None


def is_close(theirs: Tensor, ours: Tensor) -> bool:
    limit = FP32.gate.logit_error
    return theirs.shape == ours.shape and bool((theirs - ours).norm() <= limit * ours.norm())


def _is_ours(layer: nn.Module) -> bool:
    """Our Swin puts a map back in row-major order with a layer that has no weights."""
    return type(layer).__module__.startswith("vitforge.")

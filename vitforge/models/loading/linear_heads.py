"""Take the one Linear layer beside a headless backbone as its head."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import takewhile

from vitforge.models.family import Tensors
from vitforge.models.loading.layouts import Translation


def with_linear_head(found: Translation, unused: Tensors, width: int) -> Translation:
    """`found` with that layer as its own head, if `unused` holds exactly one of this `width`.

    `unused` are the tensors that the backbone has no place for, by their stored names.
    """
    head = found.family.model.head_name
    layers = [n.removesuffix(".weight") for n, x in unused.items() if _is_matrix(n, x.ndim)]
    if f"{head}.weight" in found.tensors or not layers:
        return found
    # A checkpoint with an EMA holds the layer twice. Ours is in the same container as our backbone.
    layer = max(layers, key=lambda name: len(_shared(name, found.prefix)))
    container = _shared(layer, found.prefix)
    inner = layer.removeprefix(container)
    twins = [x for x in layers if x.endswith(f".{inner}") and not x.startswith(container)]
    if len(layers) > 1 + len(twins):
        return found
    stored = {f"{head}.{part}": f"{layer}.{part}" for part in ("weight", "bias")}
    weight, bias = (unused.get(name) for name in stored.values())
    if weight is None or bias is None or weight.shape != (*bias.shape, width):
        return found
    moved = [f"{each}.{part}" for each in layers for part in ("weight", "bias")]
    return replace(
        found,
        tensors=_without(
            found.tensors, [n for n, old in found.stored_names.items() if old in moved]
        )
        | {name: unused[old] for name, old in stored.items()},
        stored_names=found.stored_names | stored,
        outside=_without(found.outside, moved),
        head_position=_layers_between(found.prefix, layer),
    )


def _is_matrix(name: str, axes: int) -> bool:
    return name.endswith(".weight") and axes > 1


def _shared(name: str, prefix: str) -> str:
    """The containers that both names start with, with their last dot."""
    pairs = zip(name.split(".")[:-1], prefix.split(".")[:-1], strict=False)
    return "".join(f"{ours}." for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _layers_between(backbone: str, layer: str) -> int:
    """How many layers with no tensors the numbers of Sequentials show before `layer`."""
    before = sum(int(number) for number in re.findall(r"(?:^|(?<=\.))(\d+)(?=\.|$)", layer))
    follows_backbone = bool(re.search(r"(^|\.)0\.$", backbone)) and layer.startswith(backbone[:-2])
    return before - follows_backbone


def _without(tensors: Tensors, names: Collection[str]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in names}

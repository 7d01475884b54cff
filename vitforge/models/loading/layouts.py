"""Find the model among a checkpoint's tensors, and rename them to timm's layout, which is ours."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass

import torch

from vitforge.errors import InputError
from vitforge.models.catalogue import FAMILIES
from vitforge.models.family import Family, Layout, Tensors
from vitforge.models.loading.adapters import refuse_adapter_tensors

log = logging.getLogger(__name__)


# A fragment of a tensor's name that identifies a related model which we do not support.
_RELATIVES = {
    "attn.meta_mlp": "timm's swinv2_cr, which differs from Swin V2",
    "w_msa.cpb_mlp": "OpenMMLab's Swin V2",
    "absolute_pos_embed": "Swin with absolute positions",
    "position_embeddings": "a model with absolute positions, such as ViT or PVT v1",
    "pos_embed": "a model with absolute positions, such as ViT or PVT v1",
}
_NOT_LEARNED = ("relative_position_index", "attn_mask")
_EMA = re.compile(r"(?<![A-Za-z])ema(?![a-z])|E(MA|ma)(?![a-z])")
# A layer of a head that is a Sequential.
_NUMBERED_HEAD = re.compile(r"(?:head|head\.fc|classifier)\.(\d+)\.(weight|bias)")


@dataclass(frozen=True)
class Translation:
    """A checkpoint's tensors, sorted into the model's and the rest.

    `tensors` were stored under `prefix` and now have our names; `stored_names` gives the old ones.
    `outside` keeps the stored names. `head_position` is the head's place in its Sequential.
    """

    family: Family
    layout: Layout
    prefix: str
    tensors: Tensors
    stored_names: dict[str, str]
    outside: Tensors
    head_position: int


def tensors_of(module: torch.nn.Module) -> Tensors:
    """A live module's state dict, with whatever else shows its architecture."""
    tensors = dict(module.state_dict())
    for family in FAMILIES:
        tensors |= family.unsaved_tensors(module)
    return tensors


def translate(tensors: Tensors) -> Translation:
    refuse_adapter_tensors(tensors)
    known = [(family, layout) for family in FAMILIES for layout in family.layouts]
    for family, layout in known:
        marker = layout.marker
        prefixes = [n.removesuffix(marker) for n in tensors if f".{n}".endswith(f".{marker}")]
        if prefixes := [prefix for prefix in prefixes if layout.fits(tensors, prefix)]:
            return _translate(tensors, family, layout, prefixes)
    _refuse_relatives(tensors)
    raise InputError(
        f"The tensors (such as {next(iter(tensors), 'none')}) are not a Swin, Swin V2, EPVT "
        "or PVTv2 model's as Microsoft, timm, transformers, torchvision or OpenMMLab name them."
    )


def _refuse_relatives(names: Collection[str]) -> None:
    for fragment, relative in _RELATIVES.items():
        if name := next((name for name in names if fragment in name), None):
            raise InputError(
                f"{name} shows that this is {relative}, which is not supported. "
                "Use Swin, Swin V2, EPVT or PVTv2."
            )


def _translate(
    tensors: Tensors, family: Family, layout: Layout, prefixes: list[str]
) -> Translation:
    """`prefixes` are what containers and wrappers put before the names of each model here."""
    prefix = _choose(tensors, prefixes)
    own = _under(tensors, prefix)
    # A detector's head may have positions of its own, which say nothing of the backbone.
    _refuse_relatives([prefix + name for name in own])
    copies = {other + name for other in prefixes if other != prefix for name in own}
    names = {name: _renamed(name, layout) for name in own if prefix + name not in copies}
    numbered = {old: m for old, new in names.items() if (m := _NUMBERED_HEAD.fullmatch(new))}
    positions = {int(match[1]) for match in numbered.values()}
    if len(positions) == 1:
        names |= {old: f"{family.model.head_name}.{m[2]}" for old, m in numbered.items()}

    renamed: Tensors = {}
    stored_names: dict[str, str] = {}
    for old, new in names.items():
        if new in renamed:
            raise InputError(
                f"{prefix}{old} has no place in a plain classifier, which has "
                f"{stored_names[new]} there. Remove the one that the head does not read."
            )
        if not new.endswith(_NOT_LEARNED):
            parts = layout.split(new, layout.convert(new, own[old]) if layout.convert else own[old])
            renamed |= parts
            stored_names |= dict.fromkeys(parts, prefix + old)
    outside = {n: t for n, t in tensors.items() if not n.startswith(prefix) and n not in copies}
    position = positions.pop() if len(positions) == 1 else 0
    return Translation(family, layout, prefix, _joined(renamed), stored_names, outside, position)


def _choose(tensors: Tensors, prefixes: list[str]) -> str:
    """The average where there is one, and otherwise the only model."""
    # An averaging wrapper may hold both, as `ema.ema_model` and `ema.online_model`.
    mentions = {prefix: len(_EMA.findall(prefix)) for prefix in prefixes}
    chosen, *rivals = (p for p in prefixes if mentions[p] == max(mentions.values()))
    if not all(_are_equal(_under(tensors, chosen), _under(tensors, rival)) for rival in rivals):
        listed = ", ".join(repr(prefix.rstrip(".")) for prefix in prefixes)
        raise InputError(
            f"The checkpoint holds several models, under {listed}. "
            "Save the state dict of the one that you want to a file of its own, and give that."
        )
    if chosen:
        kind = "EMA" if mentions[chosen] else "plain (not EMA)"
        log.info("Taking the %s weights, from %r.", kind, chosen.rstrip("."))
    return chosen


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _are_equal(some: Tensors, others: Tensors) -> bool:
    return some.keys() == others.keys() and all(torch.equal(t, others[n]) for n, t in some.items())


def _renamed(name: str, layout: Layout) -> str:
    for pattern, replacement in layout.renames:
        name = re.sub(pattern, replacement, name)
    return name


def _joined(tensors: Tensors) -> Tensors:
    """Stack `qkv#q`, `qkv#k` and `qkv#v` as `qkv`, and likewise `kv`."""
    joined = {}
    for name, tensor in tensors.items():
        if not (match := re.fullmatch(r"(.*\.(\w+))#\w(\..*)", name)):
            joined[name] = tensor
        elif (whole := match[1] + match[3]) not in joined:
            parts = [f"{match[1]}#{letter}{match[3]}" for letter in match[2]]
            if missing := [part for part in parts if part not in tensors]:
                raise InputError(f"The checkpoint lacks {missing[0].replace('#', ', part ')}.")
            joined[whole] = torch.cat([tensors[part] for part in parts])
    return joined

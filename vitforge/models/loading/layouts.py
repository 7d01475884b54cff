"""Rename a checkpoint's tensors from its library's layout to timm's, which our models use."""

import logging
import re

import torch

from vitforge.errors import InputError
from vitforge.models.catalogue import FAMILIES
from vitforge.models.family import Family, Layout, Tensors

log = logging.getLogger(__name__)


# A fragment of a tensor's name that identifies a related model which we do not support.
_RELATIVES = {
    "logit_scale": "Swin V2",
    "absolute_pos_embed": "Swin with absolute positions",
    "position_embeddings": "a model with absolute positions, such as ViT or PVT v1",
    "pos_embed": "a model with absolute positions, such as ViT or PVT v1",
}
_NOT_LEARNED = ("relative_position_index", "attn_mask")


def translate(tensors: Tensors) -> tuple[Family, Layout, Tensors]:
    """The checkpoint's family and layout, and its tensors under our names."""
    for fragment, relative in _RELATIVES.items():
        if any(fragment in name for name in tensors):
            raise InputError(
                f"This is {relative}, which is not supported. Use Swin, EPVT or PVTv2."
            )
    known = [(family, layout) for family in FAMILIES for layout in family.layouts]
    for family, layout in known:
        if (prefix := _prefix(tensors, layout.marker)) is not None:
            own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            return family, layout, _renamed(own, layout)
    raise InputError(
        f"The tensors (such as {next(iter(tensors), 'none')}) are not a Swin, EPVT or PVTv2 "
        "classifier's as Microsoft, timm, transformers, torchvision or OpenMMLab name them."
    )


def _prefix(tensors: Tensors, marker: str) -> str | None:
    """What wrappers (`module.`, `_orig_mod.`, a Lightning attribute) put before every name."""
    found = [name.removesuffix(marker) for name in tensors if f".{name}".endswith(f".{marker}")]
    averaged = [prefix for prefix in found if "ema" in prefix.lower()]
    if len(found) > 1 and len(averaged) != 1:
        raise InputError(
            f"The checkpoint holds several models ({', '.join(found)}). Save one alone."
        )
    if averaged:
        log.info("Taking the EMA weights, from %r.", averaged[0])
    return next(iter(averaged or found), None)


def _renamed(tensors: Tensors, layout: Layout) -> Tensors:
    renamed: Tensors = {}
    for original, tensor in tensors.items():
        name = original
        for pattern, replacement in layout.renames:
            name = re.sub(pattern, replacement, name)
        if name in renamed:
            raise InputError(f"{original} has no place in a plain classifier. Is this a detector?")
        if layout.convert:
            tensor = layout.convert(name, tensor)
        if not name.endswith(_NOT_LEARNED):
            renamed[name] = tensor
    return _joined(renamed)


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

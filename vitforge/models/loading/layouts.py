"""How each library names the same tensors, and their translation to timm's, which are ours."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vitforge.errors import InputError

log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]
Rename = tuple[str, str | Callable[[re.Match[str]], str]]


@dataclass(frozen=True)
class Layout:
    """`marker` is a tensor that only this layout has; `renames` are applied in order."""

    origin: str
    family: str
    marker: str
    renames: tuple[Rename, ...] = ()


_TABLE = "relative_position_bias_table"
# These libraries merge patches at the end of a stage, and timm at the start of the next.
_MERGE_LATER: Rename = (
    r"^layers\.(\d+)\.downsample",
    lambda m: f"layers.{int(m[1]) + 1}.downsample",
)
_HEAD: Rename = (r"^(head|classifier)\.(weight|bias)$", r"head.fc.\2")

_TRANSFORMERS_SWIN: tuple[Rename, ...] = (
    (r"^swin\.(encoder\.)?", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^layernorm", "norm"),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(?:self\.(q)uery|self\.(k)ey|self\.(v)alue|([qkv])_proj)", r"attn.qkv#\1\2\3\4"),
    (r"attention\.(self|relative_position_bias)\.", "attn."),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    _MERGE_LATER,
    _HEAD,
)
_TORCHVISION: tuple[Rename, ...] = (
    (r"^features\.0\.0", "patch_embed.proj"),
    (r"^features\.0\.2", "patch_embed.norm"),
    (r"^features\.(\d+)\.(\d+)", lambda m: f"layers.{int(m[1]) // 2}.blocks.{m[2]}"),
    (r"^features\.(\d+)", lambda m: f"layers.{int(m[1]) // 2}.downsample"),
    (r"mlp\.0", "mlp.fc1"),
    (r"mlp\.3", "mlp.fc2"),
    (r"^head\.\d+", "head"),  # fine-tuning often puts a dropout before it
    _HEAD,
)
_OPENMMLAB: tuple[Rename, ...] = (
    (r"^backbone\.", ""),
    (r"^stages", "layers"),
    (r"^patch_embed\.projection", "patch_embed.proj"),
    (r"^norm\d+", "norm"),
    (r"\.w_msa", ""),
    (r"ffn\.layers\.0\.0", "mlp.fc1"),
    (r"ffn\.layers\.1", "mlp.fc2"),
    _MERGE_LATER,
)
_PVT_STAGE_ONE: Rename = (r"^stages\.0\.downsample", "patch_embed")
_PVT_DWCONV: Rename = (r"dwconv\.dwconv", "dwconv")
_PVT_AUTHORS: tuple[Rename, ...] = (
    (r"^patch_embed(\d+)", lambda m: f"stages.{int(m[1]) - 1}.downsample"),
    (r"^block(\d+)", lambda m: f"stages.{int(m[1]) - 1}.blocks"),
    (r"^norm(\d+)", lambda m: f"stages.{int(m[1]) - 1}.norm"),
    _PVT_STAGE_ONE,
    _PVT_DWCONV,
)
_TRANSFORMERS_PVT: tuple[Rename, ...] = (
    (r"^pvt_v2\.encoder\.layers", "stages"),
    (r"patch_embedding", "downsample"),
    (r"layer_norm_?", "norm"),
    (r"attention\.query", "attn.q"),
    (r"attention\.(?:(k)ey|(v)alue)", r"attn.kv#\1\2"),
    (r"attention", "attn"),
    (r"spatial_reduction", "sr"),
    (r"mlp\.dense", "mlp.fc"),
    (r"^classifier", "head"),
    _PVT_STAGE_ONE,
    _PVT_DWCONV,
)

# The first that fits is taken: Microsoft's layout is also old timm's, and differs from new timm's
# only in having a merge in stage 0.
LAYOUTS = (
    Layout("transformers", "swin", "swin.embeddings.norm.weight", _TRANSFORMERS_SWIN),
    Layout("transformers", "epvt", "pvt_v2.encoder.layers.0.layer_norm.weight", _TRANSFORMERS_PVT),
    Layout("openmmlab", "swin", f"backbone.stages.0.blocks.0.attn.w_msa.{_TABLE}", _OPENMMLAB),
    Layout("torchvision", "swin", f"features.1.0.attn.{_TABLE}", _TORCHVISION),
    Layout("microsoft", "swin", "layers.0.downsample.reduction.weight", (_MERGE_LATER, _HEAD)),
    Layout("timm", "swin", f"layers.0.blocks.0.attn.{_TABLE}"),
    Layout("timm", "epvt", "stages.0.blocks.0.attn.kv.weight"),
    Layout("pvt", "epvt", "block1.0.attn.kv.weight", _PVT_AUTHORS),
)

# A fragment of a tensor's name that gives away a relative that we do not support.
_RELATIVES = {
    "logit_scale": "Swin V2",
    "absolute_pos_embed": "Swin with absolute positions",
    "position_embeddings": "a model with absolute positions, such as ViT or PVT v1",
    "pos_embed": "a model with absolute positions, such as ViT or PVT v1",
}
_NOT_LEARNED = ("relative_position_index", "attn_mask")


def translate(tensors: Tensors) -> tuple[Layout, Tensors]:
    for fragment, relative in _RELATIVES.items():
        if any(fragment in name for name in tensors):
            raise InputError(
                f"This is {relative}, which is not supported. Use Swin, EPVT or PVTv2."
            )
    for layout in LAYOUTS:
        if (prefix := _prefix(tensors, layout.marker)) is not None:
            own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            return layout, _renamed(own, layout)
    raise InputError(
        f"The tensors (such as {next(iter(tensors), 'none')}) are not a Swin, EPVT or PVTv2 "
        "classifier's as Microsoft, timm, transformers, torchvision or OpenMMLab name them."
    )


def standard_merge_order(channels: int) -> Tensor:
    """OpenMMLab merges channel by channel, along rows; the others cell by cell, down columns."""
    return torch.arange(4 * channels).reshape(channels, 4)[:, [0, 2, 1, 3]].T.flatten()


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
        if layout.origin == "openmmlab" and ".downsample." in name:
            tensor = tensor[..., standard_merge_order(tensor.shape[-1] // 4)]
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

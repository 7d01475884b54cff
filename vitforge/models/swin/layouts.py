"""How each library names a Swin's tensors."""

import re
from collections.abc import Collection

import torch
from torch import Tensor

from vitforge.models.family import Layout, Rename

_TABLE = "relative_position_bias_table"
# These libraries merge patches at the end of a stage, and timm at the start of the next.
_MERGE_LATER: Rename = (
    r"^layers\.(\d+)\.downsample",
    lambda m: f"layers.{int(m[1]) + 1}.downsample",
)
_HEAD: Rename = (r"^(head|classifier)\.(weight|bias)$", r"head.fc.\2")
# A backbone for detection or segmentation norms the map of each stage that it returns.
_MAP_NORMS: Rename = (r"^norm(\d+)", r"map_norms.\1")
TRANSFORMERS: tuple[Rename, ...] = (
    (r"^(swin\.)?(encoder\.)?", ""),
    (r"^hidden_states_norms\.stage(\d+)", lambda m: f"map_norms.{int(m[1]) - 1}"),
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
TORCHVISION: tuple[Rename, ...] = (
    (r"^features\.0\.0", "patch_embed.proj"),
    (r"^features\.0\.2", "patch_embed.norm"),
    (r"^features\.(\d+)\.(\d+)", lambda m: f"layers.{int(m[1]) // 2}.blocks.{m[2]}"),
    (r"^features\.(\d+)", lambda m: f"layers.{int(m[1]) // 2}.downsample"),
    (r"\.mlp\.0", ".mlp.fc1"),
    (r"\.mlp\.3", ".mlp.fc2"),
    _HEAD,
)
MICROSOFT: tuple[Rename, ...] = (_MERGE_LATER, _HEAD)
TIMM_FEATURES: tuple[Rename, ...] = ((r"^layers_", "layers."),)
_OPENMMLAB: tuple[Rename, ...] = (
    (r"^stages", "layers"),
    (r"^patch_embed\.projection", "patch_embed.proj"),
    (r"\.w_msa", ""),
    (r"ffn\.layers\.0\.0", "mlp.fc1"),
    (r"ffn\.layers\.1", "mlp.fc2"),
    _MERGE_LATER,
)
_OPENMMLAB_CLASSIFIER: tuple[Rename, ...] = (
    (r"^backbone\.", ""),
    (r"^norm\d+", "norm"),
    *_OPENMMLAB,
)


def _is_v1(names: Collection[str], prefix: str) -> bool:
    """Swin V2 shares some markers with Swin, but has an MLP where Swin has a table of biases."""
    own = (name for name in names if name.startswith(prefix))
    return not any(re.search(r"\.(cpb|continuous_position_bias)_mlp\.", name) for name in own)


def _is_for_dense_task(names: Collection[str], prefix: str) -> bool:
    """Whether an OpenMMLab backbone is mmdet's or mmseg's, whose names are also mmpretrain's.

    Their heads are called bbox_head, decode_head and so on, where a classifier's is just head.
    """
    if any(re.search(r"(^|\.)[a-z_]+_head\.", name) for name in names):
        return True
    norms = sum(bool(re.fullmatch(rf"{re.escape(prefix)}norm\d+\.weight", name)) for name in names)
    return norms > 1 and not any(name.endswith("head.fc.weight") for name in names)


def standard_merge_order(channels: int) -> Tensor:
    """OpenMMLab merges channel by channel, along rows; the others cell by cell, down columns."""
    return torch.arange(4 * channels).reshape(channels, 4)[:, [0, 2, 1, 3]].T.flatten()


def _from_openmmlab(name: str, tensor: Tensor) -> Tensor:
    if ".downsample." in name:
        return tensor[..., standard_merge_order(tensor.shape[-1] // 4)]
    return tensor


# Microsoft's layout, which is also old timm's, must come before timm's: the two differ only in
# that Microsoft's has a merge in stage 0.
LAYOUTS = (
    Layout("transformers", "swin.embeddings.norm.weight", TRANSFORMERS, fits=_is_v1),
    Layout("transformers", "embeddings.norm.weight", TRANSFORMERS, fits=_is_v1),
    Layout(
        "openmmlab",
        f"stages.0.blocks.0.attn.w_msa.{_TABLE}",
        (_MAP_NORMS, *_OPENMMLAB),
        _from_openmmlab,
        fits=_is_for_dense_task,
    ),
    Layout(
        "openmmlab",
        f"backbone.stages.0.blocks.0.attn.w_msa.{_TABLE}",
        _OPENMMLAB_CLASSIFIER,
        _from_openmmlab,
    ),
    Layout("torchvision", f"features.1.0.attn.{_TABLE}", TORCHVISION),
    Layout(
        "microsoft", "layers.0.downsample.reduction.weight", (*MICROSOFT, _MAP_NORMS), fits=_is_v1
    ),
    Layout("timm", f"layers.0.blocks.0.attn.{_TABLE}"),
    # timm's features_only
    Layout("timm", f"layers_0.blocks.0.attn.{_TABLE}", TIMM_FEATURES),
)

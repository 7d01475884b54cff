"""How each library names a Swin V2's tensors: as it does a Swin's, but inside attention."""

import torch
from torch import Tensor, nn

from vitforge.models.family import Layout, Rename, Tensors
from vitforge.models.swin import layouts as v1

_POSITION_MLP = "attn.cpb_mlp.0.weight"
_TRANSFORMERS_MARKER = "encoder.layers.0.blocks.0.attention.self.logit_scale"
_TRANSFORMERS: tuple[Rename, ...] = (
    (r"^swinv2\.", ""),
    *v1.TRANSFORMERS,
    (r"qkv#([qv])\.bias", r"\1_bias"),
    (r"continuous_position_bias_mlp", "cpb_mlp"),
)


def _split_bias(name: str, tensor: Tensor) -> Tensors:
    """torchvision stores a bias for the keys too, and never applies it."""
    if not name.endswith(".qkv.bias"):
        return {name: tensor}
    queries, _, values = tensor.tensor_split(3)
    layer = name.removesuffix("qkv.bias")
    return {f"{layer}q_bias": queries, f"{layer}v_bias": values}


def unsaved_tensors(module: nn.Module) -> Tensors:
    """The windows of each timm or transformers Swin V2 block in `module`, named as if saved.

    A module's state_dict() leaves these out, and the model's config may be out of reach or, after
    timm's set_input_size, out of date.
    """
    found: Tensors = {}
    for name, table in module.named_buffers(remove_duplicate=False):
        layer, _, last = name.rpartition(".")
        if last != "relative_coords_table":
            continue
        block = module.get_submodule(layer.removesuffix(".self").rpartition(".")[0])
        if (shift := getattr(block, "shift_size", None)) is not None:
            found |= {name: table, f"{layer}.shift_size": torch.tensor(shift).expand(2)}
    return found


LAYOUTS = (
    Layout("transformers", f"swinv2.{_TRANSFORMERS_MARKER}", _TRANSFORMERS),
    Layout("transformers", _TRANSFORMERS_MARKER, _TRANSFORMERS),
    Layout("torchvision", f"features.1.0.{_POSITION_MLP}", v1.TORCHVISION, split=_split_bias),
    Layout(
        "microsoft",
        f"layers.0.blocks.0.{_POSITION_MLP}",
        v1.MICROSOFT,
        fits=lambda names, prefix: f"{prefix}layers.0.downsample.reduction.weight" in names,
    ),
    Layout("timm", f"layers.0.blocks.0.{_POSITION_MLP}"),
    Layout("timm", f"layers_0.blocks.0.{_POSITION_MLP}", v1.TIMM_FEATURES),
)

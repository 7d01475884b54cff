"""transformers' config.json."""

from dataclasses import replace
from typing import Any

from vitforge.errors import InputError
from vitforge.models.loading.metadata.processors import read_processor
from vitforge.models.loading.metadata.record import Metadata, pair, present, unusual_head
from vitforge.models.swin_v2.config import transformers_windows

# For each model type: fields that the tensors do not show, and the values that we can follow.
_SUPPORTED: dict[str, dict[str, list[Any]]] = {
    "swin": {"hidden_act": ["gelu"], "layer_norm_eps": [1e-5]},
    "swinv2": {"hidden_act": ["gelu"], "layer_norm_eps": [1e-5]},
    "pvt_v2": {"hidden_act": ["gelu", "relu"], "strides": [[4, 2, 2, 2]]},
}


def read_transformers(config: dict[str, Any], processor: dict[str, Any]) -> Metadata:
    if (kind := config["model_type"]) not in _SUPPORTED:
        raise InputError(f"transformers' {kind} is not supported. Use its Swin, Swin V2 or PVTv2.")
    for key, allowed in _SUPPORTED[kind].items():
        value = config.get(key, allowed[0])
        if (list(value) if isinstance(value, tuple) else value) not in allowed:
            raise InputError(
                f"A {kind} with {key} {value} is not supported. "
                f"Use one that was trained with {' or '.join(map(str, allowed))}."
            )
    is_swin = kind != "pvt_v2"
    is_backbone = any("Backbone" in name for name in config.get("architectures") or ())
    if processor:
        metadata = read_processor(processor, "ViT" if is_swin else "Pvt")
    else:
        metadata = Metadata(recipe=present(size=pair(config.get("image_size"))))
    return replace(
        metadata,
        library="transformers",
        arch=None if is_swin else "pvt_v2_b0",
        changes=_swin_fields(config) if is_swin else _pvt_fields(config),
        class_names=present(id2label=config.get("id2label")),
        head=unusual_head(config.get("problem_type")),
        out_indices=tuple(config.get("out_indices") or ()) if is_backbone else (),
    )


def _swin_fields(config: dict[str, Any]) -> dict[str, Any]:
    """A Swin's tensors show all of it. For V2, what the config leaves out has its default."""
    if config["model_type"] == "swin":
        return {}
    height, _ = pair(config.get("image_size")) or (224, 224)
    stages = len(config.get("depths", range(4)))
    return {
        "fixed_windows": transformers_windows(height, config.get("window_size", 7), stages),
        "pretrained_windows": config.get("pretrained_window_sizes") or (),
    }


def _pvt_fields(config: dict[str, Any]) -> dict[str, Any]:
    pools, eps = config["linear_attention"], config.get("layer_norm_eps", 1e-6)
    return {
        "widths": config["hidden_sizes"],
        "depths": config["depths"],
        "heads": config["num_attention_heads"],
        "expansions": config["mlp_ratios"],
        "reduction_ratios": config["sr_ratios"],
        "reduction": "pool" if pools else "conv",
        "relu_before_conv": pools,
        "activation": config.get("hidden_act", "gelu"),
        "block_eps": eps,
        "embedding_eps": eps,
    }

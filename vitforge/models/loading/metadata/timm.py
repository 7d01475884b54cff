"""timm's config.json, and the arguments that its trainer stores."""

import re
from dataclasses import replace
from typing import Any

from vitforge.models.loading.metadata.processors import read_processor
from vitforge.models.loading.metadata.record import (
    Metadata,
    colours,
    pair,
    present,
    section,
    unusual_head,
)
from vitforge.models.swin_v2.config import timm_windows
from vitforge.models.swin_v2.variants import PRETRAINED_WINDOWS

# Keywords that are read elsewhere, change nothing in a trained model, or show in tensors' shapes.
_NOT_CHANGES = re.compile(
    r"(strict_|dynamic_)?img_size|num_classes|global_pool|.*drop.*|weight_init|features_only"
    r"|out_indices|in_chans|qkv_bias"
)
_SHOWN_BY_SWIN = ("embed_dim", "depths", "num_heads", "window_size", "patch_size", "mlp_ratio")
# As in swinv2_tiny_window8_256, or swinv2_base_window12to16_192to256 for a model that was
# fine-tuned with larger windows.
_SWIN_V2_NAME = re.compile(
    r"swinv2_[a-z]+_window(?P<pretrained>12to)?(?P<window>\d+)_(192to)?(?P<side>\d+)"
)
_PVT_FIELDS = {
    "embed_dims": "widths",
    "num_heads": "heads",
    "sr_ratios": "reduction_ratios",
    "mlp_ratios": "expansions",
}


def read_timm_config(config: dict[str, Any], processor: dict[str, Any]) -> Metadata:
    # Early configs have no pretrained_cfg, and hold its fields themselves.
    settings = config | section(config, "pretrained_cfg") | section(processor, "data_config")
    names = config.get("label_names") or settings.get("label_names") or settings.get("labels")
    metadata = replace(
        _read(config["architecture"], settings, config.get("model_args") or {}),
        class_names=present(label_names=names, id2label=config.get("id2label")),
        head=unusual_head(config.get("problem_type")) or unusual_head(settings.get("task")),
    )
    if "size" not in processor:
        return metadata
    stated = read_processor(processor, "ViT")
    return replace(
        metadata, recipe=stated.recipe, unfollowed=stated.unfollowed, takes_bgr=stated.takes_bgr
    )


def read_timm_trainer(arch: str, arguments: dict[str, Any]) -> Metadata:
    return _read(arch, arguments, arguments.get("model_kwargs") or {})


def _read(arch: str | None, settings: dict[str, Any], keywords: dict[str, Any]) -> Metadata:
    crop_mode = settings.get("crop_mode") or "center"
    size = keywords.get("img_size") or settings.get("input_size") or settings.get("img_size")
    recipe = present(
        size=pair(size),
        crop=settings.get("crop_pct"),
        fit=crop_mode == "squash" and "squash",
        interpolation=settings.get("interpolation"),
        **{key: colours(settings[key]) for key in ("mean", "std") if settings.get(key)},
    )
    pooling = keywords.get("global_pool", settings.get("gp") or settings.get("global_pool"))
    stages = keywords.get("out_indices")
    is_followed = crop_mode in ("center", "squash")
    return Metadata(
        "timm",
        arch,
        _changes(str(arch), keywords, pair(size)),
        recipe,
        unfollowed={} if is_followed else {"crop": f"timm's `{crop_mode}` crop mode"},
        is_imagenet="in1k" in (settings.get("tag") or ""),
        pooling=None if pooling in (None, "avg") else pooling or "nothing",
        out_indices=tuple(stages) if isinstance(stages, list | tuple) else (),
    )


def _changes(arch: str, keywords: dict[str, Any], size: tuple[int, int] | None) -> dict[str, Any]:
    """The keywords as config fields. One that is no field is refused when they are applied."""
    changes = {key: value for key, value in keywords.items() if not _NOT_CHANGES.fullmatch(key)}
    if named := _SWIN_V2_NAME.match(arch):
        others = changes.keys() - {*_SHOWN_BY_SWIN, "always_partition", "pretrained_window_sizes"}
        return {key: changes[key] for key in others} | _swin_v2_windows(named, keywords, size)
    if arch.startswith("swin"):
        if not changes.get("always_partition"):
            changes.pop("always_partition", None)
        return {key: value for key, value in changes.items() if key not in _SHOWN_BY_SWIN}
    if "mlp_ratios" in changes and all(ratio % 1 == 0 for ratio in changes["mlp_ratios"]):
        changes["mlp_ratios"] = [int(ratio) for ratio in changes["mlp_ratios"]]
    if (pools := changes.pop("linear", None)) is not None:
        changes |= {"reduction": "pool" if pools else "conv", "relu_before_conv": pools}
    return {_PVT_FIELDS.get(key, key): value for key, value in changes.items()}


def _swin_v2_windows(
    named: re.Match[str], keywords: dict[str, Any], size: tuple[int, int] | None
) -> dict[str, Any]:
    """The windows that the model's name states, unless its keywords state others."""
    window = keywords.get("window_size", int(named["window"]))
    pretrained = keywords.get("pretrained_window_sizes", named["pretrained"] and PRETRAINED_WINDOWS)
    fields = present(pretrained_windows=pretrained)
    always_shifts = bool(keywords.get("always_partition"))
    takes_any_size = keywords.get("dynamic_img_size") or not keywords.get("strict_img_size", True)
    if isinstance(window, int) and not (always_shifts or takes_any_size):
        return fields | {"window": window}
    # Two numbers are one window's rows and columns. Otherwise each stage has its own.
    is_one = isinstance(window, int) or (len(window) == 2 and isinstance(window[0], int))
    each = [window] * len(keywords.get("depths", range(4))) if is_one else window
    windows = [(w, w) if isinstance(w, int) else (w[0], w[1]) for w in each]
    side = int(named["side"])
    return fields | {"fixed_windows": timm_windows(size or (side, side), windows, always_shifts)}

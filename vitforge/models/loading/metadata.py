"""Read the preprocessing, class names and architecture from a checkpoint's metadata."""

import re
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from PIL import Image

from vitforge.errors import InputError
from vitforge.models.loading.checkpoints import Checkpoint

# timm keywords that do not change what a trained model computes.
_HARMLESS = re.compile(r"img_size|num_classes|.*drop.*")
# timm keywords that can be ignored for a Swin, because its tensors' shapes show them.
_SHOWN_BY_SWIN = ("embed_dim", "depths", "num_heads", "window_size")


@dataclass(frozen=True)
class Metadata:
    """What a checkpoint records about its model, in the same form for every library.

    `recipe` has any of size, crop, fit, crop_offset, interpolation, mean and std.
    `changes` are config fields, to apply to the catalogue model `arch`.
    """

    library: str | None = None
    arch: str | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    recipe: dict[str, Any] = field(default_factory=dict)
    class_names: list[str] | None = None
    is_imagenet: bool = False


def read_metadata(checkpoint: Checkpoint) -> Metadata:
    config, trainer = checkpoint.config, checkpoint.trainer
    try:
        if "model_type" in config:
            return _transformers(config, checkpoint.processor)
        if "architecture" in config:
            recipe = config | config.get("pretrained_cfg", {})
            return _timm(
                config["architecture"], recipe, config.get("model_args"), config.get("label_names")
            )
        if isinstance(trainer.get("arch"), str):
            arguments = _section(trainer, "args")
            return _timm(trainer["arch"], arguments, arguments.get("model_kwargs"), None)
        if meta := _section(trainer, "meta"):
            return _openmmlab(meta)
        return _microsoft(_section(trainer, "config"))
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"The checkpoint's config is not as its library writes it ({error!r}). "
            "Give the weights file without it, and --arch."
        ) from error


def _section(stored: dict[str, Any], key: str) -> dict[str, Any]:
    return stored[key] if isinstance(stored.get(key), dict) else {}


def _present(**facts: Any) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in facts.items() if v}


def _pair(size: Any) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return size and ((size, size) if isinstance(size, int) else tuple(size[-2:]))


def _timm(arch: str | None, settings: dict[str, Any], keywords: Any, names: Any) -> Metadata:
    if settings.get("crop_mode") == "border":
        raise InputError("timm's `border` crop mode is not supported. Set crop_mode to `center`.")
    if (pooling := settings.get("gp") or settings.get("global_pool") or "avg") != "avg":
        raise InputError(f"The model's head pools by {pooling!r}. Only mean pooling is supported.")
    shown = _SHOWN_BY_SWIN if str(arch).startswith("swin") else ()
    keywords = {key: value for key, value in (keywords or {}).items() if key not in shown}
    size = keywords.get("img_size") or settings.get("input_size") or settings.get("img_size")
    recipe = _present(
        size=_pair(size),
        crop=settings.get("crop_pct"),
        fit=settings.get("crop_mode") == "squash" and "squash",
        interpolation=settings.get("interpolation"),
        # One number serves all three colours.
        **{key: (list(settings.get(key) or ()) * 3)[:3] for key in ("mean", "std")},
    )
    changes = {key: value for key, value in keywords.items() if not _HARMLESS.fullmatch(key)}
    return Metadata("timm", arch, changes, recipe, names, "in1k" in (settings.get("tag") or ""))


def _transformers(config: dict[str, Any], processor: dict[str, Any]) -> Metadata:
    _refuse_multi_label(config.get("problem_type") == "multi_label_classification")
    is_swin, eps = config["model_type"] == "swin", config.get("layer_norm_eps", 1e-5)
    if config.get("hidden_act") not in (("gelu",) if is_swin else ("gelu", "relu")) or (
        is_swin and eps != 1e-5
    ):
        raise InputError(
            f"A {config['model_type']} with hidden_act {config.get('hidden_act')} and "
            f"layer_norm_eps {eps} is not supported. Use Swin or PVTv2 with their usual ones."
        )
    changes = {}
    if not is_swin:
        pools = config["linear_attention"]
        changes = {
            "widths": config["hidden_sizes"],
            "depths": config["depths"],
            "heads": config["num_attention_heads"],
            "expansions": config["mlp_ratios"],
            "reduction_ratios": config["sr_ratios"],
            "reduction": "pool" if pools else "conv",
            "relu_before_conv": pools,
            "activation": config["hidden_act"],
            "block_eps": eps,
            "embedding_eps": eps,
        }
    labels = {int(index): name for index, name in (config.get("id2label") or {}).items()}
    names = [labels[index] for index in range(len(labels))]
    are_real = any(name != f"LABEL_{index}" for index, name in enumerate(names))
    recipe = _processor(processor) if processor else _present(size=_pair(config.get("image_size")))
    return Metadata(
        "transformers",
        None if is_swin else "pvt_v2_b0",
        changes,
        recipe,
        names if are_real else None,
    )


def _processor(processor: dict[str, Any]) -> dict[str, Any]:
    size = processor.get("size", 224)
    resize = _pair(size) or (224, 224)
    crop = _pair(processor.get("crop_size")) if processor.get("do_center_crop") else None
    keeps_aspect = isinstance(size, dict) and "shortest_edge" in size
    fraction: Any = Fraction(crop[0], resize[0]) if crop else 1
    if processor.get("crop_pct") and keeps_aspect:  # ConvNeXt's processor squashes from 384 up
        keeps_aspect = resize[0] < 384
        fraction = processor["crop_pct"] if keeps_aspect else 1
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    normalises = processor.get("do_normalize", True)
    mean = processor.get("image_mean", [0.5] * 3) if normalises else [0.0] * 3
    std = processor.get("image_std", [0.5] * 3) if normalises else [1.0] * 3
    return {
        "size": crop or resize,
        "crop": fraction,
        "fit": "cover" if keeps_aspect else "squash",
        "crop_offset": "floor",
        "interpolation": Image.Resampling(processor.get("resample", 2)).name.lower(),
        "mean": tuple(round(x / (255 * scale), 9) for x in mean),
        "std": tuple(round(x / (255 * scale), 9) for x in std),
    }


def _openmmlab(meta: dict[str, Any]) -> Metadata:
    """The config is Python source, which is searched and never run."""
    source = str(meta.get("cfg") or meta.get("config") or "")
    _refuse_multi_label("MultiLabel" in source)
    names = _section(meta, "dataset_meta").get("classes") or meta.get("CLASSES")
    changes = {"windowing": "detection"} if re.search(r"pad_small_map\s*=\s*True", source) else {}
    size = re.search(r"img_size\s*=\s*(\d+)", source)
    return Metadata(
        "openmmlab",
        None,
        changes,
        _present(size=size and _pair(int(size[1]))),
        names and list(names),
    )


def _microsoft(config: dict[str, Any]) -> Metadata:
    data, test = _section(config, "DATA"), _section(config, "TEST")
    recipe = _present(size=_pair(data.get("IMG_SIZE")), interpolation=data.get("INTERPOLATION"))
    if "CROP" in test:
        recipe |= {"crop": 0.875, "fit": "cover"} if test["CROP"] else {"crop": 1, "fit": "squash"}
    return Metadata(recipe=recipe)


def _refuse_multi_label(is_multi_label: bool) -> None:
    if is_multi_label:
        raise InputError(
            "The model has a multi-label head, where top-1 and softmax mean nothing. "
            "vitforge deploys single-label classifiers."
        )

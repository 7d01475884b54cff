"""The config that OpenMMLab's trainers (mmpretrain, and mmcls before it) store with the weights."""

import re
from typing import Any

from vitforge.models.loading.metadata.python_config import read_assignments
from vitforge.models.loading.metadata.record import Metadata, colours, pair, present, unusual_head

# Backbone settings that are read elsewhere, matter only in training, or show in tensors' shapes.
_NOT_CHANGES = re.compile(
    r"type|_\w+_|arch|img_size|window_size|patch_size|in_channels|out_indices|use_abs_pos_embed"
    r"|interpolate_mode|qkv_bias|ffn_ratio|.*drop.*|init_cfg|frozen_stages|norm_eval|with_cp"
    # These are detectors' and segmentors' names for such settings.
    r"|embed_dims?|depths|num_heads|mlp_ratio|patch_norm|ape|pretrain_img_size|pretrained"
    r"|convert_weights|use_checkpoint"
)
_USUAL = (
    ("norm_cfg", {"type": "LN"}),
    ("norm_cfg", {"type": "LN", "requires_grad": True}),
    ("act_cfg", {"type": "GELU"}),
    ("qk_scale", None),
    ("strides", (4, 2, 2, 2)),
    ("strides", [4, 2, 2, 2]),
)
# Steps of a pipeline that neither move pixels nor resize them.
_NOT_GEOMETRY = re.compile(r"LoadImageFromFile|Pack\w*Inputs|(Image)?ToTensor|Collect|Normalize")
_PIPELINES = (
    ("test_dataloader", "dataset"),
    ("val_dataloader", "dataset"),
    ("data", "test"),
    ("data", "val"),
)


def read_openmmlab(meta: dict[str, Any]) -> Metadata:
    stored = meta.get("cfg") or meta.get("config") or {}
    config = (
        read_assignments(stored) if isinstance(stored, str) else stored.get("_cfg_dict", stored)
    )
    model, steps = _at(config, "model"), _pipeline(config)
    backbone = _at(model, "backbone")
    geometry, unfollowed = _geometry(steps)
    normalisation, takes_bgr = _normalisation(config, steps)
    head, neck = (_type(_at(model, part)) for part in ("head", "neck"))
    classes = _at(meta, "dataset_meta").get("classes") or meta.get("CLASSES")
    return Metadata(
        "openmmlab" if model else None,
        changes=_changes(backbone),
        recipe=present(size=pair(backbone.get("img_size"))) | geometry | normalisation,
        unfollowed=unfollowed,
        takes_bgr=takes_bgr,
        class_names=present(classes=classes),
        head=None if head in ("", "LinearClsHead") else unusual_head(head) or head,
        pooling=None if neck in ("", "GlobalAveragePooling") else neck,
    )


def _at(config: Any, *keys: str) -> Any:
    for key in keys:
        config = config.get(key) or {}
    return config


def _type(part: dict[str, Any]) -> str:
    """A part's class, without the package that may lead it."""
    return str(part.get("type", "")).rpartition(".")[2]


def _changes(settings: dict[str, Any]) -> dict[str, Any]:
    """The backbone's settings as config fields. One that is no field is refused later."""
    changes: dict[str, Any] = {}
    for key, value in settings.items():
        if key in ("stage_cfgs", "block_cfgs"):
            for part in value if isinstance(value, list | tuple) else [value]:
                changes |= _changes(part)
        elif key == "pad_small_map":
            changes |= {"windowing": "detection"} if value else {}
        elif not _NOT_CHANGES.fullmatch(key) and (key, value) not in _USUAL:
            changes[key] = value
    return changes


def _pipeline(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The steps that test images go through."""
    for path in _PIPELINES:
        dataset = _at(config, *path)
        while "dataset" in dataset:  # wrappers, such as RepeatDataset
            dataset = dataset["dataset"]
        if steps := dataset.get("pipeline"):
            return list(steps)
    return list(config.get("test_pipeline") or ())


def _normalisation(
    config: dict[str, Any], steps: list[dict[str, Any]]
) -> tuple[dict[str, Any], bool]:
    """The mean and std, and whether the model takes BGR, the order that images are loaded in."""
    stated = _at(config, "model", "data_preprocessor") or _at(config, "data_preprocessor")
    if step := next((step for step in steps if _type(step) == "Normalize"), None):
        stated = {"to_rgb": True} | step
    if not stated:
        return {}, False
    takes_bgr = not (stated.get("to_rgb") or stated.get("bgr_to_rgb"))
    order = -1 if takes_bgr else 1
    mean, std = colours(stated.get("mean") or 0, 255), colours(stated.get("std") or 1, 255)
    return {"mean": mean[::order], "std": std[::order]}, takes_bgr


def _geometry(steps: list[dict[str, Any]]) -> tuple[dict[str, Any], dict[str, str]]:
    """The recipe for one resize and then at most one crop, and what of `steps` it leaves out."""
    moves = [
        step
        for step in steps
        if not _NOT_GEOMETRY.fullmatch(_type(step)) or step.get("color_type", "color") != "color"
    ]
    if not steps:
        return {}, {}
    kinds = [_type(step) for step in moves]
    refusal = {"crop": f"the test pipeline {moves}"}
    if kinds[:1] not in (["Resize"], ["ResizeEdge"]) or kinds[1:] not in ([], ["CenterCrop"]):
        return {}, refusal
    resizing = moves[0]
    if resizing.get("keep_ratio") or resizing.get("edge", "short") != "short":
        return {}, refusal
    if resizing.get("adaptive_side", "short") != "short" or moves[-1].get("efficientnet_style"):
        return {}, refusal
    # mmcls calls it `size`, puts height first, and writes (256, -1) for a short side.
    is_old = "size" in resizing
    resize = _height_first(resizing["size" if is_old else "scale"], is_old)
    keeps_aspect = kinds[0] == "ResizeEdge" or -1 in resize
    if keeps_aspect and len(moves) == 1:
        return {}, refusal
    recipe = {
        "size": _height_first(moves[1]["crop_size"], is_old) if moves[1:] else resize,
        "resize": pair(max(resize)) if keeps_aspect else resize,
        "fit": "cover" if keeps_aspect else "squash",
        "interpolation": resizing.get("interpolation", "bilinear"),
    }
    if resizing.get("backend") == "pillow":
        return recipe, {}
    # mmcv resizes with OpenCV unless it is told otherwise, and its own code sets the geometry.
    return recipe | {"resizer": "opencv", "rounding": "torchvision", "crop_offset": "round"}, {}


def _height_first(size: Any, is_already: bool) -> tuple[int, int]:
    first, second = pair(size) or (0, 0)
    return (first, second) if is_already else (second, first)

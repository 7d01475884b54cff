"""transformers' preprocessor_config.json.

What a field means, and what holds where it is absent, depends on the processor's class.
transformers is not a dependency, so those defaults are listed here, and tested against it.
"""

import re
from typing import Any

from PIL import Image

from vitforge.models.loading.metadata.record import Metadata, colours, pair

_VIT: dict[str, Any] = {
    "size": 224,
    "default_to_square": True,
    "do_resize": True,
    "do_center_crop": False,
    "crop_size": 224,
    "resample": Image.Resampling.BILINEAR,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_BICUBIC = _VIT | {"resample": Image.Resampling.BICUBIC}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_SHORT_SIDE = {"default_to_square": False, "do_center_crop": True}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_DETR = (
    _VIT
    | _IMAGENET
    | {"size": {"shortest_edge": 800, "longest_edge": 1333}, "default_to_square": False}
)
DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _VIT,
    "Beit": _BICUBIC,
    "Bit": _BICUBIC | _SHORT_SIDE | _OPENAI,
    "CLIP": _BICUBIC | _SHORT_SIDE | _OPENAI,
    "ConvNext": _BICUBIC | {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeformableDetr": _DETR,
    "DeiT": _BICUBIC | {"size": 256, "do_center_crop": True},
    "Mask2Former": _DETR,
    "MaskFormer": _DETR,
    "MobileNetV2": _VIT | _SHORT_SIDE | {"size": 256},
    "Pvt": _BICUBIC | _IMAGENET,
    "Segformer": _VIT | _IMAGENET | {"size": 512},
    "Siglip": _BICUBIC | {"size": {"height": 224, "width": 224}, "default_to_square": False},
}


def read_processor(processor: dict[str, Any], usual_kind: str) -> Metadata:
    """`usual_kind` is the processor that transformers takes if the file names none."""
    name = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name or usual_kind)
    if kind not in DEFAULTS:
        return Metadata(
            unfollowed=dict.fromkeys(("crop", "interpolation", "mean", "std"), f"a {name}"),
            takes_bgr=bool(processor.get("do_flip_channel_order")),
        )
    settings = DEFAULTS[kind] | {k: v for k, v in processor.items() if v is not None}
    scale = 255 * settings["rescale_factor"] if settings["do_rescale"] else 255
    mean, std = (
        (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    )
    recipe = {
        "crop_offset": "floor",
        "interpolation": Image.Resampling(settings["resample"]).name.lower(),
        "mean": colours(mean, scale),
        "std": colours(std, scale),
    }
    size = _sides(settings["size"], settings["default_to_square"])
    if not settings["do_resize"]:
        obstacle = "a processor with do_resize off"
    elif settings.get("do_pad") and (kind != "DeformableDetr" or settings.get("pad_size")):
        # Without a pad_size, DETR's processors pad only to the largest picture of a batch.
        obstacle = "a processor with do_pad on"
    elif geometry := _geometry(kind, size, settings):
        return Metadata(recipe=recipe | geometry)
    else:
        obstacle = f"a {kind} processor of size {size}, whose output has no one shape"
        return Metadata(recipe=recipe, unfollowed=dict.fromkeys(("size", "crop"), obstacle))
    return Metadata(recipe=recipe, unfollowed={"crop": obstacle})


def _sides(size: Any, is_square: bool = True) -> dict[str, int]:
    """A size in the dictionary form that today's processors write."""
    if isinstance(size, dict):
        return {key: side for key, side in size.items() if side is not None}
    if isinstance(size, int) and not is_square:
        return {"shortest_edge": size}
    return dict(zip(("height", "width"), pair(size) or (), strict=True))


def _geometry(kind: str, size: dict[str, int], settings: dict[str, Any]) -> dict[str, Any] | None:
    crop = None
    if settings["do_center_crop"]:
        sides = _sides(settings["crop_size"])
        crop = sides["height"], sides["width"]
    if size.keys() == {"height", "width"}:
        resize = size["height"], size["width"]
        if kind.startswith("Mask"):  # these round each side up to a multiple
            step = settings.get("size_divisor", settings.get("size_divisibility", 32)) or 1
            resize = -(-resize[0] // step) * step, -(-resize[1] // step) * step
        return {"size": crop or resize, "resize": resize, "fit": "squash"}
    if size.keys() != {"shortest_edge"}:
        return None
    square = pair(side := size["shortest_edge"])
    if kind == "ConvNext" and side >= 384:
        return {"size": crop or square, "resize": square, "fit": "squash"}
    if kind == "ConvNext":
        resize_to = pair(int(side / settings["crop_pct"]))
        return {"size": crop or square, "resize": resize_to, "fit": "cover"}
    # With no crop, the model sees each picture in its own shape, which an engine cannot.
    return {"size": crop, "resize": square, "fit": "cover"} if crop else None

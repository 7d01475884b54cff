"""The built-in Swin V2 models."""

from vitforge.models.family import Variant
from vitforge.models.swin_v2.config import SwinV2Config

# Each scale's width, and the depth of its third stage.
_SCALES = {"tiny": (96, 6), "small": (96, 18), "base": (128, 18), "large": (192, 18)}
# Pre-training on ImageNet-22k had windows of 12, and a last map of 6x6.
PRETRAINED_WINDOWS = (12, 12, 12, 6)


def _swin_v2(scale: str, window: int, side: int, is_fine_tuned: bool = False) -> Variant:
    (width, depth), is_22k = _SCALES[scale], side == 192
    config = SwinV2Config(
        width=width,
        depths=(2, 2, depth, 2),
        heads=tuple(width // 32 * 2**stage for stage in range(4)),
        window=window,
        size=(side, side),
        num_classes=21841 if is_22k else 1000,
        pretrained_windows=PRETRAINED_WINDOWS if is_fine_tuned else (),
    )
    if is_fine_tuned:
        return Variant(config, f"swinv2_{scale}_window12to{window}_192to{side}", "ms_in22k_ft_in1k")
    tag = "ms_in22k" if is_22k else "ms_in1k"
    return Variant(config, f"swinv2_{scale}_window{window}_{side}", tag)


VARIANTS = {
    "swin_v2_tiny": _swin_v2("tiny", 8, 256),
    "swin_v2_small": _swin_v2("small", 8, 256),
    "swin_v2_base": _swin_v2("base", 8, 256),
    "swin_v2_tiny_window16": _swin_v2("tiny", 16, 256),
    "swin_v2_small_window16": _swin_v2("small", 16, 256),
    "swin_v2_base_window16": _swin_v2("base", 16, 256),
    "swin_v2_base_window12": _swin_v2("base", 12, 192),
    "swin_v2_large_window12": _swin_v2("large", 12, 192),
    "swin_v2_base_window12to16": _swin_v2("base", 16, 256, is_fine_tuned=True),
    "swin_v2_large_window12to16": _swin_v2("large", 16, 256, is_fine_tuned=True),
    "swin_v2_base_window12to24": _swin_v2("base", 24, 384, is_fine_tuned=True),
    "swin_v2_large_window12to24": _swin_v2("large", 24, 384, is_fine_tuned=True),
}

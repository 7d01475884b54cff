"""The built-in Swin models."""

from vitforge.models.family import Variant
from vitforge.models.swin.config import SwinConfig


def _swin(scale: str, width: int, depth: int, side: int, tag: str | None) -> Variant:
    window, heads = side // 32, tuple(width // 32 * 2**stage for stage in range(4))
    config = SwinConfig(
        width=width, depths=(2, 2, depth, 2), heads=heads, window=window, size=(side, side)
    )
    return Variant(config, tag and f"swin_{scale}_patch4_window{window}_{side}", tag)


VARIANTS = {
    "swin_tiny": _swin("tiny", 96, 6, 224, "ms_in1k"),
    "swin_small": _swin("small", 96, 18, 224, "ms_in1k"),
    "swin_base": _swin("base", 128, 18, 224, "ms_in1k"),
    "swin_large": _swin("large", 192, 18, 224, "ms_in22k_ft_in1k"),
    "swin_tiny_384": _swin("tiny", 96, 6, 384, None),
    "swin_small_384": _swin("small", 96, 18, 384, None),
    "swin_base_384": _swin("base", 128, 18, 384, "ms_in1k"),
    "swin_large_384": _swin("large", 192, 18, 384, "ms_in22k_ft_in1k"),
}

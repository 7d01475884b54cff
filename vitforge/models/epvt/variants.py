"""The built-in EPVT and PVTv2 models."""

from dataclasses import replace
from typing import Any

from vitforge.models.epvt.config import EpvtConfig
from vitforge.models.family import Variant

_NARROW, _WIDE, _HEADS = (32, 64, 160, 256), (64, 128, 320, 512), (1, 2, 5, 8)
_EPVT = EpvtConfig(widths=_WIDE, heads=_HEADS, depths=(2, 2, 2, 2))
_PVT = replace(
    _EPVT, lpm=False, sif_conv=False, attention_norm="before", activation="gelu", reduction="conv"
)


def _pvt(scale: str, **changes: Any) -> Variant:
    return Variant(replace(_PVT, **changes), f"pvt_v2_{scale}", "in1k")


VARIANTS = {
    "epvt_tiny": Variant(replace(_EPVT, widths=_NARROW)),
    "epvt_small": Variant(replace(_EPVT, depths=(2, 2, 6, 2), expansions=(4, 8, 4, 4))),
    "epvt_small_14m": Variant(replace(_EPVT, reduction="conv")),
    "epvt_large": Variant(replace(_EPVT, depths=(3, 4, 6, 3), heads=(1, 2, 4, 8))),
    "pvt_v2_b0": _pvt("b0", widths=_NARROW),
    "pvt_v2_b1": _pvt("b1"),
    "pvt_v2_b2": _pvt("b2", depths=(3, 4, 6, 3)),
    "pvt_v2_b2_li": _pvt("b2_li", depths=(3, 4, 6, 3), reduction="pool", relu_before_conv=True),
    "pvt_v2_b3": _pvt("b3", depths=(3, 4, 18, 3)),
    "pvt_v2_b4": _pvt("b4", depths=(3, 8, 27, 3)),
    "pvt_v2_b5": _pvt("b5", depths=(3, 6, 40, 3), expansions=(4, 4, 4, 4)),
}

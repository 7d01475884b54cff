"""The built-in models, by name."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from vitforge.errors import InputError
from vitforge.models.base import Model, ModelConfig
from vitforge.models.epvt.config import EpvtConfig
from vitforge.models.epvt.model import Epvt
from vitforge.models.swin.config import SwinConfig
from vitforge.models.swin.model import Swin

FAMILIES: tuple[type[Model], ...] = (Swin, Epvt)
_INCIDENTAL = ("size", "num_classes", "drop_path_rate", "windowing", "embedding_eps")


@dataclass(frozen=True)
class Variant:
    config: ModelConfig
    timm_name: str | None = None
    timm_tag: str | None = None

    @property
    def hub_id(self) -> str | None:
        """Where the published weights are, if there are any."""
        return self.timm_tag and f"timm/{self.timm_name}.{self.timm_tag}"


def _swin(scale: str, width: int, depth: int, side: int, tag: str | None) -> Variant:
    window, heads = side // 32, tuple(width // 32 * 2**stage for stage in range(4))
    config = SwinConfig(
        width=width, depths=(2, 2, depth, 2), heads=heads, window=window, size=(side, side)
    )
    return Variant(config, tag and f"swin_{scale}_patch4_window{window}_{side}", tag)


_NARROW, _WIDE, _HEADS = (32, 64, 160, 256), (64, 128, 320, 512), (1, 2, 5, 8)
_EPVT = EpvtConfig(widths=_WIDE, heads=_HEADS, depths=(2, 2, 2, 2))
_PVT = replace(
    _EPVT, lpm=False, sif_conv=False, attention_norm="before", activation="gelu", reduction="conv"
)


def _pvt(scale: str, **changes: Any) -> Variant:
    return Variant(replace(_PVT, **changes), f"pvt_v2_{scale}", "in1k")


CATALOGUE: dict[str, Variant] = {
    "swin_tiny": _swin("tiny", 96, 6, 224, "ms_in1k"),
    "swin_small": _swin("small", 96, 18, 224, "ms_in1k"),
    "swin_base": _swin("base", 128, 18, 224, "ms_in1k"),
    "swin_large": _swin("large", 192, 18, 224, "ms_in22k_ft_in1k"),
    "swin_tiny_384": _swin("tiny", 96, 6, 384, None),
    "swin_small_384": _swin("small", 96, 18, 384, None),
    "swin_base_384": _swin("base", 128, 18, 384, "ms_in1k"),
    "swin_large_384": _swin("large", 192, 18, 384, "ms_in22k_ft_in1k"),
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


def find_variant(name: str) -> Variant:
    """The variant that `name` means, in our spelling or timm's."""
    for ours, variant in CATALOGUE.items():
        if name.partition(".")[0] in (ours, variant.timm_name):
            return variant
    raise InputError(
        f"{name!r} is not a supported architecture. Use one of: {', '.join(CATALOGUE)}."
    )


def create_model(name: str, **changes: Any) -> Model:
    """A freshly initialised catalogue model, with any config fields replaced by `changes`."""
    config = replace(find_variant(name).config, **changes)
    return family_of(config)(config)


def name_of(config: ModelConfig) -> str:
    """The catalogue model that `config` is, whatever its size, classes and library of origin."""

    def essentials(config: ModelConfig) -> dict[str, Any]:
        return {key: value for key, value in describe(config).items() if key not in _INCIDENTAL}

    names = (name for name, v in CATALOGUE.items() if essentials(v.config) == essentials(config))
    return next(names, f"custom {family_of(config).family}")


def describe(config: ModelConfig) -> dict[str, Any]:
    """The architecture as JSON data, for manifests and checkpoint metadata."""
    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(config).items()}
    return {"family": family_of(config).family, **fields}


def parse_architecture(description: dict[str, Any]) -> ModelConfig:
    """The inverse of `describe`."""
    fields: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in description.items()
    }
    try:
        family = {family.family: family for family in FAMILIES}[fields.pop("family")]
        return family.config_type(**fields)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The stored architecture is not one that this release knows ({error}). "
            "Upgrade vitforge."
        ) from error


def family_of(config: ModelConfig) -> type[Model]:
    return next(family for family in FAMILIES if isinstance(config, family.config_type))

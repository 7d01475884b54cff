"""The table of families, and their built-in models by name."""

from dataclasses import fields, replace
from typing import Any

from vitforge.errors import InputError
from vitforge.models.base import OPTIONAL, Model, ModelConfig
from vitforge.models.epvt.family import EPVT
from vitforge.models.family import Family, Variant
from vitforge.models.swin.family import SWIN
from vitforge.models.swin_v2.family import SWIN_V2

FAMILIES = (
    SWIN,
    SWIN_V2,
    EPVT,
)
CATALOGUE = {name: variant for family in FAMILIES for name, variant in family.variants.items()}

# Config fields that may differ between two models of the same catalogue name.
_INCIDENTAL = (
    "size",
    "num_classes",
    "drop_path_rate",
    "windowing",
    "embedding_eps",
    "final_norm",
    "map_norms",
    "fixed_windows",
    "masked",
)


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
    return family_of(config).model(config)


def name_of(config: ModelConfig) -> str:
    """The catalogue model that `config` is, whatever its size, classes and library of origin."""

    def essentials(config: ModelConfig) -> dict[str, Any]:
        return {key: value for key, value in describe(config).items() if key not in _INCIDENTAL}

    names = (name for name, v in CATALOGUE.items() if essentials(v.config) == essentials(config))
    return next(names, f"custom {family_of(config).name}")


def describe(config: ModelConfig) -> dict[str, Any]:
    """The architecture as JSON data, for manifests and checkpoint metadata."""
    described: dict[str, Any] = {"family": family_of(config).name}
    for field in fields(config):
        value = getattr(config, field.name)
        if field.metadata != OPTIONAL or value != field.default:
            described[field.name] = _as_lists(value)
    return described


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def parse_architecture(description: dict[str, Any]) -> ModelConfig:
    """The inverse of `describe`."""
    values: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in description.items()
    }
    try:
        family = {family.name: family for family in FAMILIES}[values.pop("family")]
        return family.model.config_type(**values)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"The stored architecture is not one that this release knows ({error}). "
            "Upgrade vitforge."
        ) from error


def family_of(config: ModelConfig) -> Family:
    return next(family for family in FAMILIES if type(config) is family.model.config_type)

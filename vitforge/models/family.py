"""What the catalogue and the loader need to know about a family of models."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import Tensor, nn

from vitforge.models.base import Model, ModelConfig
from vitforge.models.steps import Backbone, Names

Tensors = dict[str, Tensor]
Rename = tuple[str, str | Callable[[re.Match[str]], str]]


@dataclass(frozen=True)
class Variant:
    """A built-in model."""

    config: ModelConfig
    timm_name: str | None = None
    timm_tag: str | None = None

    @property
    def hub_id(self) -> str | None:
        """Where the published weights are, if there are any."""
        return self.timm_tag and f"timm/{self.timm_name}.{self.timm_tag}"


@dataclass(frozen=True)
class Layout:
    """How one library names a family's tensors.

    `marker` is a tensor's name that only this layout has. `renames` are regular-expression
    substitutions that give timm's names, applied in order; a part of a stacked tensor is renamed
    to, say, `qkv#q`. `convert` takes a tensor with its new name, and rearranges its values.
    `split` then gives the tensors that it stands for, where we hold it in parts.
    Where two layouts share a marker, `fits` tells them apart, from all the names in the checkpoint
    and the prefix that the marker stands under.
    """

    origin: str
    marker: str
    renames: tuple[Rename, ...] = ()
    convert: Callable[[str, Tensor], Tensor] | None = None
    split: Callable[[str, Tensor], Tensors] = lambda name, tensor: {name: tensor}
    fits: Callable[[Collection[str], str], bool] = lambda names, prefix: True


@dataclass(frozen=True)
class Family:
    """The first of `layouts` that fits a checkpoint is used.

    `walk` writes a folded model as the steps of a fused program.
    `config_from_tensors` reads the architecture from the tensors' shapes, given the input size if
    it is known. Without it, a checkpoint that names no architecture is matched against `variants`.
    `unsaved_tensors` finds what that needs of a live module, beyond its state_dict().
    """

    model: type[Model]
    variants: dict[str, Variant]
    layouts: tuple[Layout, ...]
    walk: Callable[[Model, Names], Backbone]
    config_from_tensors: Callable[[Tensors, tuple[int, int] | None], ModelConfig] | None = None
    unsaved_tensors: Callable[[nn.Module], Tensors] = lambda module: {}

    @property
    def name(self) -> str:
        return self.model.family

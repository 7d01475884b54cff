"""What the pipeline needs from a model family."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

# Marks a config field that is stored only when it is not at its default.
OPTIONAL = {"optional": True}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Fields are stored by name in bundles. Never rename one.

    Give a new one a default, and `metadata=OPTIONAL` so that other models' bundles stay the same.
    """

    depths: tuple[int, ...]
    heads: tuple[int, ...]
    size: tuple[int, int] = (224, 224)
    num_classes: int = 1000
    drop_path_rate: float = 0.0

    def as_in_library(self, origin: str) -> "ModelConfig":
        """This config, adjusted to compute what the library `origin` does with the same weights."""
        return self

    def with_outputs_of(self, tensors: dict[str, Tensor]) -> "ModelConfig":
        """This config, with just those norms before its outputs that timm-layout `tensors` have."""
        return self

    def drop_rates(self) -> list[list[float]]:
        """Each stage's stochastic-depth rates, rising evenly from 0 through the network."""
        rates = torch.linspace(0, self.drop_path_rate, sum(self.depths), device="cpu")
        return [stage.tolist() for stage in rates.split(self.depths)]


class Model(nn.Module):
    """A trainable classifier: normalised float [B, 3, H, W] -> logits [B, classes]."""

    family: ClassVar[str]
    config_type: ClassVar[type[ModelConfig]]
    head_name: ClassVar[str]

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def num_classes(self) -> int:
        """0 for a backbone with no head."""
        return self.config.num_classes

    @property
    def has_embedding(self) -> bool:
        """False for a backbone that was trained to give only its pyramid."""
        return True

    def forward(self, images: Tensor) -> Tensor:
        return self.get_classifier()(self.embedding(images))

    def get_classifier(self) -> nn.Module:
        return self.get_submodule(self.head_name)

    def embedding(self, images: Tensor) -> Tensor:
        """[B, C]: what the head reads."""
        raise NotImplementedError

    def pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        """Each stage's map, [B, C, H, W], at strides 4, 8, 16 and 32."""
        raise NotImplementedError

    def make_head(self, width: int) -> nn.Module:
        return nn.Linear(width, self.num_classes) if self.num_classes else nn.Identity()

    @torch.no_grad()
    def swap_red_and_blue_(self) -> None:
        """Make a model that was trained on BGR images take RGB."""
        first = next(module for module in self.modules() if isinstance(module, nn.Conv2d))
        first.weight.copy_(first.weight.flip(1))

    def fold_(self) -> None:
        """Fold constants into neighbouring weights, in place. The function stays the same."""
        raise NotImplementedError

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return timm-layout `tensors` in the shapes this model holds."""
        raise NotImplementedError

    def initialise_(self) -> None:
        """Draw the starting weights that the Swin and PVT papers train from."""
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
            elif isinstance(module, nn.Conv2d):
                fan_out = module.weight[0, 0].numel() * module.out_channels // module.groups
                nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5)
            else:
                continue
            if module.bias is not None:
                nn.init.zeros_(module.bias)

"""The shape of an EPVT or PVTv2."""

from dataclasses import dataclass
from typing import Literal

from vitforge.errors import InputError
from vitforge.models.base import ModelConfig


@dataclass(frozen=True, kw_only=True)
class EpvtConfig(ModelConfig):
    widths: tuple[int, ...]
    expansions: tuple[int, ...] = (8, 8, 4, 4)
    reduction: Literal["pool", "conv"] = "pool"
    reduction_ratios: tuple[int, ...] = (8, 4, 2, 1)
    kernel_size: int = 3
    lpm: bool = True
    sif_conv: bool = True
    cffn_conv: bool = True
    attention_norm: Literal["after", "before"] = "after"
    activation: Literal["relu", "gelu"] = "relu"
    relu_before_conv: bool = False
    # PVTv2 was trained with one epsilon in block and stage norms, and another after convolutions.
    block_eps: float = 1e-6
    embedding_eps: float = 1e-5

    def __post_init__(self) -> None:
        for name, allowed in (
            ("kernel_size", (3, 5, 7)),
            ("reduction", ("pool", "conv")),
            ("attention_norm", ("after", "before")),
            ("activation", ("relu", "gelu")),
        ):
            if getattr(self, name) not in allowed:
                raise InputError(
                    f"EPVT has no {name} {getattr(self, name)!r}. Use one of {allowed}."
                )

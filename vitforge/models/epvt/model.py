"""EPVT (Zhang et al., Computer Science 51(2), 2024) and PVTv2, which is a configuration of it.

Maps are [B, H, W, C] throughout. Parameters that PVTv2 shares are named as in timm.
docs/models.md states how the paper's gaps are read.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from vitforge.models import ops
from vitforge.models.base import Model
from vitforge.models.epvt.config import EpvtConfig
from vitforge.models.folding import fold_norm, scale_outputs

POOLED_SIDE = 7


def _depthwise(width: int, kernel_size: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, kernel_size, padding=kernel_size // 2, groups=width)


class LocalBranch(nn.Module):
    """LN(DW(x)): the branch of LPM, and the local half of SIF."""

    def __init__(self, config: EpvtConfig, width: int) -> None:
        super().__init__()
        self.dwconv, self.norm = (
            _depthwise(width, config.kernel_size),
            nn.LayerNorm(width, config.block_eps),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(ops.convolve(self.dwconv, x))


class ReducedAttention(nn.Module):
    """Queries from every token; keys and values from a pooled or strided map."""

    def __init__(self, config: EpvtConfig, stage: int) -> None:
        super().__init__()
        width, ratio = config.widths[stage], config.reduction_ratios[stage]
        self.heads = config.heads[stage]
        self.scale = (width // self.heads) ** -0.5
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.sr: nn.Linear | nn.Conv2d | None = None
        if config.reduction == "pool":
            self.sr = nn.Linear(width, width)  # a 1x1 convolution, channels last
        elif ratio > 1:
            self.sr = nn.Conv2d(width, width, ratio, stride=ratio)
        if self.sr is not None:
            self.norm = nn.LayerNorm(width, config.embedding_eps)

    def reduce(self, x: Tensor) -> Tensor:
        if isinstance(self.sr, nn.Linear):
            return F.gelu(self.norm(self.sr(ops.adaptive_pool(x, POOLED_SIDE))))
        return x if self.sr is None else self.norm(ops.convolve(self.sr, x))

    def forward(self, x: Tensor) -> Tensor:
        keys_values = self.kv(self.reduce(x))
        return self.proj(ops.pooled_attention(self.q(x), keys_values, self.heads, self.scale))


class Cffn(nn.Module):
    def __init__(self, config: EpvtConfig, stage: int) -> None:
        super().__init__()
        width = config.widths[stage]
        hidden = width * config.expansions[stage]
        self.fc1, self.fc2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dwconv = _depthwise(hidden, config.kernel_size) if config.cffn_conv else None
        self.relu_before_conv, self.activation = config.relu_before_conv, config.activation

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        if self.relu_before_conv:
            x = F.relu(x)
        if self.dwconv is not None:
            x = ops.convolve(self.dwconv, x)
        return self.fc2(F.relu(x) if self.activation == "relu" else F.gelu(x))


class Block(nn.Module):
    def __init__(self, config: EpvtConfig, stage: int, drop_rate: float) -> None:
        super().__init__()
        width = config.widths[stage]
        self.drop_rate, self.norm_first = drop_rate, config.attention_norm == "before"
        self.lpm = LocalBranch(config, width) if config.lpm else None
        self.sif = LocalBranch(config, width) if config.sif_conv else None
        self.norm1, self.attn = (
            nn.LayerNorm(width, config.block_eps),
            ReducedAttention(config, stage),
        )
        self.norm2, self.mlp = nn.LayerNorm(width, config.block_eps), Cffn(config, stage)

    def forward(self, x: Tensor) -> Tensor:
        if self.lpm is not None:
            x = x + self.lpm(x)
        mixed = self.attn(self.norm1(x)) if self.norm_first else self.norm1(self.attn(x))
        if self.sif is not None:
            mixed = mixed + self.sif(x)
        x = x + ops.drop_path(mixed, self.drop_rate, self.training)
        return x + ops.drop_path(self.mlp(self.norm2(x)), self.drop_rate, self.training)

    def fold_(self) -> None:
        attn = self.attn
        scale_outputs(attn.q, attn.q.out_features, attn.scale)
        attn.scale = 1.0
        if isinstance(attn.sr, nn.Conv2d):
            attn.norm = fold_norm(attn.norm, attn.kv)
        self.norm2 = fold_norm(self.norm2, self.mlp.fc1)


class PatchEmbedding(nn.Module):
    def __init__(self, config: EpvtConfig, stage: int) -> None:
        super().__init__()
        channels, side, stride = (config.widths[stage - 1], 3, 2) if stage else (3, 7, 4)
        self.proj = nn.Conv2d(channels, config.widths[stage], side, stride, padding=side // 2)
        self.norm = nn.LayerNorm(config.widths[stage], config.embedding_eps)

    def forward(self, channels_first: Tensor) -> Tensor:
        return self.norm(self.proj(channels_first).permute(0, 2, 3, 1))


class Stage(nn.Module):
    def __init__(self, config: EpvtConfig, stage: int) -> None:
        super().__init__()
        width = config.widths[stage]
        self.downsample = PatchEmbedding(config, stage) if stage else None
        self.blocks = nn.Sequential(*(Block(config, stage, r) for r in config.drop_rates()[stage]))
        self.norm = nn.LayerNorm(width, config.block_eps)

    def forward(self, x: Tensor) -> Tensor:
        if self.downsample is not None:
            x = self.downsample(x.permute(0, 3, 1, 2))
        return self.norm(self.blocks(x))


class Epvt(Model):
    family = "epvt"
    config_type = EpvtConfig
    head_name = "head"
    config: EpvtConfig

    def __init__(self, config: EpvtConfig) -> None:
        super().__init__(config)
        self.patch_embed = PatchEmbedding(config, 0)
        self.stages = nn.Sequential(*(Stage(config, stage) for stage in range(len(config.depths))))
        self.head = self.make_head(config.widths[-1])
        self.initialise_()

    def embedding(self, images: Tensor) -> Tensor:
        return self.stages(self.patch_embed(images)).mean((1, 2))

    def pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        x, maps = self.patch_embed(images), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x.permute(0, 3, 1, 2))
        return tuple(maps)

    def fold_(self) -> None:
        for module in list(self.modules()):
            if isinstance(module, Block):
                module.fold_()

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        def is_pointwise(name: str, tensor: Tensor) -> bool:
            return name.endswith("attn.sr.weight") and tensor.shape[2:] == (1, 1)

        return {name: t.flatten(1) if is_pointwise(name, t) else t for name, t in tensors.items()}

"""Swin Transformer V2 (Liu et al., CVPR 2022), with parameters named as in timm.

It has Swin's windows and stages. It differs in three ways: each norm comes after its layer, scores
are cosines times a learned scale, and a small MLP makes the position bias from each offset.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models import ops
from vitforge.models.swin import model as v1
from vitforge.models.swin.windows import Order
from vitforge.models.swin_v2 import positions
from vitforge.models.swin_v2.config import COORDINATES, SHIFT, UNKNOWN_WINDOW, SwinV2Config

_POSITION_WIDTH, _LARGEST_BIAS, _LARGEST_SCALE = 512, 16, 100


class CosineAttention(v1.WindowedLayer):
    relative_coords_table: Tensor
    folded_table: Tensor | None

    def __init__(self, config: SwinV2Config, stage: int, block: int, held: Order) -> None:
        super().__init__(config, stage, block, held, qkv_bias=False, masked=config.masked)
        width = self.proj.in_features
        self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(width)) for _ in range(2))
        self.logit_scale = nn.Parameter(torch.full((self.heads, 1, 1), math.log(10)))
        self.cpb_mlp = nn.Sequential(
            nn.Linear(2, _POSITION_WIDTH),
            nn.ReLU(),
            nn.Linear(_POSITION_WIDTH, self.heads, bias=False),
        )
        # No weight shows the windows, so these two are saved with the weights.
        table = positions.coordinates(config.stage_window(stage), config.pretrained_window(stage))
        shift = torch.tensor(config.shift(stage, block), dtype=torch.float32, device="cpu")
        self.register_buffer("relative_coords_table", table)
        self.register_buffer("shift_size", shift)
        self.register_buffer("folded_table", None, persistent=False)

    def scales(self) -> Tensor:
        """[heads]: what each head's cosines are multiplied by."""
        return self.logit_scale.flatten().clamp(max=math.log(_LARGEST_SCALE)).exp()

    def bias_table(self) -> Tensor:
        if self.folded_table is not None:
            return self.folded_table
        table = _LARGEST_BIAS * self.cpb_mlp(self.relative_coords_table).flatten(0, 2).sigmoid()
        # Softmax ignores a constant, and FP16 holds the biases that count best if they are near 0.
        return table - table.amax(0).detach()

    def qkv_bias(self) -> Tensor:
        """Keys have none."""
        return torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(tokens)
        if self.qkv.bias is None:
            qkv = qkv + self.qkv_bias()
        # Padding is zeros, whose projection is the bias.
        qkv = self.pad(qkv, self.qkv_bias())
        return self.proj(self.unpad(cosine_attention(qkv, self.bias(), self.scales())))

    @torch.no_grad()
    def fold_(self) -> None:
        self.qkv.bias = nn.Parameter(self.qkv_bias())
        # With no layers left in the MLP, calibration does not take them for ones to quantise.
        self.folded_table, self.cpb_mlp = self.bias_table(), nn.Sequential()


def cosine_attention(qkv: Tensor, bias: Tensor, scales: Tensor) -> Tensor:
    """As `ops.window_attention`, but a score is a cosine times its head's entry in `scales`."""
    length, width, heads = qkv.shape[1], qkv.shape[2] // 3, len(scales)
    groups, area, head_size = bias.shape[1], bias.shape[2], width // heads
    q, k, v = qkv.reshape(-1, area, 3 * heads, head_size).permute(0, 2, 1, 3).chunk(3, dim=1)
    q, k, v = (part.reshape(-1, groups, area, head_size) for part in (q, k, v))
    q = F.normalize(q, dim=-1) * scales.repeat(groups // heads)[:, None, None].to(q.dtype)
    k = F.normalize(k, dim=-1)
    mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=bias.to(q.dtype), scale=1.0)
    return mixed.reshape(-1, heads, area, head_size).permute(0, 2, 1, 3).reshape(-1, length, width)


class Block(v1.BlockLayers):
    attention_type = CosineAttention
    attn: CosineAttention

    def forward(self, x: Tensor) -> Tensor:
        x = self.reorder(x)
        x = x + ops.drop_path(self.norm1(self.attn(x)), self.drop_rate, self.training)
        return x + ops.drop_path(self.norm2(self.mlp(x)), self.drop_rate, self.training)

    def fold_(self) -> None:
        self.attn.fold_()


class PatchMerging(v1.PatchMerging):
    def __init__(self, config: SwinV2Config, stage: int) -> None:
        super().__init__(config, stage)
        self.norm = nn.LayerNorm(self.reduction.out_features)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(self.reduction(self.joined(tokens)))

    def fold_(self) -> None:
        """Every folded layer has a bias, since quantisation writes its corrections there."""
        self.reduction.bias = nn.Parameter(torch.zeros_like(self.norm.bias))


class SwinV2(v1.Swin):
    family = "swin_v2"
    config_type = SwinV2Config
    block_type, merging_type = Block, PatchMerging
    config: SwinV2Config

    def __init__(self, config: SwinV2Config) -> None:
        if config.window == UNKNOWN_WINDOW:
            raise InputError(
                "These are a Swin V2's weights, which fit any window, and nothing here says which "
                "they were trained with. Name the model with --arch (swin_v2_tiny or "
                "swin_v2_tiny_window16, for example), or give its folder or the module itself."
            )
        super().__init__(config)

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A stored table of offsets is used if it is for this window. Otherwise ours is."""
        config, adapted, own = self.config, dict(tensors), self.state_dict()
        if (first := tensors.get(COORDINATES.format(0, 0))) is not None:
            stored = positions.window_of(first)
            if stored != config.stage_window(0) and max(stored) != config.window:
                raise InputError(
                    f"These weights were saved with {stored[0]}x{stored[1]} windows, not "
                    f"{config.window}x{config.window}. Leave out --arch, or name their model."
                )
        for stage, depth in enumerate(config.depths):
            for block in range(depth):
                table, shift = COORDINATES.format(stage, block), SHIFT.format(stage, block)
                if table not in tensors or tensors[table].shape != own[table].shape:
                    adapted[table] = own[table]
                adapted[shift] = own[shift]
        return adapted

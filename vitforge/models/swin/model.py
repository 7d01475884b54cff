"""Swin Transformer (Liu et al., ICCV 2021), with parameters named as in timm.

Only attention cares where a token is, so tokens stay in window order through the whole network,
and un-window, un-roll, roll and window between two blocks are one constant gather.
"""

import math
import warnings
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitforge.errors import InputError
from vitforge.models import ops
from vitforge.models.base import Model
from vitforge.models.folding import fold_norm, scale_outputs
from vitforge.models.swin import windows
from vitforge.models.swin.config import PATCH, TABLE, SwinConfig
from vitforge.models.swin.windows import PAD, Order


class Reorder(nn.Module):
    """The constant gather from one token order to another."""

    index: Tensor
    is_pad: Tensor | None

    def __init__(self, held: Order, wanted: Order) -> None:
        super().__init__()
        self.is_identity = np.array_equal(held, wanted)
        is_pad = torch.from_numpy(wanted == PAD)[:, None] if PAD in wanted else None
        index = torch.from_numpy(windows.positions(held, wanted))
        self.register_buffer("index", index, persistent=False)
        self.register_buffer("is_pad", is_pad, persistent=False)

    def forward(self, tokens: Tensor, fill: Tensor | None = None) -> Tensor:
        if self.is_identity:
            return tokens
        if fill is None:
            fill = torch.zeros((), dtype=tokens.dtype, device=tokens.device)
        return ops.take_tokens(tokens, self.index, self.is_pad, fill.to(tokens.dtype))


class WindowedLayer(nn.Module):
    """The projections, windows and masks of attention, whichever way it scores."""

    relative_positions: Tensor
    mask: Tensor | None

    def __init__(
        self,
        config: SwinConfig,
        stage: int,
        block: int,
        held: Order,
        qkv_bias: bool = True,
        masked: float = windows.MASKED,
    ) -> None:
        super().__init__()
        width, self.heads = config.width * 2**stage, config.heads[stage]
        grid, window = config.grid(stage), config.stage_window(stage)
        shift = config.shift(stage, block)
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)
        # Both are the identity unless the windows need padding: see SwinConfig.token_order.
        windowed = config.window_order(stage, block).ravel()
        self.pad, self.unpad = Reorder(held, windowed), Reorder(windowed, held)
        relative = torch.from_numpy(windows.relative_positions(window))
        mask = None
        if any(shift):
            mask = torch.from_numpy(windows.shift_mask(grid, window, shift, masked))
        self.register_buffer("relative_positions", relative, persistent=False)
        self.register_buffer("mask", mask, persistent=False)

    def bias_table(self) -> Tensor:
        """[offsets, heads]: the bias for each offset between two tokens of a window."""
        raise NotImplementedError

    def position_bias(self) -> Tensor:
        """[heads, N, N]."""
        return self.bias_table()[self.relative_positions].permute(2, 0, 1)

    def bias(self) -> Tensor:
        """Position bias plus shift mask, [1, heads or windows * heads, N, N]."""
        bias = self.position_bias()
        if self.mask is not None:
            bias = (bias + self.mask[:, None]).flatten(0, 1)
        return bias[None].contiguous()


class WindowAttention(WindowedLayer):
    folded_padding: Tensor | None

    def __init__(self, config: SwinConfig, stage: int, block: int, held: Order) -> None:
        super().__init__(config, stage, block, held)
        rows, columns = config.stage_window(stage)
        self.scale = (self.proj.in_features // self.heads) ** -0.5
        table = torch.empty((2 * rows - 1) * (2 * columns - 1), self.heads)
        self.relative_position_bias_table = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        self.register_buffer("folded_padding", None, persistent=False)

    def bias_table(self) -> Tensor:
        return self.relative_position_bias_table

    def forward(self, tokens: Tensor) -> Tensor:
        # Padding is zeros after the norm, whose projection is the unfolded bias. Inserting that
        # after qkv keeps it right whatever folding or INT8 does to the layer's input.
        padding = self.qkv.bias if self.folded_padding is None else self.folded_padding
        qkv = self.pad(self.qkv(tokens), padding)
        return self.proj(self.unpad(ops.window_attention(qkv, self.bias(), self.heads, self.scale)))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class BlockLayers(nn.Module):
    """A block's layers, whichever order it applies them in."""

    attention_type: ClassVar[Callable[..., WindowedLayer]]

    def __init__(self, config: SwinConfig, stage: int, block: int) -> None:
        super().__init__()
        width, order = config.width * 2**stage, config.token_order(stage, block)
        self.drop_rate = config.drop_rates()[stage][block]
        self.reorder = Reorder(config.token_order(stage, max(block - 1, 0)), order)
        self.norm1 = nn.LayerNorm(width)
        self.attn = type(self).attention_type(config, stage, block, order)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width)

    def fold_(self) -> None:
        raise NotImplementedError


class Block(BlockLayers):
    attention_type = WindowAttention
    attn: WindowAttention

    def forward(self, x: Tensor) -> Tensor:
        x = self.reorder(x)
        x = x + ops.drop_path(self.attn(self.norm1(x)), self.drop_rate, self.training)
        return x + ops.drop_path(self.mlp(self.norm2(x)), self.drop_rate, self.training)

    def fold_(self) -> None:
        attn = self.attn
        scale_outputs(attn.qkv, attn.qkv.in_features, attn.scale)
        attn.scale, attn.folded_padding = 1.0, attn.qkv.bias.detach().clone()
        self.norm1 = fold_norm(self.norm1, attn.qkv)
        self.norm2 = fold_norm(self.norm2, self.mlp.fc1)


class PatchEmbedding(nn.Module):
    def __init__(self, config: SwinConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, config.width, PATCH, stride=PATCH)
        self.norm, self.padding = nn.LayerNorm(config.width), config.image_padding
        self.reorder = Reorder(windows.raster_order(config.grid(0)), config.token_order(0, 0))

    def forward(self, images: Tensor) -> Tensor:
        if any(self.padding):
            images = F.pad(images, (0, self.padding[1], 0, self.padding[0]))
        patches = self.proj(images)
        _, width, rows, columns = patches.shape
        return self.norm(self.reorder(patches.reshape(-1, width, rows * columns).permute(0, 2, 1)))


class PatchMerging(nn.Module):
    """Joins 2x2 tokens of the stage before, emitting them in this stage's first order."""

    def __init__(self, config: SwinConfig, stage: int) -> None:
        super().__init__()
        width = config.width * 2**stage
        held = config.token_order(stage - 1, config.depths[stage - 1] - 1)
        wanted = windows.merge_order(config.grid(stage - 1))[config.token_order(stage, 0)]
        self.reorder, self.merged_shape = Reorder(held, wanted.ravel()), (len(wanted), 2 * width)
        self.norm, self.reduction = nn.LayerNorm(2 * width), nn.Linear(2 * width, width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.reduction(self.norm(self.joined(tokens)))

    def joined(self, tokens: Tensor) -> Tensor:
        return self.reorder(tokens).reshape(-1, *self.merged_shape)

    def fold_(self) -> None:
        self.norm = fold_norm(self.norm, self.reduction)


class Stage(nn.Module):
    def __init__(
        self, config: SwinConfig, stage: int, block: type[BlockLayers], merging: type[PatchMerging]
    ) -> None:
        super().__init__()
        self.downsample = merging(config, stage) if stage else nn.Identity()
        self.blocks = nn.Sequential(*(block(config, stage, i) for i in range(config.depths[stage])))
        self.grid, last = config.grid(stage), config.token_order(stage, config.depths[stage] - 1)
        self.to_raster = Reorder(last, windows.raster_order(self.grid))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks(self.downsample(tokens))

    def as_map(self, tokens: Tensor) -> Tensor:
        return self.to_raster(tokens).permute(0, 2, 1).reshape(-1, tokens.shape[2], *self.grid)


class Swin(Model):
    family = "swin"
    config_type = SwinConfig
    head_name = "head.fc"
    block_type: ClassVar[type[BlockLayers]] = Block
    merging_type: ClassVar[type[PatchMerging]] = PatchMerging
    config: SwinConfig

    def __init__(self, config: SwinConfig) -> None:
        super().__init__(config)
        stages = range(len(config.depths))
        width = config.width * 2 ** stages[-1]
        self.patch_embed = PatchEmbedding(config)
        self.layers = nn.Sequential(
            *(Stage(config, stage, self.block_type, self.merging_type) for stage in stages)
        )
        self.norm = nn.LayerNorm(width, elementwise_affine=config.final_norm)
        self.head = nn.ModuleDict({"fc": self.make_head(width)})
        self.map_norms = nn.ModuleDict(
            {str(stage): nn.LayerNorm(config.width * 2**stage) for stage in config.map_norms}
        )
        self.initialise_()

    @property
    def has_embedding(self) -> bool:
        return self.config.final_norm

    def embedding(self, images: Tensor) -> Tensor:
        return self.norm(self.layers(self._patches(images))).mean(1)

    def pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        tokens, maps = self._patches(images), []
        for number, stage in self.layers.named_children():
            assert isinstance(stage, Stage)
            tokens = stage(tokens)
            normed = self.map_norms[number](tokens) if number in self.map_norms else tokens
            maps.append(stage.as_map(normed))
        return tuple(maps)

    def fold_(self) -> None:
        for module in list(self.modules()):
            if isinstance(module, BlockLayers | PatchMerging):
                module.fold_()

    def adapt_weights(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        adapted = dict(tensors)
        for stage, depth in enumerate(self.config.depths):
            for name in {TABLE.format(stage, block) for block in range(depth)} & tensors.keys():
                adapted[name] = _fit_table(tensors[name], self.config, stage)
        return adapted

    def _patches(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.config.size:
            raise InputError(
                f"This Swin's windows are laid out for {self.config.size} images, not "
                f"{tuple(images.shape[2:])}. Create it with size={tuple(images.shape[2:])}."
            )
        return self.patch_embed(images)


def _fit_table(table: Tensor, config: SwinConfig, stage: int) -> Tensor:
    """Resample a bias table for a map smaller than the window, by timm's own rule."""
    window, side = config.stage_window(stage), math.isqrt(len(table))
    rows = (2 * window[0] - 1) * (2 * window[1] - 1)
    # A table for a larger window than the config's is another architecture, which loading refuses.
    if len(table) == rows or side >= 2 * config.window:
        return table
    if config.windowing != "timm" or side**2 != len(table):
        raise InputError(
            f"At size {config.size}, stage {stage + 1} has a {window[0]}x{window[1]} "
            "window, which these weights were not trained with and their own library cannot give "
            "them. Export them at the size they were trained at, or a larger one."
        )
    from timm.layers import resize_rel_pos_bias_table

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # about timm's own use of torch
        return resize_rel_pos_bias_table(table.float().cpu(), window, (rows, table.shape[1]))

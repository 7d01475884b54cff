"""Swin through the fused kernels. Tokens stay in row-major order, so nothing is ever gathered."""

import torch
from torch import Tensor

from vitforge.kernels import mlp, window_block
from vitforge.kernels.attention import Windows, window_attention
from vitforge.kernels.launching import Launcher
from vitforge.kernels.layers import Head, Norm, Projection, Quantised, half_weights
from vitforge.kernels.stem import Stem, embed
from vitforge.models.pixels import PixelModel
from vitforge.models.swin import model as swin
from vitforge.models.swin import windows


class _Block:
    """Two kernels in the narrow stages. In the wide ones, products with their epilogues."""

    def __init__(self, block: swin.Block, order: Tensor, quantised: Quantised) -> None:
        attn, fc1, fc2 = block.attn, block.mlp.fc1, block.mlp.fc2
        assert attn.folded_padding is not None
        self._heads, self._eps = attn.heads, block.norm1.eps
        self._windows = Windows.of(order, attn.bias(), attn.heads, attn.folded_padding)
        self._whole_attention = self._whole_mlp = None
        if window_block.fits(fc1.in_features, attn.heads, order.shape[1]):
            self._whole_attention = half_weights(attn.qkv), half_weights(attn.proj)
        else:
            self._qkv = Projection(attn.qkv, quantised, block.norm1)
            self._proj = Projection(attn.proj, quantised)
        if mlp.fits(fc1.in_features):
            self._whole_mlp = half_weights(fc1), half_weights(fc2)
        else:
            self._fc1, self._fc2 = (
                Projection(fc1, quantised, block.norm2),
                Projection(fc2, quantised),
            )

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        if self._whole_attention:
            x = window_block.window_block(
                launch, x, *self._whole_attention, self._windows, self._heads, self._eps
            )
        else:
            mixed = window_attention(launch, self._qkv(launch, x), self._windows, self._heads)
            if not self._whole_mlp:
                rows = self._fc1.prepare(launch, x, branch=self._proj(launch, mixed))
                return self._fc2(launch, self._fc1(launch, rows, "gelu"), residual=rows.summed)
            x = self._proj(launch, mixed, residual=x)
        assert self._whole_mlp, "the MLP kernel takes every width that the attention one does"
        return mlp.mlp(launch, x, *self._whole_mlp, self._eps)


class _Merging:
    def __init__(self, merging: swin.PatchMerging, order: Tensor, quantised: Quantised) -> None:
        self._order, self._reduction = (
            order.int(),
            Projection(merging.reduction, quantised, merging.norm),
        )

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        return self._reduction(launch, self._reduction.prepare(launch, x, merge=self._order))


class FusedSwin:
    def __init__(self, folded: PixelModel, quantised: Quantised) -> None:
        model = folded.model
        assert isinstance(model, swin.Swin)
        config, embedding = model.config, model.patch_embed

        def on_device(order: windows.Order) -> Tensor:
            return torch.from_numpy(order).contiguous().to(folded.gain.device)

        self._stem = Stem.of(embedding.proj, embedding.norm, folded.offset, folded.gain)
        self._padding = config.image_padding
        self._steps: list[_Block | _Merging] = []
        for number, stage in enumerate(model.layers):
            assert isinstance(stage, swin.Stage)
            if isinstance(stage.downsample, swin.PatchMerging):
                order = windows.merge_order(config.grid(number - 1))
                self._steps.append(_Merging(stage.downsample, on_device(order), quantised))
            for index, block in enumerate(stage.blocks):
                assert isinstance(block, swin.Block)
                order = config.window_order(number, index)
                self._steps.append(_Block(block, on_device(order), quantised))
        self._norm, self._head = Norm(model.norm), Head(model.get_classifier())

    def __call__(self, launch: Launcher, images: Tensor) -> Tensor:
        x = embed(launch, images, self._stem, self._padding).flatten(1, 2)
        for step in self._steps:
            x = step(launch, x)
        return self._head(self._norm(launch, x))

"""A folded Swin as the steps of a fused program.

The model keeps its tokens in window order. A program keeps them in row-major order, since its
kernels reach each token through the windows' indices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from vitforge.engines.fused import program
from vitforge.models import steps
from vitforge.models.base import Model
from vitforge.models.swin import windows
from vitforge.models.swin.model import Block, BlockLayers, PatchMerging, Stage, Swin

# Makes the step for a merge or a block, given the tokens that it joins or each window's tokens.
StepMaker = Callable[[nn.Module, windows.Order, steps.Names], program.Step]


def walk(model: Model, names: steps.Names) -> steps.Backbone:
    return walk_stages(model, names, _merge, window_block)


def walk_stages(
    model: Model, names: steps.Names, merge_step: StepMaker, block_step: StepMaker
) -> steps.Backbone:
    assert isinstance(model, Swin)
    config, stages = model.config, []
    for number, stage in enumerate(model.layers):
        assert isinstance(stage, Stage)
        found: list[program.Step] = []
        if number:
            order = windows.merge_order(config.grid(number - 1))
            found.append(merge_step(stage.downsample, order, names))
        for index, block in enumerate(stage.blocks):
            found.append(block_step(block, config.window_order(number, index), names))
        stages.append(found)
    stem = steps.convolution(model.patch_embed.proj, model.patch_embed.norm, names)
    map_norms = {
        int(stage): steps.norm(norm)
        for stage, norm in model.map_norms.items()
        if isinstance(norm, nn.LayerNorm)
    }
    return steps.Backbone(stem, stages, (steps.norm(model.norm),), config.image_padding, map_norms)


def _merge(merging: nn.Module, order: windows.Order, names: steps.Names) -> program.Merge:
    assert isinstance(merging, PatchMerging)
    layer = steps.linear(merging.reduction, names)
    return program.Merge(order.astype(np.int32), merging.norm.eps, layer)


def window_block(block: nn.Module, order: windows.Order, names: steps.Names) -> program.WindowBlock:
    assert isinstance(block, Block) and block.attn.folded_padding is not None
    fill = steps.array(block.attn.folded_padding)
    return program.WindowBlock(
        **windowed_fields(block, order, names), fill=fill, eps=block.norm1.eps
    )


def windowed_fields(block: BlockLayers, order: windows.Order, names: steps.Names) -> dict[str, Any]:
    """The fields of a `program.Windowed`, but for `fill`."""
    attn, area = block.attn, order.shape[1]
    # However many windows there are, a shift gives them at most four different masks.
    every_mask = torch.zeros(1, area, area) if attn.mask is None else attn.mask
    masks, kinds = every_mask.unique(dim=0, return_inverse=True)
    return {
        "windows": order.astype(np.int32),
        "kinds": steps.array(kinds.expand(len(order)).int()),
        "masks": steps.array(masks),
        "bias": steps.array(attn.position_bias()),
        "heads": attn.heads,
        "qkv": steps.linear(attn.qkv, names),
        "proj": steps.linear(attn.proj, names),
        "fc1": steps.linear(block.mlp.fc1, names),
        "fc2": steps.linear(block.mlp.fc2, names),
    }

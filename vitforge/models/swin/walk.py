"""A folded Swin as the steps of a fused program.

The model keeps its tokens in window order. A program keeps them in row-major order, since its
kernels reach each token through the windows' indices.
"""

import numpy as np
import torch

from vitforge.engines.fused import program
from vitforge.models import steps
from vitforge.models.base import Model
from vitforge.models.swin import windows
from vitforge.models.swin.model import Block, PatchMerging, Stage, Swin


def walk(model: Model, names: steps.Names) -> steps.Backbone:
    assert isinstance(model, Swin)
    config, stages = model.config, []
    for number, stage in enumerate(model.layers):
        assert isinstance(stage, Stage)
        found: list[program.Step] = []
        if isinstance(merging := stage.downsample, PatchMerging):
            order = windows.merge_order(config.grid(number - 1)).astype(np.int32)
            layer = steps.linear(merging.reduction, names)
            found.append(program.Merge(order, merging.norm.eps, layer))
        for index, block in enumerate(stage.blocks):
            assert isinstance(block, Block)
            found.append(window_block(block, config.window_order(number, index), names))
        stages.append(found)
    stem = steps.convolution(model.patch_embed.proj, model.patch_embed.norm, names)
    map_norms = {
        int(stage): steps.norm(norm)
        for stage, norm in model.map_norms.items()
        if isinstance(norm, torch.nn.LayerNorm)
    }
    return steps.Backbone(stem, stages, (steps.norm(model.norm),), config.image_padding, map_norms)


def window_block(block: Block, order: windows.Order, names: steps.Names) -> program.WindowBlock:
    attn, area = block.attn, order.shape[1]
    assert attn.folded_padding is not None
    # However many windows there are, a shift gives them at most four different masks.
    every_mask = torch.zeros(1, area, area) if attn.mask is None else attn.mask
    masks, kinds = every_mask.unique(dim=0, return_inverse=True)
    return program.WindowBlock(
        windows=order.astype(np.int32),
        kinds=steps.array(kinds.expand(len(order)).int()),
        masks=steps.array(masks),
        bias=steps.array(attn.position_bias()),
        fill=steps.array(attn.folded_padding),
        heads=attn.heads,
        eps=block.norm1.eps,
        qkv=steps.linear(attn.qkv, names),
        proj=steps.linear(attn.proj, names),
        fc1=steps.linear(block.mlp.fc1, names),
        fc2=steps.linear(block.mlp.fc2, names),
    )

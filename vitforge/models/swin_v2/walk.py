"""A folded Swin V2 as the steps of a fused program."""

import numpy as np
from torch import nn

from vitforge.engines.fused import program
from vitforge.models import steps
from vitforge.models.base import Model
from vitforge.models.swin.walk import walk_stages, windowed_fields
from vitforge.models.swin.windows import Order
from vitforge.models.swin_v2.model import Block, PatchMerging


def walk(model: Model, names: steps.Names) -> steps.Backbone:
    return walk_stages(model, names, _merge, _cosine_block)


def _merge(merging: nn.Module, order: Order, names: steps.Names) -> program.PostNormMerge:
    assert isinstance(merging, PatchMerging)
    layer = steps.linear(merging.reduction, names)
    return program.PostNormMerge(order.astype(np.int32), layer, steps.norm(merging.norm))


def _cosine_block(block: nn.Module, order: Order, names: steps.Names) -> program.CosineBlock:
    assert isinstance(block, Block)
    return program.CosineBlock(
        **windowed_fields(block, order, names),
        fill=steps.array(block.attn.qkv_bias()),
        scales=steps.array(block.attn.scales()),
        attention_norm=steps.norm(block.norm1),
        mlp_norm=steps.norm(block.norm2),
    )

"""A folded EPVT or PVTv2 as the steps of a fused program."""

import numpy as np
from torch import nn

from vitforge.engines.fused import program
from vitforge.models import steps
from vitforge.models.base import Model
from vitforge.models.epvt.model import POOLED_SIDE, Block, Epvt, LocalBranch, Stage


def walk(model: Model, names: steps.Names) -> steps.Backbone:
    assert isinstance(model, Epvt)
    stages = []
    for stage in model.stages:
        assert isinstance(stage, Stage)
        found: list[program.Step] = []
        if stage.downsample is not None:
            found.append(steps.convolution(stage.downsample.proj, stage.downsample.norm, names))
        for block in stage.blocks:
            assert isinstance(block, Block)
            found.append(_pooled_block(block, names))
        stages.append([*found, steps.norm(stage.norm)])
    stem = steps.convolution(model.patch_embed.proj, model.patch_embed.norm, names)
    return steps.Backbone(stem, stages)


def _pooled_block(block: Block, names: steps.Names) -> program.PooledBlock:
    attn, cffn = block.attn, block.mlp
    reduce: program.Pooling | program.Convolution | None = None
    if isinstance(attn.sr, nn.Linear):
        reduce = program.Pooling(POOLED_SIDE, steps.linear(attn.sr, names), steps.norm(attn.norm))
    elif attn.sr is not None:
        reduce = steps.convolution(attn.sr, attn.norm, names)
    # An MLP with no convolution gets a 1x1 one that changes nothing.
    identity = np.array([[1], [0]], np.float32).repeat(cffn.fc1.out_features, 1)
    return program.PooledBlock(
        lpm=_local_branch(block.lpm),
        sif=_local_branch(block.sif),
        norm=steps.norm(block.norm1),
        norm_first=block.norm_first,
        reduce=reduce,
        heads=attn.heads,
        q=steps.linear(attn.q, names),
        kv=steps.linear(attn.kv, names),
        proj=steps.linear(attn.proj, names),
        fc1=steps.linear(cffn.fc1, names),
        relu_before_filter=cffn.relu_before_conv,
        filter=steps.depthwise(cffn.dwconv) if cffn.dwconv else program.Depthwise(identity, 1),
        activation=cffn.activation,
        fc2=steps.linear(cffn.fc2, names),
    )


def _local_branch(branch: LocalBranch | None) -> program.LocalBranch | None:
    if branch is None:
        return None
    return program.LocalBranch(steps.depthwise(branch.dwconv), steps.norm(branch.norm))

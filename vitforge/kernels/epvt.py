"""EPVT and PVTv2 through the fused kernels, channels last throughout."""

import copy

import torch
from torch import Tensor, nn

from vitforge.errors import EngineError
from vitforge.kernels.attention import pooled_attention
from vitforge.kernels.launching import Launcher
from vitforge.kernels.layers import Head, Norm, Projection, Quantised, affine_of, half_weights
from vitforge.kernels.local import add_normed_branches, convolve_and_project, filter_taps
from vitforge.kernels.stem import Stem, embed
from vitforge.models import ops
from vitforge.models.epvt import model as epvt
from vitforge.models.pixels import PixelModel

MAX_WIDTH, MAX_HEAD = 512, 128


class _ConvAndNorm:
    """A dense convolution, left to cuDNN, and the norm after it."""

    def __init__(self, conv: nn.Conv2d, norm: nn.LayerNorm) -> None:
        self._conv, self._norm = copy.deepcopy(conv).half(), Norm(norm)
        self._conv.weight.data = self._conv.weight.contiguous(memory_format=torch.channels_last)

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        return self._norm(launch, ops.convolve(self._conv, x).contiguous())


class _PoolAndNorm:
    def __init__(self, layer: nn.Linear, norm: nn.LayerNorm, quantised: Quantised) -> None:
        self._projection, self._norm = Projection(layer, quantised), Norm(norm, "gelu")

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        if x.shape[1:3] != (epvt.POOLED_SIDE, epvt.POOLED_SIDE):
            pooled = nn.functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), epvt.POOLED_SIDE)
            x = pooled.permute(0, 2, 3, 1).contiguous()
        return self._norm(launch, self._projection(launch, x))


def _local(branch: epvt.LocalBranch | None) -> tuple[Tensor, Tensor] | None:
    if branch is None or (affine := affine_of(branch.norm)) is None:
        return None
    return filter_taps(branch.dwconv), affine


class _Block:
    def __init__(self, block: epvt.Block, quantised: Quantised) -> None:
        attn, cffn = block.attn, block.mlp
        self._lpm, self._sif, self._heads = _local(block.lpm), _local(block.sif), attn.heads
        self._eps = block.norm1.eps
        self._norm_before = Norm(block.norm1) if block.norm_first else None
        self._affine_after = None if block.norm_first else affine_of(block.norm1)
        self._reduce: _PoolAndNorm | _ConvAndNorm | None = None
        if isinstance(attn.sr, nn.Linear):
            self._reduce = _PoolAndNorm(attn.sr, attn.norm, quantised)
        elif attn.sr is not None:
            self._reduce = _ConvAndNorm(attn.sr, attn.norm)
        self._q, self._kv, self._proj = (
            Projection(x, quantised) for x in (attn.q, attn.kv, attn.proj)
        )

        self._fc1, self._fc2 = Projection(cffn.fc1, quantised, block.norm2), half_weights(cffn.fc2)
        self._activations = "relu" if cffn.relu_before_conv else None, cffn.activation
        ones = torch.ones_like(cffn.fc1.bias)
        self._taps = filter_taps(cffn.dwconv) if cffn.dwconv else torch.stack([ones, 0 * ones])

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        if self._lpm:
            x = add_normed_branches(launch, x, self._lpm, None, self._eps)
        source = self._norm_before(launch, x) if self._norm_before else x
        keys_values = self._kv(launch, self._reduce(launch, source) if self._reduce else source)
        mixed = pooled_attention(launch, self._q(launch, source), keys_values, self._heads)
        if self._sif or not self._norm_before:
            attended = (self._proj(launch, mixed), self._affine_after)
            x = add_normed_branches(launch, x, self._sif, attended, self._eps)
        else:
            x = self._proj(launch, mixed, residual=x)
        hidden = self._fc1(launch, x, self._activations[0])
        return convolve_and_project(launch, hidden, self._taps, self._activations[1], self._fc2, x)


class FusedEpvt:
    def __init__(self, folded: PixelModel, quantised: Quantised) -> None:
        model = folded.model
        assert isinstance(model, epvt.Epvt)
        for width, heads in zip(model.config.widths, model.config.heads, strict=True):
            if width > MAX_WIDTH or width // heads > MAX_HEAD:
                raise EngineError(
                    f"The fused kernels take EPVT widths to {MAX_WIDTH} and head sizes to "
                    f"{MAX_HEAD}, not {width} with {heads} heads. Use another backend."
                )
        self._stem = Stem.of(
            model.patch_embed.proj, model.patch_embed.norm, folded.offset, folded.gain
        )
        self._steps: list[_ConvAndNorm | _Block | Norm] = []
        for stage in model.stages:
            assert isinstance(stage, epvt.Stage)
            if stage.downsample is not None:
                self._steps.append(_ConvAndNorm(stage.downsample.proj, stage.downsample.norm))
            self._steps += [_Block(b, quantised) for b in stage.blocks if isinstance(b, epvt.Block)]
            self._steps.append(Norm(stage.norm))
        self._head = Head(model.head)

    def __call__(self, launch: Launcher, images: Tensor) -> Tensor:
        x = embed(launch, images, self._stem)
        for step in self._steps:
            x = step(launch, x)
        return self._head(x)

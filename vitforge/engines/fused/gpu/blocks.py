"""A program's two kinds of block, as kernel launches on channels-last maps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitforge.engines.fused import program
from vitforge.engines.fused.gpu.kernels import mlp, window_block
from vitforge.engines.fused.gpu.kernels.attention import Windows, pooled_attention, window_attention
from vitforge.engines.fused.gpu.kernels.local import add_normed_branches, convolve_and_project
from vitforge.engines.fused.gpu.launching import Launcher, upload
from vitforge.engines.fused.gpu.layers import Convolution, Norm, Projection, affine_of, half_weights


class WindowBlock:
    """Two kernels where it is narrow. Where it is wide, products with their epilogues.

    Attention reads and writes tokens through its windows' indices, so nothing is gathered.
    """

    def __init__(self, block: program.WindowBlock, device: torch.device) -> None:
        width, area = block.proj.bias.size, block.windows.shape[1]
        self._heads, self._eps, self._windows = block.heads, block.eps, Windows.of(block, device)
        self._whole_attention = self._whole_mlp = None
        if window_block.fits(width, block.heads, area):
            self._whole_attention = (
                half_weights(block.qkv, device),
                half_weights(block.proj, device),
            )
        else:
            self._qkv = Projection(block.qkv, device, block.eps)
            self._proj = Projection(block.proj, device)
        if mlp.fits(width) and block.fc1.bias.size == 4 * width:
            self._whole_mlp = half_weights(block.fc1, device), half_weights(block.fc2, device)
        else:
            self._fc1 = Projection(block.fc1, device, block.eps)
            self._fc2 = Projection(block.fc2, device)

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        return self._on_tokens(launch, x.flatten(1, 2)).view(x.shape)

    def _on_tokens(self, launch: Launcher, x: Tensor) -> Tensor:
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
        if not self._whole_mlp:
            return self._fc2(launch, self._fc1(launch, x, "gelu"), residual=x)
        return mlp.mlp(launch, x, *self._whole_mlp, self._eps)


class PooledBlock:
    def __init__(self, block: program.PooledBlock, device: torch.device) -> None:
        self._lpm, self._sif = _local_branch(block.lpm, device), _local_branch(block.sif, device)
        self._heads, self._eps = block.heads, block.norm.eps
        self._norm_before = Norm(block.norm, device) if block.norm_first else None
        self._affine_after = None if block.norm_first else affine_of(block.norm, device)
        self._reduce: _Pooling | Convolution | None = None
        if isinstance(block.reduce, program.Pooling):
            self._reduce = _Pooling(block.reduce, device)
        elif block.reduce is not None:
            self._reduce = Convolution(block.reduce, device)
        self._q, self._kv, self._proj = (
            Projection(layer, device) for layer in (block.q, block.kv, block.proj)
        )
        self._fc1, self._fc2 = (
            Projection(block.fc1, device, self._eps),
            half_weights(block.fc2, device),
        )
        self._activations = "relu" if block.relu_before_filter else None, block.activation
        self._taps = upload(block.filter.taps, device)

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


class _Pooling:
    def __init__(self, step: program.Pooling, device: torch.device) -> None:
        self._side, self._projection = step.side, Projection(step.layer, device)
        self._norm = Norm(step.norm, device, "gelu")

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        if x.shape[1:3] != (self._side, self._side):
            pooled = F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), self._side)
            x = pooled.permute(0, 2, 3, 1).contiguous()
        return self._norm(launch, self._projection(launch, x))


def _local_branch(
    branch: program.LocalBranch | None, device: torch.device
) -> tuple[Tensor, Tensor] | None:
    if branch is None:
        return None
    affine = affine_of(branch.norm, device)
    assert affine is not None
    return upload(branch.filter.taps, device), affine

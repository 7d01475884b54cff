"""A program's layers on the GPU, in the forms that the kernels take."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitforge.engines.fused import program
from vitforge.engines.fused.gpu.kernels.linear import Weights, linear
from vitforge.engines.fused.gpu.kernels.rows import Rows, transform_rows
from vitforge.engines.fused.gpu.launching import Launcher, upload

# A product with a shorter side than this is bound by memory, so 8 bits cannot speed it up.
MIN_8_BIT_SIDE = 256


def half_weights(layer: program.Linear, device: torch.device) -> Weights:
    assert layer.weight is not None
    return Weights(upload(layer.weight, device).half(), upload(layer.bias, device).half())


def affine_of(norm: program.Norm, device: torch.device) -> Tensor | None:
    return None if norm.affine is None else upload(norm.affine, device)


class Norm:
    def __init__(
        self, norm: program.Norm, device: torch.device, activation: str | None = None
    ) -> None:
        self._steps: dict[str, Any] = {
            "eps": norm.eps,
            "affine": affine_of(norm, device),
            "activation": activation,
        }

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        return transform_rows(launch, x, **self._steps).values


class Projection:
    """A linear layer, with a bare norm before it if `eps` is given.

    It runs in 8 bits if it has that form and is wide enough to gain from it.
    """

    def __init__(
        self, layer: program.Linear, device: torch.device, eps: float | None = None
    ) -> None:
        self._eps, self._affine, found = eps, None, layer.quantised
        if found is None or min(found.codes.shape) < MIN_8_BIT_SIDE:
            self._weights = half_weights(layer, device)
            return
        # torch takes no FP8 array from NumPy, so codes travel as bytes.
        dtype = torch.int8 if found.codes.dtype == np.int8 else torch.float8_e4m3fn
        codes = upload(found.codes.view(np.int8), device).view(dtype)
        self._affine = upload(found.affine, device)
        self._weights = Weights(codes, upload(found.bias, device), upload(found.scales, device))

    def prepare(
        self, launch: Launcher, x: Tensor, merge: Tensor | None = None, branch: Tensor | None = None
    ) -> Rows:
        """The layer's input, by at most one pass over `x`."""
        steps: dict[str, Any] = {
            "merge": merge,
            "branch": branch,
            "eps": self._eps,
            "affine": self._affine,
        }
        if all(step is None for step in steps.values()):
            return Rows(x)
        return transform_rows(launch, x, dtype=self._weights.matrix.dtype, **steps)

    def __call__(
        self,
        launch: Launcher,
        x: Tensor | Rows,
        activation: str | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        rows = x if isinstance(x, Rows) else self.prepare(launch, x)
        return linear(launch, rows, self._weights, activation, residual)


class Convolution:
    """The convolution itself is left to cuDNN."""

    def __init__(self, step: program.Convolution, device: torch.device) -> None:
        weights = half_weights(step.layer, device)
        # This view of [outputs, rows, columns, channels] is what torch calls channels last.
        filters = weights.matrix.unflatten(1, (step.side, step.side, -1)).permute(0, 3, 1, 2)
        self._settings = (filters, weights.bias, step.stride, step.padding)
        self._norm = Norm(step.norm, device)

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        convolved = F.conv2d(x.permute(0, 3, 1, 2), *self._settings)
        return self._norm(launch, convolved.permute(0, 2, 3, 1).contiguous())


class Merge:
    def __init__(self, step: program.Merge, device: torch.device) -> None:
        self._order = upload(step.order, device)
        self._projection = Projection(step.layer, device, step.eps)

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        rows = self._projection.prepare(launch, x.flatten(1, 2), merge=self._order)
        return self._projection(launch, rows).unflatten(1, (-(-x.shape[1] // 2), -1))


class Head:
    """Mean pooling and the classifier, in FP32."""

    def __init__(self, step: program.Head, device: torch.device) -> None:
        assert step.layer is not None and step.layer.weight is not None
        self._weight, self._bias = (
            upload(step.layer.weight, device),
            upload(step.layer.bias, device),
        )

    def __call__(self, launch: Launcher, x: Tensor) -> Tensor:
        return F.linear(x.mean((1, 2), dtype=torch.float32), self._weight, self._bias)

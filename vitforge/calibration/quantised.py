"""One linear layer in INT8 or FP8."""

from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn

from vitforge.calibration.activations import (
    ACTIVATION_SCALE,
    fit_fp8_activation,
    fit_int8_activation,
)
from vitforge.calibration.gptq import FP8, FP8_MAX, round_weights
from vitforge.calibration.statistics import InputStatistics


@dataclass(frozen=True)
class QuantisedLinear:
    """A quantised linear layer. Its field names are stored in bundles, so they must not change."""

    gain: Tensor  # [inputs]: each channel's SmoothQuant factor and scaling
    offset: Tensor  # [inputs], or 0-D: the zero point times ACTIVATION_SCALE
    codes: Tensor  # int8 or FP8, [inputs, outputs]
    weight_scales: Tensor  # [outputs]
    bias: Tensor  # [outputs]

    def __call__(self, x: Tensor) -> Tensor:
        """What the 8-bit layer computes, simulated in float."""
        steps = (x * self.gain + self.offset) / ACTIVATION_SCALE
        if self.codes.dtype == FP8:
            codes = steps.clamp(-FP8_MAX, FP8_MAX).to(FP8).float()
        else:
            codes = steps.round().clamp(-128, 127)
        return codes @ self.codes.float() * (ACTIVATION_SCALE * self.weight_scales) + self.bias

    def per_token(self, x: Tensor) -> Tensor:
        """The INT8 layer as the fused CPU kernels run it, each token's range filling the codes."""
        # A lone offset only places the fixed scale's zero point, so it is left out of the rounding.
        outside = self.offset if self.offset.ndim == 0 else torch.zeros(())
        values = x * self.gain + (self.offset - outside)
        span = values.amax(-1, keepdim=True).clamp(min=0) - values.amin(-1, keepdim=True).clamp(
            max=0
        )
        scale = span.clamp(min=1e-12) / 254
        rounded = (values / scale).round() * scale + outside
        return rounded @ self.codes.float() * self.weight_scales + self.bias


@torch.no_grad()
def quantise(layer: nn.Linear, statistics: InputStatistics, precision: str) -> QuantisedLinear:
    is_fp8 = precision == "fp8"
    gain, offset = (
        fit_fp8_activation(statistics) if is_fp8 else fit_int8_activation(statistics, layer.weight)
    )
    covariance = statistics.covariance * gain * gain[:, None]
    codes, scales = round_weights(layer.weight / gain, covariance, FP8 if is_fp8 else torch.int8)
    # The bias cancels the offset, and is corrected so that the output is exact at the mean input.
    mean = statistics.mean
    bias = layer(mean) - (mean * gain + offset) @ codes.float() * scales
    return QuantisedLinear(gain, offset, codes, scales, bias)


def serialise_layers(layers: dict[str, QuantisedLinear], precision: str) -> bytes:
    parts = {
        f"{name}.{part}": t for name, layer in layers.items() for part, t in vars(layer).items()
    }
    return safetensors.torch.save(parts, {"precision": precision})

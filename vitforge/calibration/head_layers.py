"""Quantise the large convolutions and linear layers of a model's own head, from its ONNX graph.

Each gets one activation scale and a scale for each output channel. A convolution pads its input
with zeros, which rules out the gains and offsets that the backbone's layers have.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitforge import graphs, host
from vitforge.calibration.activations import HEADROOM
from vitforge.calibration.gptq import round_weights, weight_scales
from vitforge.engines.onnxruntime.runner import open_session, run_inputs
from vitforge.outputs import Outputs

# A layer with a smaller share of the model's multiply-adds would add error and save no time.
MIN_SHARE = 0.002
MIN_CHANNELS = 16
TOKENS_PER_IMAGE = 256
# The shares of an input's peak at which clipping it is tried.
_CLIPS = (1.0, 0.85, 0.7, 0.6, 0.5, 0.4, 0.3)


@dataclass(frozen=True)
class HeadLayer:
    """A Conv or MatMul node in INT8. `squared_error` is relative to its own output."""

    multiply_adds: int
    codes: NDArray[np.int8]  # shaped as the node's weight
    weight_scales: NDArray[np.float32]  # [outputs]
    input_peak: float  # larger inputs are clipped
    is_input_signed: bool
    output_range: tuple[float, float]
    squared_error: float


@dataclass
class _Statistics:
    tokens: list[Tensor] = field(default_factory=list)  # a sample of the input, each [n, channels]
    input_low: float = 0.0
    input_peak: float = 0.0
    output_low: float = 0.0
    output_high: float = 0.0
    output_power: float = 0.0  # the sum, over the images, of the output's mean square

    def add(self, tokens: Tensor, output: Tensor, random: torch.Generator) -> None:
        low, high = map(float, tokens.aminmax())
        self.input_low, self.input_peak = min(self.input_low, low), max(self.input_peak, high, -low)
        low, high = map(float, output.aminmax())
        self.output_low, self.output_high = min(self.output_low, low), max(self.output_high, high)
        self.output_power += float(output.norm()) ** 2 / output.numel()
        self.tokens.append(tokens[torch.randperm(len(tokens), generator=random)[:TOKENS_PER_IMAGE]])


def quantise_head(
    head: bytes, feeds: Iterable[Outputs], backbone_multiply_adds: int
) -> dict[str, HeadLayer]:
    """By node name. `feeds` are the head's inputs for each calibration image."""
    model = graphs.parse(head)
    costs = {node: cost for node in model.graph if (cost := _multiply_adds(node))}
    least = MIN_SHARE * (backbone_multiply_adds + sum(costs.values()))
    statistics = {node: _Statistics() for node, cost in costs.items() if cost >= least}
    if not statistics:
        return {}
    watched = {node: (graphs.operand(node, 0), node.outputs[0]) for node in statistics}
    model.graph.outputs.clear()
    model.graph.outputs.extend(dict.fromkeys(x for pair in watched.values() for x in pair))
    session = open_session(graphs.serialise(model), host.core_count())
    random = torch.Generator().manual_seed(0)
    for feed in feeds:
        values = run_inputs(session, feed)
        for node, pair in watched.items():
            x, y = (torch.from_numpy(values[str(value.name)]) for value in pair)
            channels_last = x.movedim(1, -1) if node.op_type == "Conv" else x
            statistics[node].add(channels_last.flatten(0, -2), y, random)
    return {str(node.name): _quantise(node, costs[node], s) for node, s in statistics.items()}


def _multiply_adds(node: ir.Node) -> int:
    """For one image; 0 for a node that cannot run in INT8."""
    if node.op_type not in ("Conv", "MatMul") or node.attributes.get_int("group", 1) != 1:
        return 0
    x, *parameters = (value for value in node.inputs if value is not None)
    shape, is_conv = node.outputs[0].shape, node.op_type == "Conv"
    if x.const_value is not None or any(p.const_value is None for p in parameters) or not shape:
        return 0
    weight = graphs.array_of(node, 1)
    if weight.dtype != np.float32 or weight.ndim != (4 if is_conv else 2):
        return 0
    channels, outputs = weight.shape[1::-1] if is_conv else weight.shape
    if channels < MIN_CHANNELS or channels % 2:  # codes are rounded in pairs: see gptq.py
        return 0
    # The batch is the one size that is not a number, and it is not always the first.
    return math.prod(size for size in shape if isinstance(size, int)) * weight.size // outputs


def _quantise(node: ir.Node, multiply_adds: int, statistics: _Statistics) -> HeadLayer:
    stored, is_conv = torch.tensor(graphs.array_of(node, 1)), node.op_type == "Conv"
    weight = stored.movedim(1, -1) if is_conv else stored.T  # [outputs, ..., channels]
    tokens = torch.cat(statistics.tokens)
    peaks = [max(HEADROOM * statistics.input_peak * share, 1e-6) for share in _CLIPS]
    peak = min(peaks, key=lambda peak: float((_rounded(tokens, peak) - tokens).norm()))
    moments = tokens.T @ tokens / len(tokens)

    # Each tap of a filter is rounded as a row of its own, with the scale of its output channel.
    rows, scales = weight.flatten(0, -2), weight_scales(weight.flatten(1), torch.int8)
    row_scales = scales.repeat_interleave(len(rows) // len(weight))
    codes = round_weights(rows, moments, scales=row_scales)[0].T
    some = tokens[:: max(1, len(tokens) // 512)]
    error = _rounded(some, peak) @ (codes * row_scales[:, None]).T - some @ rows.T
    power = statistics.output_power / len(statistics.tokens) * len(weight)
    codes = codes.reshape(weight.shape)
    return HeadLayer(
        multiply_adds=multiply_adds,
        codes=(codes.movedim(-1, 1) if is_conv else codes.T).contiguous().numpy(),
        weight_scales=scales.numpy(),
        input_peak=peak,
        is_input_signed=statistics.input_low < 0,
        output_range=(HEADROOM * statistics.output_low, HEADROOM * statistics.output_high),
        squared_error=float(error.square().sum()) / len(some) / max(power, 1e-30),
    )


def _rounded(x: Tensor, peak: float) -> Tensor:
    return (x * (127 / peak)).round().clamp(-128, 127) * (peak / 127)

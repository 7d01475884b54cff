"""Calibrate a model: gather statistics, quantise each layer, then choose which stay in float."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from vitforge.calibration import sensitivity
from vitforge.calibration.head_errors import HeadCalibration
from vitforge.calibration.head_layers import HeadLayer
from vitforge.calibration.quantised import QuantisedLinear, quantise
from vitforge.calibration.statistics import collect
from vitforge.data.preprocess import Pixels
from vitforge.errors import InputError
from vitforge.models.pixels import PixelModel
from vitforge.precisions import INT8
from vitforge.progress import track

SENSITIVITY_IMAGES = 32
# A large image has more tokens, so fewer such images say as much.
SENSITIVITY_PIXELS, MIN_SENSITIVITY_IMAGES = SENSITIVITY_IMAGES * 384 * 384 // 2, 8
# The estimate is first-order, and taken on images that the scales were fitted to, so it runs low:
# by this factor for Swin-T on ImageNet. Parity, not the estimate, decides what ships.
ESTIMATE_MARGIN = 1.5


@dataclass(frozen=True)
class LayerReport:
    """`logit_error` is the estimate for this layer alone in 8 bits; squares add across layers.

    `quantised` says that the graph has it in 8 bits. An activation scale for each token has less
    error than the graph's fixed one, so the same budget lets more be `quantised_per_token`.
    """

    name: str
    multiply_adds: int
    logit_error: float
    quantised: bool
    quantised_per_token: bool


@dataclass(frozen=True)
class Scales:
    every_layer: dict[str, QuantisedLinear]
    report: list[LayerReport]
    # The layers of the model's own head that are in 8 bits.
    head_layers: dict[str, HeadLayer]

    @property
    def layers(self) -> dict[str, QuantisedLinear]:
        """Those of the backbone that the graph has in 8 bits."""
        names = {layer.name for layer in self.report if layer.quantised}
        return {name: layer for name, layer in self.every_layer.items() if name in names}


class Calibration:
    """One pass over the images, from which any 8-bit precision's scales are then made."""

    def __init__(
        self,
        model: PixelModel,
        head_name: str,
        images: Iterable[Pixels],
        head: HeadCalibration | None = None,
    ) -> None:
        self._model, self._head, self._first = model, head, list[Pixels]()
        self._layers = {
            name: module
            for name, module in model.model.named_modules()
            if isinstance(module, nn.Linear) and name != head_name
        }
        self._statistics = collect(model, self._layers, self._keeping_first(images))
        if not self._first:
            raise InputError("8-bit scales cannot be set without images. Give some of your own.")

    def scales(self, precision: str, max_logit_error: float) -> Scales:
        """Quantise every layer but a linear head, as far as `max_logit_error` allows."""
        layers, statistics = self._layers, self._statistics
        costs = {n: s.tokens // s.images * layers[n].weight.numel() for n, s in statistics.items()}
        quantised = {
            name: quantise(layer, statistics[name], precision)
            for name, layer in track(layers.items(), f"Rounding {precision} weights", len(layers))
        }
        count = max(MIN_SENSITIVITY_IMAGES, SENSITIVITY_PIXELS // self._first[0][..., 0].size)
        some = self._first[:count]
        images = track(some, "Weighing each layer's error", len(some))
        forms: list[sensitivity.Simulated] = [quantised]
        if precision == INT8.name:
            forms.append({name: layer.per_token for name, layer in quantised.items()})
        errors = [
            {name: ESTIMATE_MARGIN**2 * error for name, error in squared.items()}
            for squared in sensitivity.squared_errors(self._model, layers, forms, images)
        ]
        head_layers: dict[str, HeadLayer] = {}
        if self._head:
            if precision == INT8.name:
                head_layers = self._head.quantise(self._first, sum(costs.values()))
                costs |= {name: layer.multiply_adds for name, layer in head_layers.items()}
            errors = self._head.output_errors(some, layers, forms, errors, head_layers)
        in_float = sensitivity.float_layers(errors[0], costs, max_logit_error)
        # Every engine has the same head. The backbone's layers share what it leaves of the budget.
        head_layers = {name: x for name, x in head_layers.items() if name not in in_float}
        left = max(0, max_logit_error**2 - sum(errors[0][name] for name in head_layers)) ** 0.5
        in_16_bits = sensitivity.float_layers({n: errors[-1][n] for n in layers}, costs, left)
        per_token = (layers.keys() - in_16_bits) | head_layers.keys()
        report = [
            LayerReport(name, costs[name], error**0.5, name not in in_float, name in per_token)
            for name, error in errors[0].items()
        ]
        return Scales(quantised, report, head_layers)

    def _keeping_first(self, images: Iterable[Pixels]) -> Iterator[Pixels]:
        for image in images:
            if len(self._first) < SENSITIVITY_IMAGES:
                self._first.append(image)
            yield image

"""Calibrate a model: gather statistics, quantise each layer, then choose which stay in float."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import nn

from vitforge.calibration import sensitivity
from vitforge.calibration.quantised import QuantisedLinear, quantise
from vitforge.calibration.statistics import collect
from vitforge.data.preprocess import Pixels
from vitforge.errors import InputError
from vitforge.models.pixels import PixelModel
from vitforge.precisions import INT8
from vitforge.progress import track

SENSITIVITY_IMAGES = 32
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

    @property
    def layers(self) -> dict[str, QuantisedLinear]:
        """Those that the graph has in 8 bits."""
        return {x.name: self.every_layer[x.name] for x in self.report if x.quantised}


class Calibration:
    """One pass over the images, from which any 8-bit precision's scales are then made."""

    def __init__(self, model: PixelModel, head_name: str, images: Iterable[Pixels]) -> None:
        self._model, self._first = model, list[Pixels]()
        self._layers = {
            name: module
            for name, module in model.model.named_modules()
            if isinstance(module, nn.Linear) and name != head_name
        }
        self._statistics = collect(model, self._layers, self._keeping_first(images))
        if not self._first:
            raise InputError("8-bit scales cannot be set without images. Give some of your own.")

    def scales(self, precision: str, max_logit_error: float) -> Scales:
        """Quantise the linear layers but the head, as far as `max_logit_error` allows."""
        layers, statistics = self._layers, self._statistics
        costs = {n: s.tokens // s.images * layers[n].weight.numel() for n, s in statistics.items()}
        quantised = {
            name: quantise(layer, statistics[name], precision)
            for name, layer in track(layers.items(), f"Rounding {precision} weights", len(layers))
        }
        images = track(self._first, "Weighing each layer's error", len(self._first))
        forms: list[sensitivity.Simulated] = [quantised]
        if precision == INT8.name:
            forms.append({name: layer.per_token for name, layer in quantised.items()})
        errors = [
            {name: ESTIMATE_MARGIN**2 * error for name, error in squared.items()}
            for squared in sensitivity.squared_errors(self._model, layers, forms, images)
        ]
        floats = [sensitivity.float_layers(each, costs, max_logit_error) for each in errors]
        report = [
            LayerReport(n, costs[n], errors[0][n] ** 0.5, n not in floats[0], n not in floats[-1])
            for n in layers
        ]
        return Scales(quantised, report)

    def _keeping_first(self, images: Iterable[Pixels]) -> Iterator[Pixels]:
        for image in images:
            if len(self._first) < SENSITIVITY_IMAGES:
                self._first.append(image)
            yield image

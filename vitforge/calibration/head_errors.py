"""Each layer's share of the error in a model whose own head follows the backbone.

The head is an ONNX graph, with no gradients. So each layer's error is first found where it can be:
in the backbone's maps, or in a head layer's own output. The error at the model's outputs is then
measured with all of those layers in 8 bits, and shared out between them in the same proportions.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from vitforge import graphs, host
from vitforge.bundle import ModelSpec
from vitforge.calibration.head_int8 import with_qdq
from vitforge.calibration.head_layers import HeadLayer, quantise_head
from vitforge.calibration.sensitivity import Simulated
from vitforge.calibration.statistics import Layers
from vitforge.data.preprocess import Pixels
from vitforge.engines.onnxruntime.runner import open_session, run_inputs
from vitforge.models.pixels import PixelModel
from vitforge.names import INPUT, OUTPUT
from vitforge.outputs import Outputs
from vitforge.progress import track

# The error is measured on images that the scales were fitted to, so it runs a little low.
MEASURED_MARGIN = 1.15

Errors = dict[str, float]


class HeadCalibration:
    def __init__(self, head: bytes, backbone: PixelModel, spec: ModelSpec) -> None:
        self._head, self._backbone, self._spec = head, backbone, spec

    def quantise(self, images: Sequence[Pixels], backbone_cost: int) -> dict[str, HeadLayer]:
        feeds = map(self._feed, track(images, "Calibrating the head", len(images)))
        return quantise_head(self._head, feeds, backbone_cost)

    def output_errors(
        self,
        images: Sequence[Pixels],
        layers: Layers,
        forms: Sequence[Simulated],
        in_maps: Sequence[Errors],
        head_layers: Mapping[str, HeadLayer],
    ) -> list[Errors]:
        """For each form of the backbone, the squared errors of its layers and of the head's."""
        exact = partial(run_inputs, open_session(self._head, host.core_count()))
        runs: list[Callable[[Pixels], Outputs]] = [
            lambda image, form=form: exact(self._feed(image, layers, form))  # type: ignore[misc]
            for form in forms
        ]
        if head_layers:
            graph = graphs.serialise(with_qdq(self._head, head_layers))
            session = open_session(graph, host.core_count(), as_written=True)
            runs.append(lambda image: run_inputs(session, self._feed(image)))
        tracked = track(images, "Measuring the error through the head", len(images))
        measured = self._measure(tracked, lambda image: exact(self._feed(image)), runs)
        local = {name: layer.squared_error for name, layer in head_layers.items()}
        in_head = _shared_out(local, measured[-1])
        return [
            _shared_out(x, total) | in_head for x, total in zip(in_maps, measured, strict=False)
        ]

    def _measure(
        self,
        images: Iterable[Pixels],
        exact: Callable[[Pixels], Outputs],
        runs: Sequence[Callable[[Pixels], Outputs]],
    ) -> list[float]:
        """Each run's squared relative error, in the output where that is worst."""
        names = list(self._spec.output_shapes)
        errors, sizes, values = np.zeros((len(runs), len(names))), np.zeros(len(names)), []
        for image in images:
            wanted = exact(image)
            sizes += [_power(wanted[name]) for name in names]
            for row, run in zip(errors, runs, strict=True):
                found = run(image)
                row += [_power(found[name] - wanted[name]) for name in names]
            if self._spec.task == "regression":
                values.append(wanted[OUTPUT])
        if len(values) > 1:  # quantities are judged against their spread, whatever their mean
            sizes[names.index(OUTPUT)] = _power(values - np.mean(values, axis=0))
        return (MEASURED_MARGIN**2 * errors / np.maximum(sizes, 1e-30)).max(1).tolist()

    def _feed(
        self, image: Pixels, layers: Layers | None = None, form: Simulated | None = None
    ) -> Outputs:
        """The head's inputs. With `form`, the backbone's `layers` run in it."""
        with torch.no_grad(), ExitStack() as hooks:
            for hook in _simulating(layers or {}, form or {}):
                hooks.enter_context(hook)
            maps = self._backbone(torch.from_numpy(image)[None])
        feed = {
            n: x.contiguous().numpy() for n, x in zip(self._spec.backbone_shapes, maps, strict=True)
        }
        return feed | {INPUT: self._spec.as_input(image[None])}


def _simulating(layers: Layers, form: Simulated) -> Iterator[torch.utils.hooks.RemovableHandle]:
    def hook(name: str, _: nn.Module, inputs: tuple[Tensor], __: Tensor) -> Tensor:
        return form[name](inputs[0])

    return (layer.register_forward_hook(partial(hook, name)) for name, layer in layers.items())


def _shared_out(errors: Errors, total: float) -> Errors:
    factor = total / max(sum(errors.values()), 1e-30)
    return {name: factor * error for name, error in errors.items()}


def _power(values: np.ndarray) -> float:
    return float(np.linalg.norm(values)) ** 2

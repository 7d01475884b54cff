"""Put calibration's 8-bit layers into a program."""

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import safetensors
from msgspec import structs

from vitforge.engines.fused.program import Array, Linear, Part, Quantised

_DTYPES = {"F32": np.float32, "I8": np.int8, "F8_E4M3": ml_dtypes.float8_e4m3fn}

AnyPart = TypeVar("AnyPart", bound=Part)


def with_quantised_layers(
    program: AnyPart, scales: bytes, names: Container[str], *, keep_floats: bool
) -> AnyPart:
    """`scales` is a bundle's scales file. Of the layers in it, those in `names` are taken."""
    layers: dict[str, dict[str, Array]] = defaultdict(dict)
    # safetensors.numpy cannot read FP8.
    for key, tensor in safetensors.deserialize(scales):
        name, _, field = key.rpartition(".")
        array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]])
        layers[name][field] = array.reshape(tensor["shape"])

    def quantise(layer: Linear) -> Linear:
        if layer.name not in layers or layer.name not in names:
            return layer
        weight = layer.weight if keep_floats else None
        return structs.replace(layer, weight=weight, quantised=_per_token(**layers[layer.name]))

    return _map_layers(program, quantise)


def _per_token(
    gain: Array, offset: Array, codes: Array, weight_scales: Array, bias: Array
) -> Quantised:
    if offset.ndim == 0:
        # A lone offset is the zero point of a fixed activation scale. Each token gets its own here,
        # so that offset moves into the bias.
        bias = bias + offset * codes.astype(np.float32).sum(0) * weight_scales
        offset = np.zeros_like(gain)
    return Quantised(np.stack([gain, offset]), codes.T, weight_scales, bias)


def _map_layers(value: Any, change: Callable[[Linear], Linear]) -> Any:
    if isinstance(value, Linear):
        return change(value)
    if isinstance(value, Part):
        return type(value)(*_map_layers(structs.astuple(value), change))
    return tuple(_map_layers(x, change) for x in value) if isinstance(value, tuple) else value

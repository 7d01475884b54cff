"""A model's outputs for a batch of images, by name."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]
# Each output in its own shape, with the batch first, and in the order of ModelSpec.output_shapes.
Outputs = dict[str, Values]

# The most that one batch's outputs may take. One image of UperNet's logits takes 150 MiB.
BATCH_OUTPUT_BYTES = 256 << 20


def value_count(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """How many values one image's outputs have."""
    return sum(map(math.prod, shapes.values()))


def batch_limit(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The most images whose outputs fit BATCH_OUTPUT_BYTES, and at least one."""
    return max(1, BATCH_OUTPUT_BYTES // (4 * value_count(shapes)))


def batch_size(outputs: Outputs) -> int:
    return len(next(iter(outputs.values())))


def empty_outputs(shapes: Mapping[str, tuple[int, ...]], count: int) -> Outputs:
    """Uninitialised outputs for `count` images."""
    return {name: np.empty((count, *shape), np.float32) for name, shape in shapes.items()}


def take_rows(outputs: Outputs, rows: slice | NDArray[Any]) -> Outputs:
    return {name: values[rows] for name, values in outputs.items()}


def join_batches(batches: Iterable[Outputs]) -> Outputs:
    """One or more batches as a single one, in new arrays."""
    parts = list(batches)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flatten_outputs(outputs: Outputs) -> Values:
    """All the outputs side by side as one [N, values], the form in which probe files hold them."""
    flat = [values.reshape(len(values), -1) for values in outputs.values()]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


def finite_rows(outputs: Outputs) -> NDArray[np.bool_]:
    """For each image, whether all its values are finite."""
    # A NaN or an infinity shows in the extremes, and finding those needs no array of flags.
    each = [
        np.isfinite(extreme(tuple(range(1, values.ndim))))
        for values in outputs.values()
        for extreme in (values.min, values.max)
    ]
    return np.logical_and.reduce(each)

"""The one interface that every engine, and the reference, stands behind."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray

Logits = NDArray[np.float32]
Batch = NDArray[Any] | DeviceArray


def side_by_side(outputs: Sequence[NDArray[Any]]) -> Logits:
    """A graph's outputs as one [N, values], which is how runners return them."""
    flat = [output.reshape(len(output), -1) for output in outputs]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, axis=1)


def softmax(logits: Logits) -> Logits:
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


class Runner(Protocol):
    def run(self, batch: Batch) -> Logits:
        """The graph's input -> a new float32 [N, values], for any N >= 1, from any thread.

        The caller has checked the shape and type. Only GPU runners are given a DeviceArray.
        """

    def close(self) -> None: ...


@runtime_checkable
class DeviceTimed(Protocol):
    """A runner whose engine can be timed apart from the copies to and from its device."""

    def engine_timer(self, batch: Pixels) -> AbstractContextManager[Callable[[], float]]:
        """Put `batch` on the device, and yield a function that runs it and returns the seconds."""

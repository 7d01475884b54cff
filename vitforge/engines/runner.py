"""The interface through which every engine, the reference and a remote server are run."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.outputs import Outputs

Batch = NDArray[Any] | DeviceArray


class Runner(Protocol):
    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        """Run the graph's input, for any N >= 1 and from any thread, into new float32 arrays.

        The caller has checked the shape and type. Only GPU runners are given a DeviceArray.
        `crowded` says that other images are keeping the CPU's cores busy, so a small batch should
        not be spread over them. Runners that do not use those cores ignore it.
        """

    def close(self) -> None: ...


@runtime_checkable
class Laned(Protocol):
    """A runner with several lanes, each with its own buffers and CUDA graphs."""

    def run_on_each_lane(self, batches: Iterable[Pixels]) -> list[Outputs]:
        """Run the next of `batches`, none above the largest batch, on each idle lane at once.

        Every lane is idle unless another thread is using the runner.
        """


@runtime_checkable
class DeviceTimed(Protocol):
    """A runner whose engine can be timed apart from the copies to and from its device."""

    def engine_timer(self, batch: Pixels) -> AbstractContextManager[Callable[[], float]]:
        """Put `batch` on the device, and yield a function that runs it and returns the seconds."""

"""Move batches through an engine on a GPU.

A *lane* is a CUDA stream with its own pinned buffers, device buffers and executor. One caller owns
it at a time. There are two, so that one lane's copies overlap the other's compute.
"""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from vitforge.bundle import ModelSpec
from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.runner import Batch
from vitforge.errors import EngineError
from vitforge.outputs import Outputs, empty_outputs, take_rows

LANES = 2
ALIGNMENT = 256  # TensorRT's requirement of a tensor's address


def batch_buckets(max_batch: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: the sizes that an executor may keep a CUDA graph for.

    The next bucket up from any batch is at most half as large again.
    """
    sizes = {size << power for size in (1, 3) for power in range(max_batch.bit_length())}
    return sorted({size for size in sizes if size < max_batch} | {max_batch})


@dataclass(frozen=True)
class Buffers:
    """A lane's stream, and the device addresses of its input and outputs at the largest batch."""

    gpu: Gpu
    model: ModelSpec
    stream: int
    images: int
    outputs: dict[str, int]


class Executor(Protocol):
    """A backend's engine on one lane.

    `reads_in_place` says that it can take images at any aligned address, not only the lane's.
    """

    reads_in_place: bool

    def execute(self, count: int, images: int) -> None:
        """Queue the engine on the lane's stream, writing to the lane's outputs."""

    def close(self) -> None: ...


class _Lane:
    def __init__(
        self, gpu: Gpu, model: ModelSpec, make_executor: Callable[[Buffers], Executor]
    ) -> None:
        self._gpu, self.stream = gpu, gpu.stream()
        self._host_images = gpu.pinned(model.input_shape(model.max_batch), model.input_dtype)
        self._host_outputs = {
            name: gpu.pinned((model.max_batch, *shape), np.float32)
            for name, shape in model.output_shapes.items()
        }
        self._images = gpu.allocate(self._host_images.nbytes)
        self._outputs = {name: gpu.allocate(x.nbytes) for name, x in self._host_outputs.items()}
        self.stopwatch = gpu.stopwatch(self.stream)
        self.executor = make_executor(Buffers(gpu, model, self.stream, self._images, self._outputs))

    def start(self, chunk: Batch) -> None:
        """Queue the copy in, the engine and the copy out. It does not wait for them."""
        self.executor.execute(len(chunk), self.stage(chunk))
        for name, address in self._outputs.items():
            self._gpu.download(self._host_outputs[name][: len(chunk)], address, self.stream)

    def finish(self, destination: Outputs) -> None:
        self._gpu.synchronise(self.stream)
        for name, values in destination.items():
            values[:] = self._host_outputs[name][: len(values)]

    def stage(self, chunk: Batch) -> int:
        """Return the device address at which the engine will find `chunk`."""
        if not isinstance(chunk, DeviceArray):
            self._host_images[: len(chunk)] = chunk
            self._gpu.upload(self._images, self._host_images[: len(chunk)], self.stream)
        elif chunk.pointer % ALIGNMENT or not self.executor.reads_in_place:
            self._gpu.copy(self._images, chunk, self.stream)
        else:
            return chunk.pointer
        return self._images


class LaneRunner:
    """Runs batches in chunks, which alternate between the lanes. It owns `gpu`, and closes it."""

    def __init__(
        self, gpu: Gpu, model: ModelSpec, make_executor: Callable[[Buffers], Executor]
    ) -> None:
        self._gpu, self._model = gpu, model
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()
        self._lanes: list[_Lane] = []
        try:
            with gpu.current():
                for _ in range(LANES):
                    self._lanes.append(_Lane(gpu, model, make_executor))
                    self._idle.put(self._lanes[-1])
        except BaseException:
            self.close()
            raise

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        step = self._model.max_batch
        outputs = empty_outputs(self._model.output_shapes, len(batch))
        with self._borrowed(wanted=-(-len(batch) // step)) as lanes:
            if isinstance(batch, DeviceArray):
                self._gpu.await_array(batch)
            running: deque[tuple[_Lane, Outputs]] = deque()
            for turn, start in enumerate(range(0, len(batch), step)):
                if len(running) == len(lanes):
                    _Lane.finish(*running.popleft())
                lane = lanes[turn % len(lanes)]
                lane.start(batch[start : start + step])
                running.append((lane, take_rows(outputs, slice(start, start + step))))
            for lane, destination in running:
                lane.finish(destination)
        return outputs

    def run_on_each_lane(self, batches: Iterable[Pixels]) -> list[Outputs]:
        with self._borrowed(wanted=LANES) as lanes:
            results = []
            for lane, batch in zip(lanes, batches, strict=False):
                lane.start(batch)
                results.append(empty_outputs(self._model.output_shapes, len(batch)))
            for lane, destination in zip(lanes, results, strict=False):
                lane.finish(destination)
        return results

    @contextmanager
    def engine_timer(self, batch: Pixels) -> Iterator[Callable[[], float]]:
        with self._borrowed(wanted=1) as (lane,):
            yield partial(
                lane.stopwatch, partial(lane.executor.execute, len(batch), lane.stage(batch))
            )

    def close(self) -> None:
        lanes = [self._idle.get() for _ in self._lanes]  # waits for the calls in flight
        self._lanes = []
        # After a fault on the device these calls fail too, and would hide the error that matters.
        with suppress(EngineError), self._gpu.current():
            for lane in lanes:
                lane.executor.close()
        self._gpu.close()
        for lane in lanes:  # wakes the threads that were queueing, to be told that it is closed
            self._idle.put(lane)

    @contextmanager
    def _borrowed(self, wanted: int) -> Iterator[list[_Lane]]:
        # Only the first is waited for: two callers each holding one and wanting two would deadlock.
        lanes = [self._idle.get()]
        try:
            if not self._lanes:
                raise EngineError("This engine has been closed. Load the bundle again.")
            with suppress(queue.Empty):
                while len(lanes) < wanted:
                    lanes.append(self._idle.get_nowait())
            with self._gpu.current():
                try:
                    yield lanes
                except BaseException:
                    # Copies may still be reading and writing the buffers that the next owner uses.
                    for lane in lanes:
                        self._gpu.synchronise(lane.stream)
                    raise
        finally:
            for lane in lanes:
                self._idle.put(lane)

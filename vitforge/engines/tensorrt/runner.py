"""Run a TensorRT engine: execution contexts and CUDA graphs for each lane."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from vitforge.bundle import ModelSpec
from vitforge.caches import read_cache
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.lanes import Buffers, LaneRunner, batch_buckets
from vitforge.engines.tensorrt.library import is_rtx, logger_for
from vitforge.engines.tensorrt.runtime_cache import cache_file, write_cache
from vitforge.errors import EngineError
from vitforge.names import INPUT


def open_tensorrt(trt: Any, plan: bytes, gpu: Gpu, model: ModelSpec) -> LaneRunner:
    @cache
    def load() -> tuple[Any, Any]:
        runtime = trt.Runtime(logger_for(trt))
        engine = runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise EngineError(
                f"TensorRT {trt.__version__} cannot load this engine on {gpu.name}: "
                + logger_for(trt).take_errors()
            )
        return runtime, engine

    if is_rtx(trt):
        file = cache_file(plan, gpu.name)
        return LaneRunner(gpu, model, lambda buffers: _RtxExecutor(trt, *load(), buffers, file))
    return LaneRunner(gpu, model, lambda buffers: _GraphExecutor(trt, *load(), buffers))


class _Executor:
    """What the two editions share: one lane's execution contexts, and how they are enqueued."""

    def __init__(self, trt: Any, runtime: Any, engine: Any, buffers: Buffers) -> None:
        self._trt, self._runtime, self._engine, self._lane = trt, runtime, engine, buffers
        self._contexts: list[Any] = []

    def close(self) -> None:
        """Contexts must go before their engine, and the engine before its runtime."""
        self._contexts.clear()
        self._engine = self._runtime = None

    def _enqueue(self, context: Any, count: int, images: int) -> None:
        self._checked(context.set_input_shape(INPUT, self._lane.model.input_shape(count)))
        for name, address in {INPUT: images, **self._lane.outputs}.items():
            self._checked(context.set_tensor_address(name, address))
        self._launch(context)

    def _launch(self, context: Any) -> None:
        self._checked(context.execute_async_v3(self._lane.stream))

    def _checked(self, result: Any) -> Any:
        if not result:
            raise EngineError(f"TensorRT failed: {logger_for(self._trt).take_errors()}")
        return result


class _GraphExecutor(_Executor):
    """`tensorrt`: a CUDA graph for each power of two. Other batches are enqueued directly."""

    reads_in_place = True

    def __init__(self, trt: Any, runtime: Any, engine: Any, buffers: Buffers) -> None:
        super().__init__(trt, runtime, engine, buffers)
        self._replays: dict[int, Callable[[], None]] = {}
        self._scratch = buffers.gpu.allocate(engine.device_memory_size_v2)
        self._contexts.append(self._context_on_scratch())
        largest = buffers.model.max_batch
        for count in sorted({largest, *(2**power for power in range(largest.bit_length()))}):
            self._capture(count)

    def execute(self, count: int, images: int) -> None:
        if images == self._lane.images and count in self._replays:
            self._replays[count]()
        else:
            self._enqueue(self._contexts[0], count, images)

    def close(self) -> None:
        self._replays.clear()
        super().close()

    def _capture(self, count: int) -> None:
        # A graph holds its context's state, so each has a context that nothing else reshapes.
        context, lane = self._context_on_scratch(), self._lane
        self._contexts.append(context)
        # The first enqueue after a change of shape does set-up that cannot be captured.
        self._enqueue(context, count, lane.images)
        lane.gpu.synchronise(lane.stream)
        self._replays[count] = lane.gpu.capture(partial(self._launch, context), lane.stream)

    def _context_on_scratch(self) -> Any:
        """A lane's contexts run on one stream, never at once, so they share one scratch buffer."""
        strategy = self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._checked(self._engine.create_execution_context(strategy))
        context.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
        return context


class _RtxExecutor(_Executor):
    """`tensorrt_rtx` compiles kernels for each batch size that it meets, and captures for itself.

    By default it runs slower kernels until those are ready, so a check or a timing would not be of
    what is later served. Here it waits for them instead. So that no request waits, every bucket
    runs once as the engine loads, and a batch is then rounded up to its bucket.
    """

    # Rounding up reads past the batch, which is safe only in the lane's own buffer.
    reads_in_place = False

    def __init__(self, trt: Any, runtime: Any, engine: Any, buffers: Buffers, file: Path) -> None:
        super().__init__(trt, runtime, engine, buffers)
        config = self._checked(engine.create_runtime_config())
        config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        config.dynamic_shapes_kernel_specialization_strategy = (
            trt.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        kernels, stored = self._checked(config.create_runtime_cache()), read_cache(file)
        if stored and not kernels.deserialize(stored):
            logger_for(trt).take_errors()  # discarded: a cache from another driver is just replaced
        self._checked(config.set_runtime_cache(kernels))
        self._settings = [config, kernels]  # they must outlive the context
        self._contexts.append(self._checked(engine.create_execution_context(config)))

        self._buckets = batch_buckets(buffers.model.max_batch)
        for count in self._buckets:
            self.execute(count, buffers.images)
            buffers.gpu.synchronise(buffers.stream)
        if (compiled := bytes(self._checked(kernels.serialize()))) != stored:
            write_cache(file, compiled)

    def execute(self, count: int, images: int) -> None:
        self._enqueue(self._contexts[0], self._buckets[bisect_left(self._buckets, count)], images)

    def close(self) -> None:
        self._contexts.clear()
        self._settings.clear()
        super().close()

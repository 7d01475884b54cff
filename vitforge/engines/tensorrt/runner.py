"""Run a TensorRT engine: execution contexts and CUDA graphs for each lane."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from vitforge.bundle import ModelSpec
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.cuda.lanes import Buffers, LaneRunner
from vitforge.engines.tensorrt.library import is_rtx, logger_for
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

    return LaneRunner(gpu, model, lambda buffers: _Executor(trt, *load(), buffers))


class _Executor:
    reads_in_place = True

    def __init__(self, trt: Any, runtime: Any, engine: Any, buffers: Buffers) -> None:
        self._trt, self._runtime, self._engine, self._lane = trt, runtime, engine, buffers
        self._replays: dict[int, Callable[[], None]] = {}
        if is_rtx(trt):
            # RTX swaps in kernels specialised for a shape as it runs, so it captures for itself.
            self._config = engine.create_runtime_config()
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self._contexts = [self._checked(engine.create_execution_context(self._config))]
        else:
            self._scratch = buffers.gpu.allocate(engine.device_memory_size_v2)
            self._contexts = [self._context_on_scratch()]
            largest = buffers.model.max_batch
            for count in sorted({largest, *(2**power for power in range(largest.bit_length()))}):
                self._capture(count)

    def execute(self, count: int, images: int) -> None:
        if images == self._lane.images and count in self._replays:
            self._replays[count]()
        else:
            self._enqueue(self._contexts[0], count, images)

    def close(self) -> None:
        """Contexts must go before their engine, and the engine before its runtime."""
        self._replays.clear()
        self._contexts.clear()
        self._config = self._engine = self._runtime = None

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

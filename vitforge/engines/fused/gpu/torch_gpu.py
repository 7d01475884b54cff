"""All that the fused backend asks of torch.cuda."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from vitforge import host
from vitforge.errors import EngineError

# A launch is timed as this many in one CUDA graph, as it will run, with no Python between them.
_REPEATS, _TRIALS = 8, 3


class TorchGpu:
    """One of our own streams, as torch sees it."""

    def __init__(self, index: int, stream: int) -> None:
        if not torch.cuda.is_available():
            reason = (
                f"it is built for CUDA {torch.version.cuda}, and finds no GPU or driver for that"
                if torch.version.cuda
                else "it is a CPU build. Uninstall it"
            )
            raise EngineError(
                f"torch {torch.__version__} cannot use the GPU: {reason}. "
                + host.install_extra("gpu")
            )
        self.device = torch.device("cuda", index)
        self._stream = torch.cuda.ExternalStream(stream, self.device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def current(self) -> Iterator[None]:
        with (
            torch.cuda.device(self.device),
            torch.cuda.stream(self._stream),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
        ):
            yield

    def view(self, pointer: int, shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
        interface = {
            "shape": shape,
            "typestr": np.dtype(dtype).str,
            "data": (pointer, False),
            "version": 2,
        }
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=interface), device=self.device
        )

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Graphs on one stream never run at once, so they share a pool of scratch memory."""
        graph = self._graph_of(work, 1, self._pool)

        def replay() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return replay

    def seconds_for(self, work: Callable[[], None]) -> float:
        graph, times = self._graph_of(work, _REPEATS, None), []
        for _ in range(_TRIALS):
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times.append(start.elapsed_time(stop))
        return min(times) / 1000 / _REPEATS

    def release_cache(self) -> None:
        """torch keeps freed memory for the stream that used it, where no other engine can."""
        self._stream.synchronize()
        torch.cuda.empty_cache()

    def _graph_of(
        self, work: Callable[[], None], repeats: int, pool: object
    ) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with self.current():
            work()  # compiles kernels and sets up cuBLAS and cuDNN, none of which can be captured
            self._stream.synchronize()
            # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                for _ in range(repeats):
                    work()
            finally:
                graph.capture_end()
        return graph

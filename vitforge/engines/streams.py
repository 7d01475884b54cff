"""How a batch is spread over a CPU's cores, whichever backend runs it."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.engines.runner import Batch
from vitforge.errors import EngineError
from vitforge.outputs import Outputs, join_batches

# The pixels in one piece of a batch: few enough for its activations to stay in a core's cache.
PIECE_PIXELS = 224 * 224

# A loaded graph, which any number of threads may call at once.
Session = Callable[[NDArray[Any]], Outputs]


def cpu_step(model: ModelSpec) -> int:
    """A batch that gives each core a few pieces. A larger one only makes its first image wait."""
    return min(model.max_batch, 4 * host.core_count() * _piece_size(model))


class StreamRunner:
    """Runs a batch as small pieces, with one single-threaded stream per core.

    That is faster than sharing each operator between the cores, which is done only for a batch too
    small to keep them busy. `open_session` is told how many threads one call may use.
    """

    def __init__(self, open_session: Callable[[int], Session], model: ModelSpec) -> None:
        self._open, self._cores, self._piece = open_session, host.core_count(), _piece_size(model)
        self._sessions: dict[int, Session] = {}
        self._opening = threading.Lock()
        self._streams = ThreadPoolExecutor(self._cores, thread_name_prefix="vitforge-stream")

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        assert isinstance(batch, np.ndarray)
        if len(batch) <= self._cores // 2 and not crowded:
            return self._session(self._cores)(batch)
        piece = max(1, min(self._piece, len(batch) // self._cores))
        pieces = (batch[start : start + piece] for start in range(0, len(batch), piece))
        return join_batches(self._streams.map(self._session(1), pieces))

    def close(self) -> None:
        self._streams.shutdown(wait=False)  # the garbage collector may call this from a stream
        self._open = _closed  # it holds the graph, or the fused weights and their threads
        self._sessions.clear()

    def _session(self, threads: int) -> Session:
        """Opened on first use: each may hold its own packed copy of the weights."""
        with self._opening:
            if threads not in self._sessions:
                self._sessions[threads] = self._open(threads)
            return self._sessions[threads]


def _closed(threads: int) -> Session:
    raise EngineError("This engine has been closed. Load the bundle again.")


def _piece_size(model: ModelSpec) -> int:
    return max(1, PIECE_PIXELS // math.prod(model.preprocess.size))

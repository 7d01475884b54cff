"""Share chains between threads, and write them as the tables that the interpreter reads."""

from collections.abc import Sequence
from functools import cache
from inspect import signature
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge.engines.fused.cpu.chains import Call, Chain
from vitforge.engines.fused.cpu.kernels.interpreter import CALL_FIELDS, KERNELS, OWN_SLAB

# Chains that keep at least this share of the threads busy are not worth splitting.
_BUSY_ENOUGH = 0.75


class Schedule:
    def __init__(self, threads: int) -> None:
        self.threads, self.slab_bytes = threads, 0
        self.calls: list[Call] = []
        self._phases = [0]
        self._tasks: list[tuple[int, ...]] = []

    def add(self, chains: Sequence[Chain]) -> None:
        """`chains` need all that was added before them, and nothing of each other.

        A chain is best run whole on one core. Those left over once every thread has had as many,
        such as the last stage's one window, go call by call with each call shared out.
        """
        self.slab_bytes = max(self.slab_bytes, *(chain.slab.size for chain in chains))
        left_over = len(chains) % self.threads
        whole = len(chains) - left_over * (left_over < _BUSY_ENOUGH * self.threads)
        self._add_phase([(chain.calls, 1, OWN_SLAB) for chain in chains[:whole]])
        if shared := chains[whole:]:
            parts = -(-self.threads // len(shared))
            for calls in zip_longest(*(chain.calls for chain in shared)):
                self._add_phase([([call], parts, slab) for slab, call in enumerate(calls) if call])

    def tables(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """The phases, the tasks and the calls."""
        calls = np.zeros((len(self.calls), CALL_FIELDS), np.int64)
        for row, call in zip(calls, self.calls, strict=True):
            names = _parameters(call.kernel)
            assert len(names) == len(call.arguments)
            values = [KERNELS.index(call.kernel), call.extent, *(call.arguments[n] for n in names)]
            row[: len(values)] = values
        return np.array(self._phases, np.int64), np.array(self._tasks, np.int64), calls

    def _add_phase(self, runs: list[tuple[list[Call], int, int]]) -> None:
        """Each run of calls comes with the number of parts to split it into, and its slab."""
        for calls, parts, slab in runs:
            first = len(self.calls)
            self.calls.extend(calls)
            self._tasks += [(first, len(self.calls), part, parts, slab) for part in range(parts)]
        if runs:
            self._phases.append(len(self._tasks))


@cache
def _parameters(kernel: Any) -> list[str]:
    """Those after the range of work."""
    return list(signature(kernel.py_func).parameters)[2:]

"""The threads that share a lone image with the thread that asked for it."""

import ctypes
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class Helpers:
    """Threads that are kept off the caller's core.

    Linux often wakes a thread on the core of the one that woke it, above all in a virtual machine,
    and can take longer than a whole image to move it.
    """

    def __init__(self, count: int) -> None:
        self._count, self._ids = count, list[int]()
        self._avoided: tuple[int, int] | None = None
        # PyDLL keeps the GIL through the call, which is quicker than giving it up.
        is_linux = hasattr(os, "sched_setaffinity")
        self._current_core = ctypes.PyDLL(None).sched_getcpu if is_linux and count else None
        self._threads = ThreadPoolExecutor(max(count, 1), "vitforge-helper", _enrol, (self._ids,))

    def start(self, work: Callable[[int], None]) -> None:
        """Call `work(1)`, `work(2)` and so on in the helpers, without waiting for them."""
        if self._current_core:
            self._avoid(self._current_core())
        for number in range(1, self._count + 1):
            self._threads.submit(work, number)

    def _avoid(self, core: int) -> None:
        if self._avoided != (core, len(self._ids)) and (others := os.sched_getaffinity(0) - {core}):
            self._avoided = (core, len(self._ids))
            with suppress(OSError):  # some sandboxes forbid it, which costs only speed
                for thread in self._ids:
                    os.sched_setaffinity(thread, others)


def _enrol(ids: list[int]) -> None:
    ids.append(threading.get_native_id())

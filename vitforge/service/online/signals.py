"""The signals that stop the server and reload its models. Only the main thread can have them."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Signals:
    """A SIGHUP during start-up takes effect once the server is ready. In shutdown it is ignored.

    asyncio's own handlers last only as long as the loop, and without one SIGHUP kills the process.
    """

    def __init__(self) -> None:
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._on_hangup: Callable[[], object] | None = None
        self._missed_hangup = False

    @contextmanager
    def catching_hangups(self) -> Iterator[None]:
        if not self._is_main_thread:
            yield
            return
        previous = signal.signal(signal.SIGHUP, self._hang_up)
        try:
            yield
        finally:
            # None stands for a handler that was set from C, which Python cannot put back.
            signal.signal(signal.SIGHUP, signal.SIG_DFL if previous is None else previous)

    async def until_stopped(self, on_ready: Callable[[], None], reload: Callable[[], None]) -> None:
        """Call `on_ready`, and then `reload` for each SIGHUP, until SIGTERM or SIGINT."""
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        if self._is_main_thread:
            for number in (signal.SIGTERM, signal.SIGINT):
                loop.add_signal_handler(number, stop.set)
        self._on_hangup = lambda: loop.call_soon_threadsafe(reload)
        try:
            on_ready()
            if self._missed_hangup:  # the bundle may have changed after start-up read it
                reload()
            await stop.wait()
        finally:
            self._on_hangup = None
        loop.remove_signal_handler(signal.SIGINT)

    def _hang_up(self, *_: object) -> None:
        if self._on_hangup:
            self._on_hangup()
        else:
            self._missed_hangup = True

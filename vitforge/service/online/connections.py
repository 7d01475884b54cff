"""Accept connections, and bound their number, so that idle ones cannot use up every file."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
# The second is longer than the 60 s for which load balancers count on a kept-alive connection.
FIRST_REQUEST_SECONDS, KEEPALIVE_SECONDS = 10.0, 75.0
# A connection that has been idle for less than this probably has a request on its way.
_GRACE_SECONDS = 0.5
# An upload that has sent nothing for this long counts as idle too.
STALLED_SECONDS = 2.0
_BACKLOG, _PAUSE_SECONDS = 1024, 0.05


@dataclass
class _Connection:
    socket: socket.socket
    opening: asyncio.Task[object]
    deadline: asyncio.TimerHandle
    active_at: float
    # Of the request under way, if there is one; and how much of it had come by `active_at`.
    body: StreamReader | None = None
    received: int = 0

    def is_idle(self, now: float) -> bool:
        if self.body is None:
            return now - self.active_at > _GRACE_SECONDS
        if self.body.total_bytes != self.received:
            self.active_at, self.received = now, self.body.total_bytes
        return not self.body.is_eof() and now - self.active_at > STALLED_SECONDS


class Connections:
    """At the limit, a new connection takes the place of the one that has been idle longest.

    If none is idle, it waits. asyncio's own server has no limit, so the accepting is done here.
    """

    def __init__(self) -> None:
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # A quarter of the files are left for the engines and the rest of the process.
        self._limit = min(MAX_CONNECTIONS, files * 3 // 4 if files > 0 else MAX_CONNECTIONS)
        # The most recently used is last. Closed ones stay until the limit is reached.
        self._all: dict[web.RequestHandler, _Connection] = {}

    def listen(
        self, listener: socket.socket, new_handler: Callable[[], web.RequestHandler]
    ) -> asyncio.Task[None]:
        """Accepts until the task is cancelled."""
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        return asyncio.create_task(self._accept(listener, new_handler))

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if connection := self._all.pop(request.protocol, None):
            self._all[request.protocol] = connection
            connection.body, connection.received = request.content, request.content.total_bytes
            connection.active_at = time.monotonic()
            connection.deadline.cancel()
        try:
            return await handler(request)
        finally:
            if connection:
                connection.body, connection.active_at = None, time.monotonic()

    async def _accept(
        self, listener: socket.socket, new_handler: Callable[[], web.RequestHandler]
    ) -> None:
        loop, has_warned = asyncio.get_running_loop(), False
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except ConnectionError:  # it left while it was waiting
                continue
            except OSError as error:
                if not has_warned:
                    log.warning("A connection must wait: %s. Raise `ulimit -n`.", error.strerror)
                has_warned = True
                self._close_an_idle_one()
                await asyncio.sleep(_PAUSE_SECONDS)
                continue
            self._open(client, new_handler())
            while self._is_over_limit():
                await asyncio.sleep(0 if self._close_an_idle_one() else _PAUSE_SECONDS)

    def _open(self, client: socket.socket, handler: web.RequestHandler) -> None:
        loop = asyncio.get_running_loop()
        self._all[handler] = _Connection(
            client,
            asyncio.create_task(loop.connect_accepted_socket(lambda: handler, client)),
            loop.call_later(FIRST_REQUEST_SECONDS, handler.force_close),
            time.monotonic(),
        )

    def _is_over_limit(self) -> bool:
        if len(self._all) > self._limit:
            self._all = {key: each for key, each in self._all.items() if each.socket.fileno() >= 0}
        return len(self._all) > self._limit

    def _close_an_idle_one(self) -> bool:
        now = time.monotonic()
        for handler, each in self._all.items():
            if handler.transport and each.is_idle(now):
                handler.transport.abort()
                return True
        return False

"""Start the server, and stop it without dropping a request."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from vitforge.bundle.reading import served_name
from vitforge.errors import InputError
from vitforge.options import HOST, PORT, Limits
from vitforge.redaction import redact
from vitforge.runtime.classifier import Classifier
from vitforge.service.online.access import Access
from vitforge.service.online.connections import KEEPALIVE_SECONDS, Connections
from vitforge.service.online.repository import Origin, Repository
from vitforge.service.online.routes import Routes
from vitforge.service.online.signals import Signals

log = logging.getLogger(__name__)


def serve(
    bundles: str | Path | Sequence[str | Path],
    *,
    host: str = HOST,
    port: int = PORT,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    no_auth: bool = False,
    on_ready: Callable[[str, dict[str, Classifier]], None] | None = None,
    **limits: int,
) -> None:
    """Serve each bundle under its folder's name until SIGTERM or SIGINT. See Limits for `limits`.

    SIGHUP opens each bundle again, and serves it if it has changed. Off the main thread there are
    no signals: it serves until the program ends, and reloads only when asked over HTTP.

    `on_ready` is given the URL, whose port is a free one if `port` is 0, and the models by name.
    Each of those is closed when a newer version replaces it.
    """
    Limits(**limits)
    places = _by_name([bundles] if isinstance(bundles, str | os.PathLike) else bundles)
    origins = {
        name: Origin(_anchored(place), precision, backend, device) for name, place in places.items()
    }
    with (signals := Signals()).catching_hangups(), ExitStack() as held:
        listener, access = bind(host, port, no_auth)
        held.enter_context(listener)
        repository = held.enter_context(closing(Repository(origins, limits)))

        def announce(url: str) -> None:
            models = repository.models.values()
            log.info("Serving %s at %s", ", ".join(f"{m.name} ({m.hash})" for m in models), url)
            if on_ready:
                on_ready(url, {model.name: model.classifier for model in models})

        async def until_signalled() -> None:
            async with serving(repository, listener, access) as url:
                await signals.until_stopped(partial(announce, url), repository.reload_all)
                log.info("Finishing the accepted requests. Ctrl-C stops at once.")

        asyncio.run(until_signalled())


def bind(host: str, port: int, no_auth: bool) -> tuple[socket.socket, Access]:
    """Bound but not listening: a taken port shows at once, yet no client gets in too early."""
    if not 0 <= port <= 65535:
        raise InputError(f"A port is 0 to 65535, not {port}.")
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        access = Access(str(address[0]), no_auth)
        with ExitStack() as on_failure:
            listener = on_failure.enter_context(socket.socket(family))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            on_failure.pop_all()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {host!r}, port {port}: {error}. Name another --host or --port."
        ) from error
    return listener, access


@asynccontextmanager
async def serving(
    repository: Repository, listener: socket.socket, access: Access
) -> AsyncIterator[str]:
    """Listen, and yield the URL. Leaving waits for the accepted requests."""
    budget = repository.budget
    async with repository.running():
        app = Routes(repository, access).application()
        connections = Connections()
        app.middlewares.insert(0, connections.track)
        (http_log := log.getChild("http")).addFilter(_is_our_fault)
        runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            handler_cancellation=True,
            keepalive_timeout=KEEPALIVE_SECONDS,
            logger=http_log,
            shutdown_timeout=1,
        )
        await runner.setup()
        try:
            assert runner.server is not None
            accepting = connections.listen(listener, runner.server)
            try:
                host, port = listener.getsockname()[:2]
                yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            finally:
                budget.is_closed = True
                accepting.cancel()
                await asyncio.wait([accepting])
                listener.close()
            # aiohttp's own shutdown stops reading, which would strand a body still on its way.
            while budget.bytes:
                await asyncio.sleep(0.02)
        finally:
            await runner.cleanup()


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs each malformed request with the line at fault, which may hold the API key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _anchored(place: str | Path) -> str | Path:
    """The same place even if the program changes folder. Links are left to be followed afresh."""
    return place if "://" in str(place) else Path(place).absolute()


def _by_name(bundles: Sequence[str | Path]) -> dict[str, str | Path]:
    named: dict[str, str | Path] = {}
    for bundle in bundles:
        if (name := served_name(bundle)) in named or name == "stats":
            owner = redact(str(named.get(name, "the protocol")))
            raise InputError(
                f"A model is named after its folder, and {name!r} is taken by {owner}. "
                f"Rename {redact(str(bundle))}, or link to it."
            )
        named[name] = bundle
    if not named:
        raise InputError("There is nothing to serve. Name at least one bundle.")
    return named

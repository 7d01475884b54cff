"""The server's URLs, and how errors become replies."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from importlib import resources
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from vitforge import __version__
from vitforge.errors import DeviceLostError, InputError, TooLargeError, VitforgeError
from vitforge.service.online import inference
from vitforge.service.online.access import Access
from vitforge.service.online.admission import Refusal, Ticket, try_later
from vitforge.service.online.bodies import TRANSFER_SECONDS, read_body
from vitforge.service.online.models import HASH_FIELD, HASH_HEADER, ServedModel
from vitforge.service.online.repository import Repository
from vitforge.service.triton_server import VERSION

log = logging.getLogger(__name__)

Endpoint = Callable[[ServedModel, web.Request, Ticket], Awaitable[web.Response]]

EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "statistics")
_PAGE = {"/": ("index.html", "text/html"), "/page.js": ("page.js", "text/javascript")}
_PAGE_POLICY = (
    "default-src 'self'; style-src 'unsafe-inline'; img-src blob: data:; frame-ancestors 'none'"
)
# Orchestrators probe these with no key, and the page holds nothing of the models.
_OPEN = {"/v2/health/live", "/v2/health/ready", *_PAGE}
# The protocol says "4xx for false", and Triton Inference Server uses this one.
_NOT_READY = 400
_CLIENT_LEFT = 499


class _LoadRequest(msgspec.Struct, forbid_unknown_fields=True):
    """In Triton Inference Server, `parameters` replace the model's configuration and files."""

    parameters: dict[str, msgspec.Raw] | None = None


class Routes:
    def __init__(self, repository: Repository, access: Access) -> None:
        self._repository, self._access = repository, access
        self._models, self._budget = repository.models, repository.budget

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        get, post = app.router.add_get, app.router.add_post
        get("/v2/models/stats", self._statistics)
        for model in ("/models/{name:[^/]+}", "/models/{name:[^/]+}/versions/{version}"):
            post(f"/v2{model}/infer", self._accounted(inference.infer))
            post(f"/v1{model}/predict", self._accounted(inference.predict))
            post(f"/v1{model}/classify", self._accounted(inference.classify))
            get(f"/v2{model}", self._metadata)
            get(f"/v2{model}/config", self._config)
            get(f"/v2{model}/stats", self._statistics)
            get(f"/v2{model}/ready", self._ready)
        get("/v2", self._server_metadata)
        get("/v2/health/live", self._live)
        get("/v2/health/ready", self._ready)
        post("/v2/repository/index", self._index)
        post("/v2/repository/models/{name:[^/]+}/load", self._load)
        get("/metrics", self._prometheus)
        for path in _PAGE:
            get(path, self._page)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _OPEN:
                self._access.require(request)
            return await handler(request)
        except Exception as error:
            return _error_reply(error, request)

    def _accounted(self, endpoint: Endpoint) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            model, start, status = self._model(request), time.perf_counter(), _CLIENT_LEFT
            try:
                with self._budget.admit() as ticket:
                    with model.in_use():
                        reply = await endpoint(model, request, ticket)
                    reply.headers[HASH_HEADER] = model.hash
                    await _send(reply, request)
                status = reply.status
            except ConnectionError:
                reply = web.Response(status=status)
            except Exception as error:
                status = (reply := _error_reply(error, request)).status
                reply.headers[HASH_HEADER] = model.hash
            finally:
                model.metrics.request_ended(endpoint.__name__, status, time.perf_counter() - start)
            return reply

        return handle

    def _model(self, request: web.Request) -> ServedModel:
        name, version = request.match_info["name"], request.match_info.get("version", VERSION)
        if name not in self._models or version != VERSION:
            raise Refusal(
                404,
                f"There is no model {name!r} with version {version}. The server has version "
                f"{VERSION} of {', '.join(self._models)}.",
            )
        return self._models[name]

    def _named_or_all(self, request: web.Request) -> list[ServedModel]:
        return [self._model(request)] if request.match_info else list(self._models.values())

    async def _live(self, _: web.Request) -> web.Response:
        return web.json_response({"live": True})

    async def _ready(self, request: web.Request) -> web.Response:
        if self._budget.is_closed or any(model.fault for model in self._named_or_all(request)):
            why = "It is shutting down." if self._budget.is_closed else "A device has been lost."
            return web.json_response({"ready": False, "error": why}, status=_NOT_READY)
        return web.json_response({**request.match_info, "ready": True})

    async def _server_metadata(self, _: web.Request) -> web.Response:
        about = {"name": "vitforge", "version": __version__, "extensions": EXTENSIONS}
        return web.json_response(about)

    async def _metadata(self, request: web.Request) -> web.Response:
        model = self._model(request)
        return web.json_response(model.metadata(), headers={HASH_HEADER: model.hash})

    async def _config(self, request: web.Request) -> web.Response:
        model = self._model(request)
        return web.json_response(model.config(), headers={HASH_HEADER: model.hash})

    async def _statistics(self, request: web.Request) -> web.Response:
        models = self._named_or_all(request)
        stats = [{"name": m.name, "version": VERSION, **m.metrics.statistics()} for m in models]
        return web.json_response({"model_stats": stats})

    async def _index(self, _: web.Request) -> web.Response:
        def entry(model: ServedModel) -> dict[str, Any]:
            state = "UNAVAILABLE" if model.fault else "READY"
            reason = model.fault or "The weights are random." * model.spec.random_weights
            return {"name": model.name, "version": VERSION, "state": state, "reason": reason}

        return web.json_response([entry(model) for model in self._models.values()])

    async def _load(self, request: web.Request) -> web.Response:
        name = self._model(request).name
        with self._budget.admit() as ticket:
            _require_no_overrides(await read_body(request, ticket))
            # A client that leaves must not cancel it: others may be waiting for the same reload.
            result = await asyncio.shield(self._repository.reload(name))
        headers = {HASH_HEADER: result.hash}
        if result.outcome == "failed":
            raise Refusal(400, result.message, headers)
        reply = {"name": name, HASH_FIELD: result.hash, "outcome": result.outcome}
        return web.json_response(reply, headers=headers)

    async def _prometheus(self, _: web.Request) -> web.Response:
        text = generate_latest(self._repository.metrics.registry)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _page(self, request: web.Request) -> web.Response:
        file, kind = _PAGE[request.path]
        text = (resources.files(__package__) / file).read_text("utf-8")
        headers = {"Content-Security-Policy": _PAGE_POLICY}
        return web.Response(text=text, content_type=kind, headers=headers)


def _require_no_overrides(body: bytes) -> None:
    remedy = "Put the new bundle where the server was started from, and send an empty body or {}."
    try:
        parameters = msgspec.json.decode(body.strip() or b"{}", type=_LoadRequest).parameters
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The body is not a load request ({error!s:.100}). {remedy}") from error
    if parameters:
        raise InputError(
            "This server takes no configuration, file or other parameter from a load request, and "
            f"was sent {next(iter(parameters))[:40]!r}. {remedy}"
        )


async def _send(reply: web.Response, request: web.Request) -> None:
    """Send the reply while the request is still charged, so that unread replies cannot pile up."""
    if request.transport is None:
        raise ConnectionResetError
    timer = asyncio.get_running_loop().call_later(TRANSFER_SECONDS, request.transport.abort)
    try:
        await reply.prepare(request)
        await reply.write_eof()
    finally:
        timer.cancel()


def _error_reply(error: Exception, request: web.Request) -> web.Response:
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, web.HTTPException):
        refusal = Refusal(error.status, f"{error.reason}: {request.method} {request.path}")
    elif isinstance(error, InputError):
        refusal = Refusal(413 if isinstance(error, TooLargeError) else 400, str(error))
    elif isinstance(error, DeviceLostError):
        refusal = try_later(str(error))
    else:
        log.error("%s %r failed.", request.method, request.path, exc_info=error)
        is_ours = isinstance(error, VitforgeError)
        refusal = Refusal(500, str(error) if is_ours else "The server failed. Its log says why.")
    # A traceback's frames hold the request's body, in a cycle that only a full collection frees.
    error.__traceback__ = None
    return web.json_response(
        {"error": str(refusal)}, status=refusal.status, headers=refusal.headers
    )

"""The server's models by name, and how a new version takes an old one's place.

A new version is opened and self-checked in a thread while the old one goes on answering. The switch
is then one assignment on the event loop. A request keeps the version that it started with.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from vitforge.bundle import open_bundle
from vitforge.errors import DeviceLostError, VitforgeError, WrongResultError
from vitforge.options import Limits
from vitforge.redaction import describe, redact
from vitforge.runtime.classifier import Classifier, load
from vitforge.service.online.admission import Budget, limits_for
from vitforge.service.online.memory import close_and_release
from vitforge.service.online.metrics import Metrics, ModelMetrics
from vitforge.service.online.models import ServedModel

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Where a model comes from, and which engine was asked for. Every version is opened alike."""

    place: str | Path
    precision: str | None = None
    backend: str | None = None
    device: str | None = None


@dataclass(frozen=True)
class Reload:
    """How a reload ended. `hash` is of the version that serves now."""

    outcome: Literal["loaded", "unchanged", "failed"]
    hash: str
    message: str


class Repository:
    """Creating one opens and self-checks every model. After that, only the event loop uses it.

    A model that is given as an open Classifier stays the caller's to close, and cannot be reloaded.
    """

    def __init__(self, sources: Mapping[str, Origin | Classifier], limits: dict[str, int]) -> None:
        self.budget = budget = Budget(Limits(**limits))
        self.metrics = Metrics(lambda: budget.bytes)
        self.models: dict[str, ServedModel] = {}
        self._sources, self._given_limits = sources, limits
        # Counts belong to the name, so they run on from one version to the next.
        self._model_metrics = {name: ModelMetrics(self.metrics, name) for name in sources}
        self._turn = asyncio.Lock()
        # Always the same thread, so that each reload reuses the last one's scratch memory.
        self._opener = ThreadPoolExecutor(1, "vitforge-reload")
        self._not_begun: dict[str, asyncio.Task[Reload]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for name in sources:
                self._put_in_service(self._open(name))
            on_failure.pop_all()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Watches the GPUs. Leaving waits for any reload, since a thread cannot be interrupted."""
        for name in self.models:  # a variable here that held a model would outlive every reload
            self.models[name].start_watching()
        try:
            yield
        finally:
            self.budget.is_closed = True
            while self._tasks:
                await asyncio.wait(self._tasks)
            for model in self.models.values():
                await model.drain()

    def reload(self, name: str) -> asyncio.Task[Reload]:
        """Reloads take turns, so that only one new version is being opened at a time.

        Callers share a reload that has not begun. One that has may have read the bundle too early.
        """
        if name not in self._not_begun:
            self._not_begun[name] = self._start(self._reload_in_turn(name))
        return self._not_begun[name]

    def reload_all(self) -> None:
        for name in self.models:
            self.reload(name)

    def close(self) -> None:
        self._opener.shutdown()
        for model in self.models.values():
            model.close()

    async def _reload_in_turn(self, name: str) -> Reload:
        async with self._turn:
            del self._not_begun[name]
            result = await self._reload(self.models[name])
        self._model_metrics[name].reload_ended(result.outcome)
        log.log(logging.ERROR if result.outcome == "failed" else logging.INFO, "%s", result.message)
        return result

    async def _reload(self, old: ServedModel) -> Reload:
        def failed(why: str) -> Reload:
            message = f"{old.name} was not reloaded, and {old.hash} still serves. {why}"
            return Reload("failed", old.hash, message)

        if not isinstance(origin := self._sources[old.name], Origin):
            return failed("It was not started from a bundle's path or URL.")
        if self.budget.is_closed:
            return failed("The server is shutting down.")
        try:
            new = await asyncio.wrap_future(self._opener.submit(self._open_if_changed, old, origin))
        except VitforgeError as error:
            return failed(redact(str(error)))
        except Exception as error:  # a storage's client or a backend may raise anything
            return failed(f"{describe(error, str(origin.place))}.")
        if new is None:
            return Reload("unchanged", old.hash, f"{old.name} is unchanged: {old.hash} serves.")
        self._put_in_service(new)
        new.start_watching()
        self._start(self._retire(old))
        return Reload("loaded", new.hash, f"{new.name} is now {new.hash}, in place of {old.hash}.")

    def _open_if_changed(self, old: ServedModel, origin: Origin) -> ServedModel | None:
        """The manifest has every file's hash, so it alone tells. A lost device is tried afresh."""
        if not old.fault and open_bundle(origin.place).manifest == old.classifier.manifest:
            return None
        return self._open(old.name)

    def _open(self, name: str) -> ServedModel:
        with ExitStack() as owned:
            if isinstance(source := self._sources[name], Origin):
                opened = load(source.place, source.precision, source.backend, source.device)
                source = owned.enter_context(opened)
            max_pixels = self.budget.limits.max_pixels
            try:
                return ServedModel(name, source, self._model_metrics[name], max_pixels, owned)
            except DeviceLostError as error:
                raise WrongResultError(str(error)) from error

    def _put_in_service(self, model: ServedModel) -> None:
        self.budget.limits = limits_for([model.spec], self._given_limits, self.budget.limits)
        self.models[model.name] = model
        model.metrics.now_serving(model.hash, model.classifier.replicas)

    async def _retire(self, old: ServedModel) -> None:
        await old.drain()
        await asyncio.to_thread(close_and_release, old.close)

    def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

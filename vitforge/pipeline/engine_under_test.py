"""An engine that a command checks or times, and whose self-check it records in the bundle."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from vitforge.bundle import Bundle, Draft, SelfCheck
from vitforge.data.preprocess import Pixels
from vitforge.engines.cuda.device_arrays import DeviceArray
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.engine import Engine
from vitforge.engines.runner import Batch, Runner
from vitforge.errors import EngineError, UnavailableError
from vitforge.outputs import Outputs
from vitforge.pipeline.isolation import holder_for
from vitforge.verify.self_check import Fault, Probes, build_batches, read_probes
from vitforge.worker import Holder

T = TypeVar("T")
log = logging.getLogger(__name__)


class EngineUnderTest:
    """A runner that opens its engine on first use, so that results already known cost nothing.

    A GPU engine is opened in a process of its own. If an engine raises, crashes or hangs, that is
    recorded as a failed self-check and kept in `fault`, and the call raises EngineError.
    """

    def __init__(self, draft: Draft, engine: Engine) -> None:
        self.draft, self.engine = draft, engine
        self.fault: str | None = None
        self._holder: Holder | None = None
        self._is_open = False

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        if not isinstance(batch, DeviceArray):
            return self.apply(_run, batch, crowded)
        # One process's device addresses mean nothing in another, so the pixels go by the host.
        with closing(Gpu(self.engine.gpu_index)) as gpu, gpu.current():
            pixels = gpu.to_host(batch)
        return self.apply(_run_from_device, pixels, self.engine.gpu_index)

    def apply(self, function: Callable[..., T], *arguments: Any, seconds: float = 0) -> T:
        """Return `function(runner, *arguments)`, called in the process where the engine is."""
        if self.fault:
            raise EngineError(self.fault)
        try:
            return self._opened().apply(function, *arguments, seconds=seconds)
        except EngineError as error:
            self._record(str(error))
            raise

    def find_fault(self) -> str | None:
        """Self-check the engine, unless it is known to work here, and record the outcome."""
        draft, engine = self.draft, self.engine
        if self.fault or draft.manifest.has_passed_self_check(engine.artifact, engine.here):
            return self.fault
        sizes = build_batches(draft.model.max_batch, engine.here.device)
        try:
            fault = self.apply(_self_check, read_probes(draft, engine.precision), sizes)
        except EngineError:
            return self.fault
        self._record(fault.reason if fault else None)
        return self.fault

    def close(self) -> None:
        holder, self._holder = self._holder, None
        if holder is None:
            return
        with closing(holder):
            # After a fault on a GPU nothing more can be asked of it, and its process is ending.
            if self._is_open and not (self.fault and self.engine.here.device == "cuda"):
                try:
                    holder.apply(_close)
                except EngineError as error:
                    self._record(f"on closing, {error}")

    def __enter__(self) -> "EngineUnderTest":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and self.engine.here.device == "cuda":
            self._is_open = False  # an interrupt has ended its process, through no fault of its own
        self.close()

    def _opened(self) -> Holder:
        if self._holder is None:
            self._holder, self._is_open = holder_for(self.engine.here.device), False
            try:
                self._holder.make(self.engine.open, Bundle(self.draft.path, self.draft.manifest))
            except UnavailableError as error:  # such as a package that is there but cannot load
                raise EngineError(str(error)) from error
            self._is_open = True
        return self._holder

    def _record(self, fault: str | None) -> None:
        self.fault = fault
        if fault:
            log.error("The %s engine failed its self-check: %s", self.engine.name, fault)
        self.draft.record(SelfCheck(self.engine.artifact.sha256, self.engine.here, fault))


def _run(runner: Runner, batch: Batch, crowded: bool) -> Outputs:
    return runner.run(batch, crowded)


def _run_from_device(runner: Runner, pixels: Pixels, gpu_index: int) -> Outputs:
    with closing(Gpu(gpu_index)) as gpu, gpu.current():
        return runner.run(gpu.to_device(pixels))


def _self_check(runner: Runner, probes: Probes, batch_sizes: list[int]) -> Fault | None:
    return probes.find_fault(runner, batch_sizes)


def _close(runner: Runner) -> None:
    runner.close()

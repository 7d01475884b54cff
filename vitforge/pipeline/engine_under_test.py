"""One engine on trial: opened at most once, and self-checked before anything else runs it."""

import logging
from functools import cached_property

from vitforge.bundle import Draft, SelfCheck
from vitforge.engines.engine import Engine
from vitforge.engines.runner import Runner
from vitforge.errors import EngineError
from vitforge.verify.self_check import build_batches, read_probes

log = logging.getLogger(__name__)


class EngineUnderTest:
    def __init__(self, draft: Draft, engine: Engine) -> None:
        self.draft, self.engine = draft, engine

    @cached_property
    def runner(self) -> Runner:
        return self.engine.open(self.draft)

    def find_fault(self) -> str | None:
        """Self-check the engine, unless it is known to work here, and record the outcome."""
        draft, engine = self.draft, self.engine
        known = draft.manifest.self_check(engine.artifact, engine.here)
        if known and not known.fault:
            return None
        probes = read_probes(draft, engine.precision)
        try:
            fault = probes.find_fault(self.runner, build_batches(draft.model.max_batch))
        except EngineError as error:
            fault = str(error)
        if fault:
            log.error("The %s engine failed its self-check: %s", engine.name, fault)
        draft.record(SelfCheck(engine.artifact.sha256, engine.here, fault))
        return fault

    def __enter__(self) -> "EngineUnderTest":
        return self

    def __exit__(self, *_: object) -> None:
        if "runner" in vars(self):
            self.runner.close()

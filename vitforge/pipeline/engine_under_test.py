"""An engine that a command checks or times, and whose self-check it records in the bundle."""

import logging
from functools import cached_property

from vitforge.bundle import Draft, SelfCheck
from vitforge.engines.engine import Engine
from vitforge.engines.runner import Batch, Runner
from vitforge.outputs import Outputs
from vitforge.verify.self_check import build_batches, read_probes

log = logging.getLogger(__name__)


class EngineUnderTest:
    """A runner that opens its engine on first use, so that results already known cost nothing."""

    def __init__(self, draft: Draft, engine: Engine) -> None:
        self.draft, self.engine = draft, engine

    @cached_property
    def runner(self) -> Runner:
        return self.engine.open(self.draft)

    def run(self, batch: Batch, crowded: bool = False) -> Outputs:
        return self.runner.run(batch, crowded)

    def find_fault(self) -> str | None:
        """Self-check the engine, unless it is known to work here, and record the outcome."""
        draft, engine = self.draft, self.engine
        if draft.manifest.has_passed_self_check(engine.artifact, engine.here):
            return None
        probes = read_probes(draft, engine.precision)
        # Checked through `self`, so that an engine that cannot be opened is a fault too.
        fault = probes.find_fault(self, build_batches(draft.model.max_batch))
        reason = fault.reason if fault else None
        if reason:
            log.error("The %s engine failed its self-check: %s", engine.name, reason)
        draft.record(SelfCheck(engine.artifact.sha256, engine.here, reason))
        return reason

    def close(self) -> None:
        if "runner" in vars(self):
            self.runner.close()

    def __enter__(self) -> "EngineUnderTest":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

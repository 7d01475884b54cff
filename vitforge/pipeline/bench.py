"""The bench command: how fast each engine is on this machine."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from vitforge.bundle import Timing
from vitforge.bundle.probes import probe_images
from vitforge.engines.engine import machine_name
from vitforge.engines.request import Request
from vitforge.errors import EngineError, InputError, WrongResultError
from vitforge.options import (
    BENCH_BATCHES,
    BENCH_SECONDS,
    MAX_BATCH_LIMIT,
    OptimiseFor,
    check_optimise_for,
)
from vitforge.pipeline.editing import editing
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.pipeline.settings import setting
from vitforge.progress import track
from vitforge.runtime.selection import require_engines
from vitforge.verify.benchmark import time_runner

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchResult:
    """`timings` is by engine name."""

    timings: dict[str, list[Timing]]
    random_weights: bool


def bench(
    bundle: str | Path,
    *,
    batch: Sequence[int] = BENCH_BATCHES,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    seconds: float = BENCH_SECONDS,
    optimise_for: OptimiseFor | None = None,
) -> BenchResult:
    """Time each engine that runs here, for about `seconds` at each batch size.

    The timings are recorded if the bundle is writable. So is `optimise_for`, which says whether
    the best throughput or the latency at batch 1 chooses the default engine.
    """
    check_optimise_for(optimise_for)
    if not batch or not all(1 <= size <= MAX_BATCH_LIMIT for size in batch):
        raise InputError(f"Batch sizes are 1 to {MAX_BATCH_LIMIT}, not {list(batch)}.")
    if not 0 < seconds <= 600:
        raise InputError(f"--seconds must be above 0 and at most 600, not {seconds}.")
    timings = {}
    with editing(bundle, allow_read_only=True, allow_packed=True) as draft:
        setting(draft, "optimise_for", optimise_for, None)
        for engine in require_engines(draft, Request(precision, backend, device)):
            with EngineUnderTest(draft, engine) as subject:
                found = [] if subject.find_fault() else time_engine(subject, batch, seconds)
            if not subject.fault:
                timings[engine.name] = found
    if not timings:
        raise WrongResultError(f"No engine passes its self-check. Run {draft.command('build')}.")
    return BenchResult(timings, draft.model.random_weights)


def time_engine(
    subject: EngineUnderTest, batch_sizes: Sequence[int], seconds: float
) -> list[Timing]:
    """An engine that fails meanwhile has no timings, and `subject.fault` says why."""
    draft, engine = subject.draft, subject.engine
    timings = []
    for size in track(batch_sizes, f"Timing {engine.name}", len(batch_sizes)):
        settings = (probe_images(draft, size), draft.model.max_batch, seconds)
        try:
            # The clock runs beside the engine, so no figure includes the trip between processes.
            speeds = subject.apply(time_runner, *settings, seconds=3 * seconds)
        except EngineError:
            return []
        where = (engine.artifact.sha256, engine.here, machine_name(engine.here))
        timings += [Timing(*where, batch=size, scope=s, **asdict(speeds[s])) for s in speeds]
    for timing in timings:
        draft.record(timing)
    return timings

"""What a bundle holds, what is proven about each engine, and which one runs here."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vitforge.bundle import Artifact, Bundle, ParityReport, Target, Timing
from vitforge.bundle.records import Verdict
from vitforge.engines.engine import engine_name
from vitforge.engines.request import Request
from vitforge.errors import UnavailableError
from vitforge.options import OptimiseFor
from vitforge.runtime.carry_over import as_packed, needs_carrying_over
from vitforge.runtime.gpu_decoding import is_gpu_decoded
from vitforge.runtime.needs import needed_to_run
from vitforge.runtime.selection import choose, deciding_timings
from vitforge.runtime.unused_gpu import find_unused_gpu

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Row:
    """An engine on one kind of device that has run it (`ran_on`), or a simulated graph.

    `status` is for display: a verdict, `simulated <verdict>`, `self-checked` (no parity run yet)
    or `built, unverified` (never run). Code should read `verdict`, which is None for the last two.
    It is `missing` if a file that the engine needs is: `missing` lists those.
    `timing` is the one that the default is chosen by, with copies.
    """

    engine: str
    precision: str
    file: str
    size: int
    status: str
    reason: str
    ran_on: Target | None = None
    report: ParityReport | None = None
    timing: Timing | None = None
    is_default: bool = False
    verdict: Verdict | None = None
    missing: tuple[str, ...] = ()

    @property
    def is_simulated(self) -> bool:
        return self.report is not None and self.report.simulated


@dataclass(frozen=True)
class Summary:
    """`verdict` is the default engine's: `fail` if none is fit to run.

    After `deploy` it is also `fail` if a GPU that was meant to be used is not. `errors` says why.
    `missing` lists the files that are absent or of the wrong size. `size` is the others' bytes.
    """

    bundle: str
    model: str
    random_weights: bool
    outputs: dict[str, tuple[int, ...]]
    input: str
    max_batch: int
    preprocess: str
    graphs: list[str]
    calibration: dict[str, dict[str, Any]]
    engines: list[Row]
    default: str | None
    reason: str
    verdict: Verdict
    errors: list[str]
    is_packed: bool
    size: int
    missing: list[str]
    optimise_for: OptimiseFor


def summarise(bundle: Bundle, request: Request, errors: Sequence[str] = ()) -> Summary:
    manifest, model = bundle.manifest, bundle.model
    verdict: Verdict
    files = {artifact.file: artifact for artifact in manifest.artifacts}
    missing = [file for file, artifact in files.items() if not bundle.has_file(artifact)]
    try:
        default, reason = choose(bundle, request)
        _require_files(bundle, default.artifact, missing)
        chosen = (default.artifact, default.here)
        name, verdict = default.name, manifest.verdict(*chosen) or "inconclusive"
        if needs_carrying_over(bundle, default):
            chosen = (default.artifact, as_packed(bundle, default).here)
    except UnavailableError as error:
        chosen, name, reason, verdict = None, None, str(error), "fail"
    graphs = [artifact for artifact in manifest.artifacts if artifact.kind == "graph"]
    rows = [
        _marked(row, _lacking(bundle, engine, missing))
        for engine in manifest.engines
        for row in _engine_rows(bundle, engine, chosen)
    ]
    simulated = [
        _marked(row, [graph] if graph.file in missing else [])
        for graph in graphs
        for row in _simulated_rows(bundle, graph)
    ]
    return Summary(
        bundle=bundle.place,
        model=model.name,
        random_weights=model.random_weights,
        outputs=model.output_shapes,
        input=f"{model.input_dtype} {list(model.input_shape(0)[1:])}",
        max_batch=model.max_batch,
        preprocess=str(model.preprocess),
        graphs=[graph.file for graph in graphs if graph.file not in missing],
        calibration={
            str(a.precision): a.details for a in manifest.artifacts if a.kind == "statistics"
        },
        engines=sorted(rows, key=lambda row: row.engine) + simulated,
        default=name,
        reason=reason,
        verdict=verdict,
        errors=list(errors),
        is_packed=manifest.is_packed,
        size=sum(artifact.size for file, artifact in files.items() if file not in missing),
        missing=missing,
        optimise_for=manifest.optimise_for,
    )


def summarise_deployment(bundle: Bundle, request: Request, errors: Sequence[str]) -> Summary:
    """As `summarise`, but falling back to the CPU beside a GPU and its backend is no success."""
    summary = summarise(bundle, request, errors)
    if summary.default and choose(bundle, request)[0].here.device == "cuda":
        return summary
    if (unused := find_unused_gpu(bundle, request)) is None:
        return summary
    if not unused.has_backend:
        log.warning("%s", unused.reason)
        return summary
    return replace(summary, verdict="fail", errors=[*errors, unused.reason])


def _lacking(bundle: Bundle, engine: Artifact, missing: list[str]) -> list[Artifact]:
    return [a for a in needed_to_run(bundle, engine) if a.file in missing] if missing else []


def _require_files(bundle: Bundle, engine: Artifact, missing: list[str]) -> None:
    if lacking := _lacking(bundle, engine, missing):
        raise UnavailableError(
            f"{engine_name(engine)} would be the default, but {lacking[0].file} is missing or cut "
            f"short. {bundle.remedy(lacking[0])}"
        )


def _marked(row: Row, lacking: list[Artifact]) -> Row:
    files = tuple(artifact.file for artifact in lacking)
    return replace(row, status="missing", missing=files) if files else row


def _engine_rows(
    bundle: Bundle, engine: Artifact, chosen: tuple[Artifact, Target] | None
) -> Iterator[Row]:
    manifest = bundle.manifest
    identity = (engine_name(engine), str(engine.precision), engine.file, engine.size)
    checks = [
        check
        for check in manifest.self_checks
        if check.engine == engine.sha256 and engine.target and engine.target.admits(check.target)
    ]
    if not checks:
        is_default = chosen is not None and chosen[0] == engine
        yield Row(*identity, "built, unverified", "no device has run it", is_default=is_default)
    for check in checks:
        report = manifest.report(engine, check.target)
        timings = deciding_timings(bundle, engine, check.target)
        verdict = manifest.verdict(engine, check.target)
        yield Row(
            *identity,
            verdict=verdict,
            status=verdict or "self-checked",
            reason=check.fault or (report.reason if report else "parity has not been run"),
            ran_on=check.target,
            report=report,
            timing=max(timings, key=lambda timing: timing.images_per_second, default=None),
            is_default=chosen == (engine, check.target),
        )
    decoded = (r for r in manifest.verdicts if is_gpu_decoded(r) and r.engine == engine.sha256)
    for target in dict.fromkeys(report.target for report in decoded):
        if report := manifest.report(engine, target):
            yield Row(
                report.name,
                *identity[1:],
                report.verdict,
                report.reason,
                target,
                report,
                verdict=report.verdict,
            )


def _simulated_rows(bundle: Bundle, graph: Artifact) -> Iterator[Row]:
    verdicts = bundle.manifest.verdicts
    for target in dict.fromkeys(
        r.target for r in verdicts if r.simulated and r.engine == graph.sha256
    ):
        if report := bundle.manifest.report(graph, target):
            identity = (graph.file, report.precision, graph.file, graph.size)
            yield Row(
                *identity,
                f"simulated {report.verdict}",
                report.reason,
                target,
                report,
                verdict=report.verdict,
            )

"""The pack command: a copy of a bundle with only what running its passed engines needs."""

import logging
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from vitforge.bundle import Artifact, Bundle, Manifest, Target, open_bundle
from vitforge.bundle.packed import check_destination, write_packed
from vitforge.engines.engine import Engine, engine_name
from vitforge.engines.request import Request
from vitforge.errors import UnavailableError, WrongResultError
from vitforge.host import local_path
from vitforge.options import OptimiseFor, check_optimise_for
from vitforge.pipeline.info import info
from vitforge.pipeline.onnx_metadata import is_whole_model, with_metadata
from vitforge.pipeline.report import REPORT
from vitforge.report.pages import is_ours
from vitforge.report.summary import Summary
from vitforge.runtime.gpu_decoding import SUFFIX as GPU_DECODED
from vitforge.runtime.needs import needed_to_run
from vitforge.runtime.selection import choose, require_engines
from vitforge.verify.passed_outputs import record_outputs
from vitforge.verify.self_check import LOAD_BATCHES, read_probes

log = logging.getLogger(__name__)


def pack(
    bundle: str | Path,
    output: str | Path,
    *,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    optimise_for: OptimiseFor | None = None,
) -> Summary:
    """Write the default engine of `bundle` to `output`. Each is a folder or an fsspec URL.

    With `precision`, `backend` or `device`, every engine that fits them is packed instead. An
    engine must have passed parity on this kind of machine. `optimise_for` chooses the default by
    another timing than the bundle's own. A bundle that is already packed is copied.
    """
    request = Request(precision, backend, device)
    check_optimise_for(optimise_for)
    source = open_bundle(bundle)
    check_destination(output)
    if optimise_for:
        settings = source.manifest.settings | {"optimise_for": optimise_for}
        source.manifest = replace(source.manifest, settings=settings)

    if source.manifest.is_packed:
        engines, recorded = _listed_engines(source, request), {}
    else:
        passed = _passed_engines(source, request)
        engines = [engine.artifact for engine in passed]
        recorded = {a.file: (a, data) for a, data in (_record(source, each) for each in passed)}
    copied = {(a.kind, a.file, a.target): a for e in engines for a in needed_to_run(source, e)}
    artifacts = (*copied.values(), *(artifact for artifact, _ in recorded.values()))
    manifest = _only(source.manifest, artifacts)
    contents = {artifact.sha256: data for artifact, data in recorded.values()}
    for artifact in {each.sha256: each for each in copied.values()}.values():
        data, sha256 = source.read(artifact), artifact.sha256
        if is_whole_model(artifact):  # one that 0.1.0 wrote has no metadata yet
            data = with_metadata(data, source.model)
            new = Artifact.of(artifact.kind, artifact.file, data)
            manifest, sha256 = manifest.with_rewritten(sha256, new), new.sha256
        contents[sha256] = data

    if (folder := local_path(output)) and is_ours(folder / REPORT):
        (folder / REPORT).unlink(missing_ok=True)  # it describes the bundle that is being replaced
    write_packed(output, manifest, contents)
    return info(output, device=device)


def _passed_engines(bundle: Bundle, request: Request) -> list[Engine]:
    is_default = request == Request()
    engines = [choose(bundle, request)[0]] if is_default else require_engines(bundle, request)
    verdicts = [bundle.manifest.verdict(engine.artifact, engine.here) for engine in engines]
    pairs = list(zip(engines, verdicts, strict=True))
    others = "; ".join(f"{e.name}: {v or 'not checked'}" for e, v in pairs if v != "pass")
    if "pass" not in verdicts:
        raise UnavailableError(
            f"Only an engine that has passed parity on this kind of machine is packed ({others}). "
            f"Check the engines here with {bundle.command('deploy', '--eval', 'DIR')}."
        )
    if others:
        log.warning("Left out, since they have not passed parity here: %s.", others)
    return [engine for engine, verdict in pairs if verdict == "pass"]


def _listed_engines(bundle: Bundle, request: Request) -> list[Artifact]:
    """A packed engine keeps the outputs that it has, so it need not be able to run here."""
    wanted = [Target(backend.name, backend.device) for backend in request.backends()]
    engines = [
        engine
        for engine in bundle.manifest.engines
        if request.precision in (None, engine.precision)
        and any(engine.target and kind.admits(engine.target) for kind in wanted)
    ]
    if not engines:
        held = ", ".join(map(engine_name, bundle.manifest.engines))
        raise UnavailableError(
            f"{bundle.place} was packed with only {held}. Pack the full bundle to get another."
        )
    return engines


def _record(bundle: Bundle, engine: Engine) -> tuple[Artifact, bytes]:
    """The hardware and version are those of its verdict, so these are the outputs that passed."""
    with closing(engine.open(bundle)) as runner:
        if fault := read_probes(bundle, engine.precision).find_fault(runner, LOAD_BATCHES):
            raise fault.error or WrongResultError(
                f"The {engine.name} engine now fails its self-check, so it is not packed: "
                f"{fault.reason}. Rebuild it with {bundle.command('build')}."
            )
        return record_outputs(bundle, engine.artifact, engine.here, runner)


def _only(manifest: Manifest, artifacts: tuple[Artifact, ...]) -> Manifest:
    """Results from other machines stay too: an engine that failed on one must not run there."""
    engines = {
        (a.sha256, a.target.backend, a.target.device)
        for a in artifacts
        if a.kind == "engine" and a.target
    }

    def is_packed(sha256: str, target: Target) -> bool:
        # Two backends may run one file. A GPU decoder's target has a suffix after the backend.
        return (sha256, target.backend.removesuffix(GPU_DECODED), target.device) in engines

    return replace(
        manifest,
        is_packed=True,
        artifacts=artifacts,
        self_checks=tuple(r for r in manifest.self_checks if is_packed(r.engine, r.target)),
        verdicts=tuple(
            r for r in manifest.verdicts if is_packed(r.engine, r.target) and not r.simulated
        ),
        timings=tuple(r for r in manifest.timings if is_packed(r.engine, r.target)),
    )

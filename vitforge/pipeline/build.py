"""The build command: each graph becomes an engine for each backend on this machine."""

import importlib.util
import logging
import re
import shlex
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from vitforge import __version__
from vitforge.bundle import Artifact, Bundle, Draft, Target, open_bundle
from vitforge.bundle.manifest import recipe_of
from vitforge.bundle.writing import folder_of
from vitforge.engines.backend import Backend, BuiltEngine
from vitforge.engines.engine import Engine
from vitforge.engines.request import Request, survey
from vitforge.engines.tensorrt import trtexec as trtexec_program
from vitforge.engines.tensorrt.backend import TensorRt
from vitforge.errors import (
    EngineError,
    GpuSetupError,
    InputError,
    UnavailableError,
    UnsupportedError,
)
from vitforge.pipeline.editing import editing
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.pipeline.fused_program import add_program
from vitforge.pipeline.isolation import holder_for
from vitforge.pipeline.remaking import remake_overflowing_graphs
from vitforge.progress import track
from vitforge.report.summary import Summary, summarise

log = logging.getLogger(__name__)

ENGINE_RECIPE = recipe_of("build", __version__)
# TensorRT can compile a large model for many minutes without logging a line.
QUIET_BUILD_SECONDS = 1200


def build(
    bundle: str | Path,
    *,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    trtexec: str | None = None,
) -> Summary:
    """Make every engine afresh from the graphs, and self-check those that can run here.

    `trtexec` names the program to build TensorRT engines with, in place of the Python API.
    """
    request = (
        _trtexec_request(precision, backend, device)
        if trtexec
        else Request(precision, backend, device)
    )
    program = trtexec_program.find_trtexec(trtexec) if trtexec else None
    with editing(bundle) as draft:
        remake_overflowing_graphs(draft)
        if program:
            errors: list[str] = []
            sources = _graphs(draft, request)
            built = []
            for graph in track(sources, "Building", len(sources)):
                plan, target = trtexec_program.build(program, draft, graph, request.gpu_index)
                built.append(_add_engine(draft, graph, target, plan))
        else:
            built, errors = build_into(draft, request, reuse=False)
        here = survey(request.backends(), request.gpu_index).values()
        remade = _runnable(built, [t for t in here if isinstance(t, Target)], request)
        _drop_superseded(draft, remade)
        for engine in remade:
            with EngineUnderTest(draft, engine) as subject:
                subject.find_fault()
            if subject.fault:
                errors.append(f"{engine.name}: {subject.fault}")
    return summarise(draft, Request(device=device), errors)


def trtexec_commands(
    bundle: str | Path,
    *,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    trtexec: str | None = None,
) -> list[str]:
    """The shell lines that build the same engines by hand, into the working folder."""
    opened, request = open_bundle(folder_of(bundle)), _trtexec_request(precision, backend, device)
    opened.require_full()
    for graph in _graphs(opened, request):
        trtexec_program.read_safe_graph(opened, graph)  # only to check it
    return [
        shlex.join(
            trtexec_program.command(
                trtexec or "trtexec",
                *(opened.path / graph.file, Path(f"{graph.precision}.plan"), Path("timing.cache")),
                opened.model,
                request.gpu_index,
            )
        )
        for graph in _graphs(opened, request)
    ]


def build_into(
    draft: Draft, request: Request, *, reuse: bool, precisions: Sequence[str] | None = None
) -> tuple[list[Artifact], list[str]]:
    """Returns the engines, and the errors of those that failed: one does not stop the others."""
    if not draft.manifest.find("program") and importlib.util.find_spec("torch"):
        add_program(draft)  # bundles that 0.1.0 wrote have none
    sources = [g for g in _graphs(draft, request) if not precisions or g.precision in precisions]
    jobs = [
        (backend, graph, target)
        for backend, target in _build_targets(request).items()
        for graph in sources
        if graph.precision in backend.precisions_on(request.gpu_index)
    ]
    if not jobs:
        raise UnavailableError(
            "No backend on this machine builds that precision: on the CPU there are fp32 and "
            "int8 engines. Install tensorrt-rtx to build the others without a GPU."
        )
    built, errors, refusals = [], [], dict[Backend, str]()
    for backend, graph, target in track(jobs, "Building engines", len(jobs)):
        if reuse and (held := draft.reusable("engine", graph.precision, ENGINE_RECIPE, target)):
            built.append(held)
            continue
        if backend in refusals:
            continue
        try:
            with closing(holder_for(backend.device)) as holder:
                holder.make(_ReadOnce, draft.path, draft.manifest)
                job = (backend, graph, request.gpu_index)
                engine = holder.apply(_build_engine, *job, seconds=QUIET_BUILD_SECONDS)
            built.append(_add_engine(draft, graph, target, engine))
        except UnsupportedError as error:
            refusals[backend] = str(error)
        except (EngineError, UnavailableError) as error:
            errors.append(f"{target.backend} {target.device} {graph.precision}: {error}")
    if not built and not errors:
        raise UnavailableError(" ".join(dict.fromkeys(refusals.values())))
    for backend, refusal in refusals.items():
        log.warning("No %s %s engine is built. %s", backend.name, backend.device, refusal)
    if not built:
        raise EngineError("\n".join(errors))
    return built, errors


@dataclass
class _ReadOnce(Bundle):
    """A bundle for one build: `supports` and `build` both read the program, which is large."""

    _read: dict[str, bytes] = field(default_factory=dict)

    def read(self, artifact: Artifact) -> bytes:
        if artifact.kind != "program":
            return super().read(artifact)
        if artifact.sha256 not in self._read:
            self._read[artifact.sha256] = super().read(artifact)
        return self._read[artifact.sha256]


def _build_engine(bundle: Bundle, backend: Backend, graph: Artifact, gpu_index: int) -> BuiltEngine:
    backend.supports(bundle)
    return backend.build(bundle, graph, gpu_index)


def _graphs(bundle: Bundle, request: Request) -> list[Artifact]:
    if request.precision:
        return [bundle.require("graph", request.precision)]
    return [artifact for artifact in bundle.manifest.artifacts if artifact.kind == "graph"]


def _trtexec_request(precision: str | None, backend: str | None, device: str | None) -> Request:
    if backend not in (None, TensorRt.name):
        raise InputError(f"trtexec builds for the tensorrt backend, not {backend}. Drop --backend.")
    return Request(precision, TensorRt.name, device)


def _build_targets(request: Request) -> dict[Backend, Target]:
    """The backends that can build here. Refusals are an error only if all refuse."""
    targets, refusals = {}, dict[Backend, UnavailableError]()
    for backend in request.backends():
        try:
            targets[backend] = backend.build_target(request.gpu_index)
        except UnavailableError as error:
            refusals[backend] = error
    if not targets:
        raise UnavailableError(" ".join(dict.fromkeys(map(str, refusals.values()))))
    for backend, refusal in refusals.items():
        if isinstance(refusal, UnsupportedError | GpuSetupError):
            log.warning("No %s %s engine is built. %s", backend.name, backend.device, refusal)
    return targets


def _add_engine(draft: Draft, graph: Artifact, target: Target, engine: BuiltEngine) -> Artifact:
    if engine.tuning:
        draft.add("tuning", f"{_stem(target)}.cache", engine.tuning, [], target=target)
    if engine.data is None:
        return draft.add_as_engine(graph, target, ENGINE_RECIPE)
    return draft.add(
        "engine",
        f"{_stem(target)}-{graph.precision}.{engine.suffix}",
        engine.data,
        [graph, *engine.sources],
        precision=graph.precision,
        target=target,
        recipe=ENGINE_RECIPE,
    )


def _stem(target: Target) -> str:
    parts = (target.backend, target.version, target.hardware or target.device)
    return "engines/" + re.sub(r"[^a-z0-9.]+", "-", " ".join(filter(None, parts)).lower())


def _runnable(built: list[Artifact], here: list[Target], request: Request) -> list[Engine]:
    return [
        Engine(artifact, target, request.gpu_index)
        for artifact in built
        for target in here
        if artifact.target and artifact.target.admits(target)
    ]


def _drop_superseded(draft: Draft, remade: list[Engine]) -> None:
    """Remove other engines that also fit this machine, or they might load in place of the new."""
    superseded = [
        other
        for engine in remade
        for other in draft.manifest.engines
        if other != engine.artifact
        and other.precision == engine.precision
        and other.target
        and other.target.admits(engine.here)
    ]
    draft.manifest = draft.manifest.keeping(
        [a for a in draft.manifest.artifacts if a not in superseded]
    )

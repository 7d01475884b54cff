"""The build stage: each graph becomes an engine for each backend on this machine."""

import logging
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from vitforge import __version__, graphs
from vitforge.bundle import Artifact, Bundle, Draft, ModelSpec, Target, open_bundle
from vitforge.bundle.manifest import recipe_of
from vitforge.engines.cuda.driver import Gpu
from vitforge.engines.engine import Engine
from vitforge.engines.onnxruntime import build as cpu
from vitforge.engines.openvino import build as openvino
from vitforge.engines.request import DeviceKind, Request, load_fused, survey, target_here
from vitforge.engines.tensorrt import build as tensorrt
from vitforge.engines.tensorrt import trtexec as trtexec_program
from vitforge.engines.tensorrt.library import load_tensorrt, version_of
from vitforge.errors import EngineError, InputError, UnavailableError
from vitforge.pipeline.editing import editing
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.progress import track
from vitforge.report.summary import Summary, summarise

log = logging.getLogger(__name__)

ENGINE_RECIPE = recipe_of("build", __version__)
RUN_ONNX = ("onnxruntime", "openvino")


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
        if program:
            errors: list[str] = []
            sources = _graphs(draft, request)
            built = [
                _with_trtexec(draft, graph, program, request.gpu_index)
                for graph in track(sources, "Building", len(sources))
            ]
        else:
            built, errors = build_into(draft, request, reuse=False)
        here = survey(request.places(), request.gpu_index).values()
        remade = _runnable(built, [t for t in here if isinstance(t, Target)], request)
        _drop_rivals(draft, remade)
        for engine in remade:
            with EngineUnderTest(draft, engine) as subject:
                if fault := subject.find_fault():
                    errors.append(f"{engine.name}: {fault}")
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
    opened, request = open_bundle(bundle), _trtexec_request(precision, backend, device)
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
    sources = [g for g in _graphs(draft, request) if not precisions or g.precision in precisions]
    jobs = [
        (graph, target)
        for target in _build_targets(request, draft.model)
        for graph in sources
        if (target.backend, target.device) in Request(graph.precision).places()
    ]
    if not jobs:
        raise UnavailableError(
            "No backend on this machine builds that precision: on the CPU there are fp32 and "
            "int8 engines. Install tensorrt-rtx to build the others without a GPU."
        )
    built, errors = [], []
    for graph, target in track(jobs, "Building engines", len(jobs)):
        held = reuse and draft.reusable("engine", graph.precision, ENGINE_RECIPE, target)
        try:
            built.append(held or _build_engine(draft, graph, target, request.gpu_index))
        except (EngineError, UnavailableError) as error:
            errors.append(f"{target.backend} {target.device} {graph.precision}: {error}")
    if not built:
        raise EngineError("\n".join(errors))
    return built, errors


def _graphs(bundle: Bundle, request: Request) -> list[Artifact]:
    if request.precision:
        return [bundle.require("graph", request.precision)]
    return [artifact for artifact in bundle.manifest.artifacts if artifact.kind == "graph"]


def _trtexec_request(precision: str | None, backend: str | None, device: str | None) -> Request:
    if backend not in (None, "tensorrt"):
        raise InputError(f"trtexec builds for the tensorrt backend, not {backend}. Drop --backend.")
    return Request(precision, "tensorrt", device)


def _build_targets(request: Request, model: ModelSpec) -> list[Target]:
    targets, refusals = [], []
    for backend, kind in request.places():
        if backend == "fused" and (model.input, model.output) != ("uint8", "logits"):
            refusals.append("The fused backend takes uint8 and gives logits. Use another backend.")
            continue
        try:
            targets.append(_build_target(backend, kind, request.gpu_index))
        except UnavailableError as error:
            refusals.append(str(error))
    if not targets:
        raise UnavailableError(" ".join(dict.fromkeys(refusals)))
    return targets


def _build_target(backend: str, kind: DeviceKind, gpu_index: int) -> Target:
    """As wide as the engine's validity: RTX compiles for the GPU on loading, and ONNX is ONNX."""
    if backend == "tensorrt-rtx":
        return Target(backend, kind, version=version_of(load_tensorrt(backend)))
    here = target_here(backend, kind, gpu_index)
    return Target(backend, kind) if backend in RUN_ONNX else here


def _build_engine(draft: Draft, graph: Artifact, target: Target, gpu_index: int) -> Artifact:
    if target.backend == "fused":
        tuning = load_fused().build_engine(draft, graph, gpu_index)
        return _add_engine(draft, graph, target, tuning, "json")
    data = _self_contained(draft, graph)
    if target.backend not in RUN_ONNX:
        with _building_on(target, gpu_index):
            trt = load_tensorrt(target.backend)
            plan = tensorrt.build_plan(trt, data, draft.model, _timing_cache(draft, target))
        return _add_plan(draft, graph, target, plan)
    if (target.backend, graph.precision) == ("onnxruntime", "int8"):
        return _add_engine(draft, graph, target, cpu.int8_engine(data), "onnx")
    if target.backend == "openvino" and (rewritten := openvino.tokens_as_rows(data)):
        return _add_engine(draft, graph, target, rewritten, "onnx")
    return draft.add_as_engine(graph, target, ENGINE_RECIPE)


def _with_trtexec(draft: Draft, graph: Artifact, program: str, gpu_index: int) -> Artifact:
    # trtexec's own version is known only once it has run, and it discards a cache that is foreign.
    caches = [artifact for artifact in draft.manifest.artifacts if artifact.kind == "tuning"]
    cache = _timing_cache(draft, caches[-1].target) if caches else b""
    data = _self_contained(draft, graph)
    plan, target = trtexec_program.build_plan(program, data, draft.model, gpu_index, cache)
    return _add_plan(draft, graph, target, plan)


def _self_contained(bundle: Bundle, graph: Artifact) -> bytes:
    data = bundle.read(graph)
    graphs.parse(data)  # refuses side files, which a backend would look for anywhere
    return data


@contextmanager
def _building_on(target: Target, gpu_index: int) -> Iterator[None]:
    if target.hardware is None:
        yield
    else:
        with closing(Gpu(gpu_index)) as gpu, gpu.current():
            yield


def _timing_cache(bundle: Bundle, target: Target | None) -> bytes:
    cache = bundle.manifest.find("tuning", None, target)
    return bundle.read(cache) if cache and bundle.is_intact(cache) else b""


def _add_plan(draft: Draft, graph: Artifact, target: Target, plan: tensorrt.Plan) -> Artifact:
    if plan.timing_cache:
        draft.add("tuning", f"{_stem(target)}.cache", plan.timing_cache, [], target=target)
    return _add_engine(draft, graph, target, plan.engine, "plan")


def _add_engine(
    draft: Draft, graph: Artifact, target: Target, data: bytes, suffix: str
) -> Artifact:
    file = f"{_stem(target)}-{graph.precision}.{suffix}"
    return draft.add(
        "engine",
        file,
        data,
        [graph],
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


def _drop_rivals(draft: Draft, remade: list[Engine]) -> None:
    """An engine listed under a wider target would still be loaded in place of the remade one."""
    rivals = [
        other
        for engine in remade
        for other in draft.manifest.engines
        if other != engine.artifact
        and other.precision == engine.precision
        and other.target
        and other.target.admits(engine.here)
    ]
    draft.manifest = draft.manifest.keeping(
        [a for a in draft.manifest.artifacts if a not in rivals]
    )

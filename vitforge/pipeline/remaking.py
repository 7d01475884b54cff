"""Bring an older release's portable graphs up to date. It needs no images and no torch."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from vitforge import graphs
from vitforge.bundle import Artifact, Bundle, Draft
from vitforge.engines.tensorrt.backend import TensorRt, TensorRtRtx
from vitforge.export.fp16 import retype, to_fp16
from vitforge.pipeline.portable_graphs import add_graph
from vitforge.precisions import CALIBRATED

log = logging.getLogger(__name__)


def mended(bundle: Bundle, graph: Artifact) -> bytes | None:
    """The same graph with its 8-bit products typed FP32, or None if they cannot overflow."""
    if graph.precision not in CALIBRATED:
        return None
    model = graphs.parse(bundle.read(graph))
    if not graphs.can_overflow(model.graph):
        return None
    graphs.widen(model.graph)
    return graphs.serialise(retype(model))


def remake_overflowing_graphs(draft: Draft) -> None:
    """Mend each 8-bit graph that can overflow, and drop the TensorRT engines built from it."""
    for precision in CALIBRATED:
        graph = draft.manifest.find("graph", precision)
        if graph and draft.is_intact(graph) and (data := mended(draft, graph)):
            log.warning(
                "%s could overflow in TensorRT, so it is remade with the same calibration. "
                "TensorRT engines that were built from it are dropped.",
                graph.file,
            )
            _replace(draft, graph, data, graph.recipe, (TensorRt.name, TensorRtRtx.name))


def remake_graphs(draft: Draft, precisions: Sequence[str], recipe: str) -> None:
    """Also lay the FP16 graph out afresh, unless today's export, which is `recipe`, made it.

    An older one is not wrong, so it is replaced only if FP16 is among the `precisions` to build.
    """
    remake_overflowing_graphs(draft)
    fp32, fp16 = (draft.manifest.find("graph", precision) for precision in ("fp32", "fp16"))
    if "fp16" not in precisions or not fp32 or not fp16 or draft.model.head_inputs:
        return
    if fp16.recipe != recipe:
        log.info("Remaking %s, which an older release wrote.", fp16.file)
        _replace(draft, fp16, graphs.serialise(to_fp16(graphs.parse(draft.read(fp32)))), recipe)


def _replace(
    draft: Draft, old: Artifact, data: bytes, recipe: str, unsafe_backends: tuple[str, ...] = ()
) -> None:
    """The new graph is the same function, so other backends' engines and verdicts stay."""
    before, precision = draft.manifest, str(old.precision)
    engines = [e for e in before.engines if e.precision == precision and draft.is_intact(e)]
    sources = [a for a in before.artifacts if a.kind != "engine" and a.sha256 in old.sources]
    add_graph(draft, precision, data, sources, recipe)
    new = draft.require("graph", precision)

    for engine in engines:
        target = engine.target
        if target is None or target.backend in unsafe_backends:
            continue
        if engine.file == old.file:  # it ran the old graph's own file, and now needs a copy
            file = f"engines/{target.backend}-{target.device}-{precision}.onnx"
            fields = {"precision": precision, "target": target, "recipe": engine.recipe}
            draft.add("engine", file, draft.read(engine), [new], **fields)
        else:
            hashes = tuple(new.sha256 if each == old.sha256 else each for each in engine.sources)
            draft.manifest = draft.manifest.with_artifact(replace(engine, sources=hashes))

    verdicts = tuple(r for r in before.verdicts if not (r.simulated and r.engine == old.sha256))
    draft.manifest = replace(before, verdicts=verdicts).keeping(list(draft.manifest.artifacts))

"""The export command: a model becomes a bundle with its weights, float graphs and program."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from vitforge import __version__, graphs, host
from vitforge.bundle import Draft, open_bundle
from vitforge.bundle.manifest import recipe_of
from vitforge.bundle.probes import probe_images
from vitforge.bundle.reading import MANIFEST
from vitforge.bundle.writing import check_output_folder
from vitforge.data.probes import make_probes
from vitforge.engines.onnxruntime.backend import OnnxRuntimeCpu
from vitforge.engines.onnxruntime.runner import open_session, run_session
from vitforge.errors import WrongResultError
from vitforge.options import ExportOptions
from vitforge.outputs import Outputs, flatten_outputs, join_batches
from vitforge.pipeline.build import ENGINE_RECIPE
from vitforge.pipeline.editing import editing
from vitforge.pipeline.fused_program import add_program
from vitforge.pipeline.info import info
from vitforge.pipeline.portable_graphs import add_graph, has_graph
from vitforge.pipeline.settings import (
    ExportSettings,
    resolve_with_settings,
)
from vitforge.precisions import FP32
from vitforge.report.summary import Summary
from vitforge.verify.self_check import row_errors

if TYPE_CHECKING:
    from vitforge.models.loading.sources import ModelInput, Source

log = logging.getLogger(__name__)

RECIPE = recipe_of("export", __version__)


def export(model: "ModelInput", bundle: str | Path, **options: Any) -> Summary:
    """Write `model` to `bundle` as ONNX, checked against PyTorch. See ExportOptions."""
    source, settings = resolve_source(model, Path(bundle), options)
    with editing(bundle, model=source.spec) as draft:
        export_into(draft, source, settings)
    return info(bundle)


def require_torch(purpose: str) -> None:
    host.require("torch", purpose, host.install_extra("cpu", "gpu"))


def resolve_source(
    model: "ModelInput", bundle: Path, options: dict[str, Any]
) -> tuple["Source", ExportSettings]:
    given = {name: value for name, value in options.items() if value is not None}
    ExportOptions(**given)  # a bad option should not wait for torch
    check_output_folder(bundle)
    require_torch("Exporting")
    old = open_bundle(bundle) if (bundle / MANIFEST).exists() else None
    return resolve_with_settings(model, old, given)


def export_into(draft: Draft, source: "Source", settings: ExportSettings) -> None:
    import torch

    from vitforge.export.fp16 import to_fp16
    from vitforge.export.tracing import trace
    from vitforge.models.loading.checkpoints import serialise_weights
    from vitforge.models.pixels import folded

    settings.store_in(draft)
    spec, preprocess = source.spec, source.spec.preprocess
    weights = draft.add("weights", "weights.safetensors", serialise_weights(source.model), [])
    if not draft.reusable("probes", None, RECIPE):
        probes = safetensors.numpy.save({"images": make_probes(preprocess.size)})
        draft.add("probes", "probes.safetensors", probes, [], recipe=RECIPE)

    is_current = has_graph(draft, "fp32", RECIPE) and has_graph(draft, "fp16", RECIPE)
    if is_current:
        log.info("The graphs are up to date.")
    else:
        log.info("Exporting %s", source.spec.name)
        example = torch.from_numpy(probe_images(draft)[:1])
        ready = folded(source.model, preprocess.mean, preprocess.std, spec.output, spec.input)
        graph = trace(ready, example, spec.output_shapes)
        add_graph(draft, "fp32", graphs.serialise(graph), [weights], RECIPE)
        fp32 = draft.require("graph", "fp32")
        add_graph(draft, "fp16", graphs.serialise(to_fp16(graph)), [fp32], RECIPE)
        draft.add_as_engine(fp32, OnnxRuntimeCpu().build_target(), ENGINE_RECIPE)
    add_program(draft)
    if not is_current or source.live is not None:
        _check_against_pytorch(draft, source)


def _check_against_pytorch(draft: Draft, source: "Source") -> None:
    """Check fp32.onnx on the probes, so that it can be the reference where torch is absent."""
    from vitforge.models.reference import TorchRunner

    spec, images = source.spec, probe_images(draft)
    expected = TorchRunner.of(
        source.model if source.reference is None else source.reference, spec
    ).run(images)
    session = open_session(draft.read(draft.require("graph", "fp32")), host.core_count())
    outputs = join_batches(run_session(session, batch) for batch in np.split(images, [1, 3]))
    if source.live is not None and source.reference is None:
        # The user's module has no method that gives these features. Comparing its own output with
        # our model's shows instead that its weights were loaded correctly.
        modules = (source.model, source.live)
        ours, theirs = (
            TorchRunner(m, spec.preprocess, input=spec.input).run(images) for m in modules
        )
        _require_close(ours, theirs, spec.name)
    _require_close(outputs, expected, spec.name)


def _require_close(outputs: Outputs, expected: Outputs, name: str) -> None:
    ours, theirs = flatten_outputs(outputs), flatten_outputs(expected)
    error = row_errors(ours, theirs).max() if ours.shape == theirs.shape else np.inf
    if not error <= (limit := FP32.gate.logit_error):
        raise WrongResultError(
            f"The exported graph differs from the PyTorch model (logit error {error:.3g}; the "
            f"limit is {limit:g}), so nothing was written. If the model is a modified {name}, "
            "describe it with a vitforge.models config."
        )

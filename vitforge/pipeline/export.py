"""The export command: a model becomes a bundle with its weights, float graphs and program."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from numpy.linalg import norm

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
from vitforge.outputs import join_batches
from vitforge.pipeline.build import ENGINE_RECIPE
from vitforge.pipeline.editing import editing
from vitforge.pipeline.fused_program import add_program
from vitforge.pipeline.info import info
from vitforge.pipeline.onnx_metadata import with_metadata
from vitforge.pipeline.portable_graphs import add_graph, has_graph
from vitforge.pipeline.settings import (
    ExportSettings,
    resolve_with_settings,
)
from vitforge.precisions import FP32
from vitforge.report.summary import Summary
from vitforge.verify.self_check import relative_errors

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
    if old := open_bundle(bundle) if (bundle / MANIFEST).exists() else None:
        old.require_full()
    require_torch("Exporting")
    return resolve_with_settings(model, old, given)


def export_into(draft: Draft, source: "Source", settings: ExportSettings) -> None:
    from vitforge.export.model_graphs import as_one, in_fp16, standalone_head, trace_backbone
    from vitforge.models.loading.checkpoints import serialise_weights
    from vitforge.models.pixels import folded_backbone

    settings.store_in(draft)
    spec, head = source.spec, source.head and standalone_head(source.head, source.spec)
    parts = [draft.add("weights", "weights.safetensors", serialise_weights(source.model), [])]
    if head:
        parts.append(draft.add("head", "head.onnx", head, []))
    if not draft.reusable("probes", None, RECIPE):
        probes = safetensors.numpy.save({"images": make_probes(spec.preprocess.size)})
        draft.add("probes", "probes.safetensors", probes, [], recipe=RECIPE)

    is_current = has_graph(draft, "fp32", RECIPE) and has_graph(draft, "fp16", RECIPE)
    if is_current:
        log.info("The graphs are up to date.")
    else:
        log.info("Exporting %s", spec.name)
        folded = folded_backbone(source.model, spec, spec.input)

        def pieces() -> tuple[ir.Model, ir.Model | None]:
            return trace_backbone(folded, spec), graphs.parse(head) if head else None

        add_graph(draft, "fp32", with_metadata(as_one(*pieces()), draft.model), parts, RECIPE)
        fp32 = draft.require("graph", "fp32")
        add_graph(draft, "fp16", with_metadata(in_fp16(*pieces()), draft.model), [fp32], RECIPE)
        draft.add_as_engine(fp32, OnnxRuntimeCpu().build_target(), ENGINE_RECIPE)
        add_program(draft, folded)
    add_program(draft)
    if not is_current or source.reference is not None:
        _check_against_pytorch(draft, source)


def _check_against_pytorch(draft: Draft, source: "Source") -> None:
    """Check fp32.onnx on the probes, so that it can be the reference where torch is absent."""
    from vitforge.models.reference import TorchRunner

    spec, images = source.spec, probe_images(draft)
    module = source.model if source.reference is None else source.reference
    reference = TorchRunner.of(module, spec)
    session = open_session(draft.read(draft.require("graph", "fp32")), host.core_count())
    # For each output, every image's error and size. Only those are kept, as outputs may be large.
    norms: dict[str, list[tuple[float, float]]] = {name: [] for name in spec.output_shapes}
    for batch in np.split(images, [1, 3, 6]):
        # The model sees one image at a time, which shows up a head that mixes a batch's images.
        ours = run_session(session, batch)
        theirs = join_batches(reference.run(image[None]) for image in batch)
        for name, rows in norms.items():
            pairs = zip(ours[name], theirs[name], strict=True)
            rows += [(float(norm(x - wanted)), float(norm(wanted))) for x, wanted in pairs]
    for name, rows in norms.items():
        errors, sizes = np.array(rows).T
        if not (error := relative_errors(errors, sizes).max()) <= FP32.gate.logit_error:
            raise WrongResultError(
                f"The exported graph's {name} differ from the PyTorch model's (error {error:.3g}; "
                f"the limit is {FP32.gate.logit_error:g}), so nothing was written. A model must "
                "give the same answer each time, whatever other images are in the batch. If it is "
                f"a modified {spec.name}, describe it with a vitforge.models config."
            )

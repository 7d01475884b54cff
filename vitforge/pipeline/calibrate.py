"""The calibration command: the user's images give the bundle its INT8 and FP8 graphs."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from vitforge import __version__, graphs
from vitforge.bundle import Artifact, Bundle, Draft
from vitforge.bundle.manifest import recipe_of
from vitforge.data.folders import Sample
from vitforge.data.loading import DistinctImages
from vitforge.engines.head_graphs import without_head
from vitforge.errors import InputError
from vitforge.options import CALIBRATION_IMAGES, MAX_LOGIT_ERROR
from vitforge.pipeline.editing import editing
from vitforge.pipeline.export import require_torch
from vitforge.pipeline.info import info
from vitforge.pipeline.onnx_metadata import with_metadata
from vitforge.pipeline.portable_graphs import add_graph, has_graph
from vitforge.pipeline.sampling import sample_images
from vitforge.pipeline.settings import setting
from vitforge.precisions import CALIBRATED, DEFAULT_CALIBRATED, INT8
from vitforge.progress import track
from vitforge.report.summary import Summary

if TYPE_CHECKING:
    from vitforge.calibration.scales import Scales

log = logging.getLogger(__name__)


def calibrate(
    bundle: str | Path,
    images: str | Path,
    *,
    precisions: Sequence[str] = DEFAULT_CALIBRATED,
    max_images: int | None = None,
    max_logit_error: float | None = None,
) -> Summary:
    """Write int8.onnx or fp8.onnx, leaving layers in float to stay within `max_logit_error`.

    A limit that is left out is the one that the bundle was last given, or else the usual one.
    """
    if not precisions or not set(precisions) <= set(CALIBRATED):
        raise InputError(f"Calibration makes {' and '.join(CALIBRATED)}, not {list(precisions)}.")
    with editing(bundle) as draft:
        sample = sample_images(images, calibration_limit(draft, max_images))
        calibrate_into(draft, sample, precisions, max_logit_error)
    return info(bundle)


def calibration_limit(draft: Draft, given: int | None) -> int:
    return setting(draft, "max_calibration_images", given, CALIBRATION_IMAGES)


def calibrate_into(
    draft: Draft, sample: Sample, precisions: Sequence[str], max_logit_error: float | None
) -> None:
    max_logit_error = setting(draft, "max_logit_error", max_logit_error, MAX_LOGIT_ERROR)
    if not 0 < max_logit_error <= 1:
        raise InputError(f"The logit error budget is above 0 and at most 1, not {max_logit_error}.")
    recipe = recipe_of("calibrate", __version__, sorted(sample.digests), max_logit_error)
    needed = [p for p in dict.fromkeys(precisions) if not _is_current(draft, p, recipe)]
    if not needed:
        log.info("The calibration is up to date.")
        return
    require_torch("Calibrating")
    from vitforge.calibration.head_errors import HeadCalibration
    from vitforge.calibration.scales import Calibration
    from vitforge.models.reference import folded_model

    model, images = folded_model(draft), DistinctImages(sample, draft.model.preprocess)
    head = draft.read(draft.require("head")) if draft.model.head_inputs else None
    calibration = Calibration(
        model,
        str(model.model.head_name),
        (image.pixels for image in track(images, "Calibrating", len(sample))),
        HeadCalibration(head, model, draft.model) if head else None,
    )
    settings = {"max_images": len(sample), "max_logit_error": max_logit_error}
    for precision in needed:
        found = calibration.scales(precision, max_logit_error)
        _add_scales(draft, precision, found, images, recipe, settings)


def calibration_fingerprints(bundle: Bundle, precision: str) -> frozenset[str]:
    """The images that `precision` was calibrated on, which parity must leave out."""
    if precision not in CALIBRATED:
        return frozenset()
    return frozenset(json.loads(bundle.read(bundle.require("statistics", precision)))["images"])


def _is_current(draft: Draft, precision: str, recipe: str) -> bool:
    held = all(draft.reusable(kind, precision, recipe) for kind in ("statistics", "scales"))
    return held and has_graph(draft, precision, recipe)


def _add_scales(
    draft: Draft,
    precision: str,
    found: "Scales",
    images: DistinctImages,
    recipe: str,
    settings: dict[str, float],
) -> None:
    from vitforge.calibration.quantised import serialise_layers
    from vitforge.export.model_graphs import in_fp16
    from vitforge.export.qdq import insert_qdq

    total = sum(layer.multiply_adds for layer in found.report)
    # The scales are the same under any budget. It is here so that another voids what was built.
    budget = settings["max_logit_error"]
    record = {"precision": precision, "images": sorted(images.fingerprints), "budget": budget}
    statistics = draft.add(
        "statistics",
        f"calibration.{precision}.json",
        json.dumps(record).encode(),
        [source for source in draft.manifest.artifacts if _is_of_the_model(source)],
        precision=precision,
        recipe=recipe,
        details={
            "images": len(images.fingerprints),
            "unreadable_images": len(images.unreadable),
            "quantised_share": sum(x.multiply_adds for x in found.report if x.quantised) / total,
            "settings": settings,
            "layers": [asdict(layer) for layer in found.report],
        },
    )
    scales = draft.add(
        "scales",
        f"scales.{precision}.safetensors",
        serialise_layers(found.every_layer, precision),
        [statistics],
        precision=precision,
        recipe=recipe,
    )
    fp32 = draft.require("graph", "fp32")
    backbone, head = graphs.parse(draft.read(fp32)), None
    if head_inputs := draft.model.head_inputs:
        backbone = without_head(backbone, head_inputs)
        head = _add_head(draft, precision, found, statistics, recipe)
    graph = with_metadata(in_fp16(insert_qdq(backbone, found.layers), head), draft.model)
    add_graph(draft, precision, graph, [fp32, scales], recipe)


def _is_of_the_model(artifact: Artifact) -> bool:
    return artifact.kind in ("weights", "head") and artifact.precision is None


def _add_head(
    draft: Draft, precision: str, found: "Scales", statistics: Artifact, recipe: str
) -> ir.Model:
    """Store the head in its form for the CPU, and return it in its form for the graph."""
    from vitforge.calibration.head_int8 import with_integer_operators, with_qdq

    head = draft.read(draft.require("head"))
    if precision == INT8.name:
        data = graphs.serialise(with_integer_operators(head, found.head_layers))
        file = f"head.{precision}.onnx"
        draft.add("head", file, data, [statistics], precision=precision, recipe=recipe)
    return with_qdq(head, found.head_layers)

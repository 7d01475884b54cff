"""The deploy command: every other stage in turn, as one change to the bundle."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitforge.bundle import Draft, ModelSpec
from vitforge.bundle.reading import MANIFEST
from vitforge.bundle.writing import folder_of
from vitforge.data.classes import Classes
from vitforge.data.folders import Sample, find_images
from vitforge.engines.engine import Engine, machine_name
from vitforge.engines.request import Request, survey
from vitforge.errors import InputError, VitforgeError
from vitforge.options import (
    FolderOrder,
    LabelOptions,
    LabelValues,
    OptimiseFor,
    check_optimise_for,
)
from vitforge.pipeline.bench import time_engine
from vitforge.pipeline.build import build_into
from vitforge.pipeline.calibrate import calibrate_into, calibration_limit
from vitforge.pipeline.editing import editing
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.pipeline.evaluation import Evaluation
from vitforge.pipeline.export import RECIPE, export_into, resolve_source
from vitforge.pipeline.onnx_metadata import update_metadata
from vitforge.pipeline.remaking import remake_graphs
from vitforge.pipeline.sampling import sample_images
from vitforge.pipeline.settings import CLASSES, setting
from vitforge.pipeline.user_references import read_expected
from vitforge.precisions import CALIBRATED, DEFAULT_PRECISIONS, PRECISIONS, SIMULATED
from vitforge.report.summary import Summary, summarise_deployment
from vitforge.runtime.gpu_decoding import decoder_versions, is_gpu_decoded
from vitforge.runtime.selection import choose, require_engines
from vitforge.tasks.table import task_of

if TYPE_CHECKING:
    from vitforge.models.loading.sources import ModelInput

log = logging.getLogger(__name__)

SECONDS_PER_TIMING = 1.0


def deploy(
    model: "ModelInput",
    bundle: str | Path | None = None,
    *,
    images: str | Path | None = None,
    eval: str | Path | None = None,
    labels: str | Path | None = None,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    label_values: LabelValues | None = None,
    folder_order: FolderOrder | None = None,
    precisions: Sequence[str] | None = None,
    backend: str | None = None,
    device: str | None = None,
    max_calibration_images: int | None = None,
    max_eval_images: int | None = None,
    max_logit_error: float | None = None,
    gpu_decode: bool | None = None,
    expect: str | Path | None = None,
    optimise_for: OptimiseFor | None = None,
    **options: Any,
) -> Summary:
    """Export, calibrate, build, check and time, reusing whatever is unchanged.

    `images` calibrate INT8 and `eval` images judge; without `eval`, `images` is split. If `model`
    is itself a bundle, that bundle is finished on this machine. See ExportOptions for `options`,
    and LabelOptions for the keywords that choose how labels are read.
    A setting that the bundle was given before stays until it is given again.
    `gpu_decode` turns decoding on the GPU on, if parity passes through it, or off.
    `expect` is a file of the user's own outputs for named images. The recipe is found from it
    unless one is given, and the bundle must give those outputs too.
    `optimise_for` is "throughput" (the default), or "latency" to choose the engine at batch 1.
    """
    check_optimise_for(optimise_for)
    request = Request(None, backend, device)
    reading = LabelOptions(image_column, label_column, label_values, folder_order)
    for precision in precisions or ():
        Request(precision, backend, device)
    if images is None and eval is None:
        raise InputError("deploy proves engines on your own images. Give --images or --eval.")
    folders = [Path(folder) for folder in (eval, images) if folder]
    for folder in folders:
        find_images(folder)  # a mistyped folder should not wait for a download
    saved = read_expected(expect, folders) if expect else None
    if gpu_decode:
        decoder_versions()
        request = Request(None, backend, device or "cuda")
        if request.device == "cpu":
            raise InputError("--gpu-decode needs a GPU. Drop it, or --device cpu.")
    if request != Request():
        found = survey(request.backends(), request.gpu_index).values()
        if all(isinstance(here, Exception) for here in found):
            raise next(here for here in found if isinstance(here, Exception))

    if bundle is None and isinstance(model, str):
        model = folder_of(model)
    if _is_bundle(model, bundle, options):
        source, settings, bundle = None, None, Path(os.fspath(model))  # type: ignore[arg-type]
    elif bundle is None:
        raise InputError(f"{model} is not a bundle, so deploy needs a folder to write: -o BUNDLE.")
    else:
        evidence = {"expect": expect, "expect_folders": folders} if expect else {}
        source, settings = resolve_source(model, Path(bundle), options | evidence)

    with editing(bundle, model=source.spec if source else None, with_report=True) as draft:
        setting(draft, "optimise_for", optimise_for, None)
        held = [graph.precision for graph in draft.manifest.artifacts if graph.kind == "graph"]
        wanted = list(precisions or [p for p in PRECISIONS if p in (*DEFAULT_PRECISIONS, *held)])
        eight_bit = [precision for precision in wanted if precision in CALIBRATED]
        if max_eval_images is None:
            max_eval_images = task_of(draft.model).eval_images
        calibration, judging = _samples(
            *(images, eval, labels, reading, draft.model),
            calibration_limit(draft, max_calibration_images) if eight_bit else None,
            max_eval_images,
        )
        if source and settings:
            export_into(draft, source, settings)
        if labels is None:
            _name_classes_after_folders(draft, judging, Path(eval or images or ""))
        if calibration:
            calibrate_into(draft, calibration, eight_bit, max_logit_error)
        elif not all(draft.manifest.find("graph", precision) for precision in eight_bit):
            if precisions:
                raise InputError("8-bit engines need calibration images. Give some with --images.")
            log.warning("No INT8 engine is made: there are no images to calibrate on (--images).")
        remake_graphs(draft, wanted, RECIPE)
        _, errors = build_into(draft, request, reuse=True, precisions=wanted)
        live = source.reference if source else None
        transform = settings.given.get("transform") if settings else None
        evaluation = Evaluation(
            *(draft, judging, live),
            reuse=True,
            transform=transform,
            saved=saved,
            saved_limit=max_eval_images,
        )
        with closing(evaluation):
            _check_and_time_engines(draft, request, wanted, evaluation)
            if gpu_decode is not None:
                _switch_gpu_decoding(draft, request, evaluation, gpu_decode)
    return summarise_deployment(draft, request, errors)


def _is_bundle(model: "ModelInput", bundle: str | Path | None, options: dict[str, Any]) -> bool:
    if not isinstance(model, str | os.PathLike) or not Path(model, MANIFEST).exists():
        return False
    if bundle is None and options:
        raise InputError(
            f"{model} is already exported, so {', '.join(options)} cannot change. "
            "Deploy the model again, with -o."
        )
    return bundle is None


def _samples(
    images: str | Path | None,
    eval: str | Path | None,
    labels: str | Path | None,
    reading: LabelOptions,
    model: ModelSpec,
    most_to_calibrate: int | None,
    eval_limit: int,
) -> tuple[Sample | None, Sample]:
    """The calibration and evaluation samples. No `most_to_calibrate` means no calibration."""
    if images is None or most_to_calibrate is None:
        return None, sample_images(eval or images or "", eval_limit, model, labels, reading)
    if eval is not None and not os.path.samefile(images, eval):
        calibration = sample_images(images, most_to_calibrate)
        judging = sample_images(eval, eval_limit, model, labels, reading)
        if set(judging.digests) <= set(calibration.digests):
            raise InputError(
                f"Every image in {eval} would also calibrate, and so could not judge an 8-bit "
                "engine. Give other images with --eval, or drop it to have --images split."
            )
        return calibration, judging
    whole = sample_images(images, most_to_calibrate + eval_limit, model, labels, reading)
    split = min(len(whole) // 4, most_to_calibrate)
    calibration, judging = whole[:split], whole[split : split + eval_limit]
    log.info("%d images calibrate and %d judge.", len(calibration), len(judging))
    return calibration, judging


def _name_classes_after_folders(draft: Draft, sample: Sample, root: Path) -> None:
    """A model with no class names takes those of the folders that label its images."""
    classes = draft.model.classes
    labelled = (file for file in sample.files if file.label is not None)
    folders = {file.label: file.path.relative_to(root).parts[0] for file in labelled}
    if not (folders and classes.are_numbered and len(folders) == len(classes.names)):
        return
    names = tuple(os.fsencode(folders[n]).decode(errors="replace") for n in range(len(folders)))
    if not all(name.isdecimal() for name in names):
        log.info("Naming the classes after the folders in %s.", root)
        draft.manifest = draft.manifest.with_model(replace(draft.model, classes=Classes(names)))
        setting(draft, CLASSES, True, None)
        update_metadata(draft)


def _check_and_time_engines(
    draft: Draft, request: Request, precisions: Sequence[str], evaluation: Evaluation
) -> None:
    engines = [e for e in require_engines(draft, request) if e.precision in precisions]
    for engine in engines:
        with EngineUnderTest(draft, engine) as subject:
            evaluation.check(subject)
            if (sizes := _untimed_batches(draft, engine)) and draft.manifest.verdict(
                engine.artifact, engine.here
            ) != "fail":
                time_engine(subject, sizes, SECONDS_PER_TIMING)
    if request == Request() and all(engine.here.device == "cpu" for engine in engines):
        for precision in SIMULATED:
            if precision in precisions and draft.manifest.find("graph", precision):
                evaluation.simulate(precision)


def _switch_gpu_decoding(draft: Draft, request: Request, evaluation: Evaluation, on: bool) -> None:
    if not on:
        kept = (
            r for r in draft.manifest.verdicts if not (is_gpu_decoded(r) and r.verdict == "pass")
        )
        draft.manifest = replace(draft.manifest, verdicts=tuple(kept))
        return
    try:
        with EngineUnderTest(draft, choose(draft, request)[0]) as subject:
            evaluation.check_gpu_decoding(subject)
    except VitforgeError as error:  # the engines' own verdicts are still worth recording
        log.warning("Decoding stays on the CPU. %s", error)


def _untimed_batches(draft: Draft, engine: Engine) -> list[int]:
    """A GPU needs its largest batch to show its speed; a CPU is at its best by 8."""
    largest, machine = draft.model.max_batch, machine_name(engine.here)
    sizes = {1, min(8, largest), largest if engine.here.device == "cuda" else 1}
    timings = draft.manifest.timings_of(engine.artifact, engine.here)
    return sorted(sizes - {timing.batch for timing in timings if timing.machine == machine})

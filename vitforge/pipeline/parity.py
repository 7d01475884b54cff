"""The parity command: each engine, or a running server, against the reference."""

import logging
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

from vitforge.bundle import Draft, ParityReport, open_bundle
from vitforge.bundle.reading import served_name
from vitforge.bundle.writing import folder_of
from vitforge.engines.request import Request
from vitforge.errors import InputError
from vitforge.options import FolderOrder, LabelOptions, LabelValues
from vitforge.pipeline.editing import editing
from vitforge.pipeline.engine_under_test import EngineUnderTest
from vitforge.pipeline.evaluation import Evaluation
from vitforge.pipeline.parity_result import AccuracyFloors, ParityResult
from vitforge.pipeline.sampling import sample_images
from vitforge.pipeline.user_references import read_expected
from vitforge.precisions import PRECISIONS, SIMULATED
from vitforge.report.flips import flips_page
from vitforge.report.pages import check_destination, save
from vitforge.runtime.selection import require_engines, runnable_engines
from vitforge.service.remote import RemoteRunner

log = logging.getLogger(__name__)


def parity(
    bundle: str | Path,
    images: str | Path,
    *,
    labels: str | Path | None = None,
    image_column: str | int | None = None,
    label_column: str | int | None = None,
    label_values: LabelValues | None = None,
    folder_order: FolderOrder | None = None,
    precision: str | None = None,
    backend: str | None = None,
    device: str | None = None,
    simulate: bool = False,
    url: str | None = None,
    max_images: int | None = None,
    min_top1: float | None = None,
    baseline: str | Path | None = None,
    show_flips: str | Path | None = None,
    forget_failures: bool = False,
    expect: str | Path | None = None,
) -> ParityResult:
    """Judge each engine that can run here, and record the verdicts if the bundle is writable.

    `simulate` runs TensorRT's graphs on the CPU instead, as does fp16 or fp8 with no GPU. `url`
    judges a KServe v2 server instead, and records nothing. `min_top1` is a fraction, and `baseline`
    the JSON of an earlier run on the same images. `show_flips` is an HTML file to write.
    LabelOptions describes the keywords that choose how labels are read.
    `forget_failures` first drops the failures that the bundle records for the engines asked for.
    `expect` is a file of the user's own outputs for named images, which the bundle must give too.
    """
    request = Request(precision, backend, device)
    reading = LabelOptions(image_column, label_column, label_values, folder_order)
    if simulate and (backend or device or precision not in (None, *SIMULATED)):
        raise InputError("Simulation runs the TensorRT graphs on the CPU: name no other engine.")
    if url and (backend or device or simulate):
        raise InputError("--url judges the engine that the server runs: name no other engine.")
    if show_flips:
        _check_flips_destination(Path(show_flips), Path(bundle))
    saved = read_expected(expect, [images]) if expect else None
    with (
        nullcontext(Draft(folder_of(bundle), open_bundle(bundle).manifest, is_throwaway=True))
        if url
        else editing(bundle, allow_read_only=True)
    ) as draft:
        draft.require_full()
        sample = sample_images(images, max_images, draft.model, labels, reading)
        floors = AccuracyFloors(sample, min_top1, baseline)
        if forget_failures and not url:
            _forget_failures(draft, request)
        with closing(Evaluation(draft, sample, saved=saved, saved_limit=max_images)) as evaluation:
            if url:
                reports = [_of_server(evaluation, draft, url, precision)]
            else:
                reports = _of_engines(evaluation, draft, request, simulate)
    if show_flips:
        save(Path(show_flips), flips_page(draft.model, reports, evaluation.flips, Path(images)))
    checks = [check for report in reports for check in floors.checks(report)]
    return ParityResult(reports, checks, evaluation.recall, draft.model.random_weights)


def _forget_failures(draft: Draft, request: Request) -> None:
    judged = {(e.artifact.sha256, e.here) for e in runnable_engines(draft, request)}

    def is_asked_for(report: ParityReport) -> bool:
        if report.simulated:
            return request.precision in (None, report.precision)
        return (report.engine, report.target) in judged

    kept = (r for r in draft.manifest.verdicts if not (r.verdict == "fail" and is_asked_for(r)))
    draft.manifest = replace(draft.manifest, verdicts=tuple(kept))


def _of_engines(
    evaluation: Evaluation, draft: Draft, request: Request, simulate: bool
) -> list[ParityReport]:
    is_gpu_only = request == Request(request.precision) and all(
        backend.device == "cuda" for backend in request.backends()
    )
    if simulate or (is_gpu_only and not runnable_engines(draft, request)):
        held = [p for p in SIMULATED if draft.manifest.find("graph", p)]
        return [
            evaluation.simulate(p) for p in ([request.precision] if request.precision else held)
        ]
    reports = []
    for engine in require_engines(draft, request):
        with EngineUnderTest(draft, engine) as subject:
            reports.append(evaluation.check(subject))
    return reports


def _of_server(
    evaluation: Evaluation, draft: Draft, url: str, precision: str | None
) -> ParityReport:
    with closing(RemoteRunner(url, served_name(draft.path), draft.model)) as server:
        if not precision and server.precision not in PRECISIONS:
            log.warning(
                "The server states no precision, so the FP32 gate applies: see --precision."
            )
            precision = "fp32"
        return evaluation.check_server(server, precision or str(server.precision))


def _check_flips_destination(file: Path, bundle: Path) -> None:
    if file.resolve().is_relative_to(bundle.resolve()):
        raise InputError(f"{file} would put your images in the bundle. Name a file outside it.")
    check_destination(file)

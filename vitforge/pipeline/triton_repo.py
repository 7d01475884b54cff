"""The triton-repo command: a bundle as a model of a Triton Inference Server repository."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from vitforge.bundle import open_bundle
from vitforge.bundle.reading import served_name
from vitforge.engines.request import Request
from vitforge.engines.tensorrt.backend import TensorRt
from vitforge.errors import InputError, WrongResultError
from vitforge.host import require_local
from vitforge.pipeline.remaking import mended
from vitforge.precisions import PRECISIONS
from vitforge.report.summary import Row, Summary, summarise
from vitforge.service.triton_server import VERSION, model_files


@dataclass(frozen=True)
class TritonServerModel:
    folder: str
    precision: str
    reason: str
    files: list[str]
    random_weights: bool


def triton_repo(
    bundle: str | Path, repository: str | Path, *, precision: str | None = None
) -> TritonServerModel:
    """Add the bundle to `repository` under its folder's name, beside any other models there."""
    Request(precision)
    require_local(Path(repository))
    opened, name = open_bundle(bundle), served_name(bundle)
    opened.require_full()
    summary = summarise(opened, Request())
    precision, reason = (precision, "it was asked for") if precision else _best_precision(summary)
    graph = opened.require("graph", precision)
    if _has_failed(summary, precision):
        raise WrongResultError(
            f"{graph.file} has failed its checks for TensorRT. See why with "
            f"{opened.command('info')}, and name another --precision."
        )
    data = mended(opened, graph) or opened.read(graph)
    files = model_files(name, opened.model, precision, data)
    folder = Path(repository, name)
    if not folder.exists():
        _write_whole(folder, files)
    elif not all(
        (folder / file).is_file() and (folder / file).read_bytes() == content
        for file, content in files.items()
    ):
        raise InputError(
            f"{folder} holds something else, and is left as it is: an engine built there would no "
            "longer match. Delete it, or name another repository."
        )
    return TritonServerModel(
        str(folder), precision, reason, sorted(files), opened.model.random_weights
    )


def _rows(summary: Summary, precision: str) -> list[Row]:
    """The evidence about the engine that the server will build: simulations, and TensorRT runs."""
    return [
        row
        for row in summary.engines
        if row.precision == precision
        and (row.is_simulated or (row.ran_on and row.ran_on.backend == TensorRt.name))
    ]


def _has_failed(summary: Summary, precision: str) -> bool:
    return any(row.verdict == "fail" for row in _rows(summary, precision))


def _best_precision(summary: Summary) -> tuple[str, str]:
    rows = [row for p in PRECISIONS if not _has_failed(summary, p) for row in _rows(summary, p)]
    if timed := [
        (r.timing.images_per_second, r.precision) for r in rows if r.timing and r.verdict == "pass"
    ]:
        return max(timed)[1], "the fastest that passed parity in TensorRT"
    if any(row.precision == "fp16" and row.verdict == "pass" for row in rows):
        return "fp16", "its graph passed parity, and no TensorRT engine has been timed"
    return "fp32", "FP16 has not passed parity, and no TensorRT engine has been timed"


def _write_whole(folder: Path, files: dict[str, bytes]) -> None:
    """The model appears whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".vitforge-", dir=folder.parent) as scratch:
        staged = Path(scratch, folder.name)
        (staged / VERSION).mkdir(parents=True)
        for file, data in files.items():
            (staged / file).write_bytes(data)
        (staged / "build.sh").chmod(0o755)
        staged.rename(folder)

"""Phrases and figures that read the same in a page and in the terminal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vitforge.bundle import ParityReport
from vitforge.report.summary import Row, Summary
from vitforge.runtime.selection import CHOSEN_BY
from vitforge.tasks import results

RANDOM_WEIGHTS = "The weights are random: only speed and logit error mean anything."
SIMULATED = "Simulated: TensorRT's graph, run on the CPU. It is not a passed TensorRT engine."
SCOPE = "from preprocessed pixels: no decoding, no HTTP"
PACKED = "Packed: it holds only engines that passed, and what they need to run."
_AGREEMENT, _TOP1, _LOGIT_ERROR = "agreement", "top-1", "logit error"
# The figures that get a column, in order, and how each is written.
_FORMATS = {
    _AGREEMENT: ".2%",
    results.POSITIVE_AGREEMENT: ".2%",
    results.NEIGHBOUR_AGREEMENT: ".2%",
    results.COSINE: ".6f",
    _TOP1: ".2%",
    results.ACCURACY: ".2%",
    results.MAP: ".2%",
    results.MIOU: ".2%",
    results.MAE: ".5g",
    results.SPREAD_ERROR: ".2g",
    _LOGIT_ERROR: ".2g",
}


@dataclass(frozen=True)
class LayerShare:
    """`logit_error` is with this layer alone in 8 bits. Such errors add as squares.

    `error_share` is of the layers that do run in 8 bits, so it is 0 for one left in float.
    """

    name: str
    logit_error: float
    error_share: float
    work_share: float
    quantised: bool


def columns(reports: Iterable[ParityReport | None]) -> list[str]:
    """The headings of the figures that these reports have, which depend on the task."""
    found = {_LOGIT_ERROR}.union(*(figures(report) for report in reports))
    return [name for name in _FORMATS if name in found]


def figures(report: ParityReport | None) -> dict[str, str]:
    """The figures that were measured, as text, by their headings."""
    if report is None:
        return {}
    own = {_AGREEMENT: report.agreement, _TOP1: report.top1, _LOGIT_ERROR: report.logit_error}
    return _as_text({**own, **report.figures})


def reference_scores(report: ParityReport) -> dict[str, str]:
    """The reference's own scores on the same labels, by the same headings."""
    scores = {name: report.figures.get(key) for name, key in results.OF_REFERENCE.items()}
    return _as_text({_TOP1: report.reference_top1, **scores})


def cells(report: ParityReport | None, headings: Sequence[str]) -> list[str]:
    found = figures(report)
    return [found.get(heading, "-") for heading in headings]


def judged_on(report: ParityReport) -> str:
    """Such as "200 images against PyTorch, whose top-1 is 81.50%"."""
    scores = " and ".join(f"{name} is {x}" for name, x in reference_scores(report).items())
    return (
        f"{report.images} images{unreadable(report.unreadable_images)} against {report.reference}"
        + (f", whose {scores}" if scores else "")
    )


def timed_at(summary: Summary) -> str:
    """Which timing a table shows. It is the one that chooses the default."""
    return f"Each engine's images/s is {CHOSEN_BY[summary.optimise_for]}"


def missing_files(summary: Summary) -> str:
    return f"Missing or cut short: {', '.join(summary.missing)}."


def unreadable(count: int) -> str:
    return f" ({count} more were unreadable)" if count else ""


def _as_text(values: dict[str, float | None]) -> dict[str, str]:
    found = ((name, values.get(name)) for name in _FORMATS)
    return {name: format(value, _FORMATS[name]) for name, value in found if value is not None}


def with_titles(rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """The same engine is listed once for each kind of device that has run it."""
    names = [row.engine for row in rows]
    return [
        (f"{r.engine} ({r.ran_on})" if names.count(r.engine) > 1 else r.engine, r) for r in rows
    ]


def layer_shares(layers: Sequence[dict[str, Any]]) -> list[LayerShare]:
    """A calibration's layers, the largest error first, and those left in float last."""
    errors = sum(layer["logit_error"] ** 2 for layer in layers if layer["quantised"]) or 1
    work = sum(layer["multiply_adds"] for layer in layers)
    return [
        LayerShare(
            layer["name"],
            layer["logit_error"],
            layer["logit_error"] ** 2 / errors if layer["quantised"] else 0,
            layer["multiply_adds"] / work,
            layer["quantised"],
        )
        for layer in sorted(
            layers, key=lambda layer: (not layer["quantised"], -layer["logit_error"])
        )
    ]

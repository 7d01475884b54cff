"""Phrases and figures that read the same in a page and in the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vitforge.bundle import ParityReport
from vitforge.report.summary import Row

RANDOM_WEIGHTS = "The weights are random: only speed and logit error mean anything."
SIMULATED = "Simulated: TensorRT's graph, run on the CPU. It is not a passed TensorRT engine."
SCOPE = "from preprocessed pixels: no decoding, no HTTP"
FIGURES = ("agreement", "top-1", "logit error")


@dataclass(frozen=True)
class LayerShare:
    """`logit_error` is with this layer alone in 8 bits. Such errors add as squares."""

    name: str
    logit_error: float
    error_share: float
    work_share: float
    quantised: bool


def figures(report: ParityReport | None) -> list[str]:
    values = (report.agreement, report.top1, report.logit_error) if report else (None,) * 3
    formats = (".2%", ".2%", ".2g")
    return ["-" if v is None else format(v, spec) for v, spec in zip(values, formats, strict=True)]


def with_titles(rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """The same engine is listed once for each kind of device that has run it."""
    names = [row.engine for row in rows]
    return [
        (f"{r.engine} ({r.ran_on})" if names.count(r.engine) > 1 else r.engine, r) for r in rows
    ]


def layer_shares(layers: Sequence[dict[str, Any]]) -> list[LayerShare]:
    """A calibration's layers, the largest error first."""
    errors = sum(layer["logit_error"] ** 2 for layer in layers) or 1
    work = sum(layer["multiply_adds"] for layer in layers)
    return [
        LayerShare(
            layer["name"],
            layer["logit_error"],
            layer["logit_error"] ** 2 / errors,
            layer["multiply_adds"] / work,
            layer["quantised"],
        )
        for layer in sorted(layers, key=lambda layer: -layer["logit_error"])
    ]

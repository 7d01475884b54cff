"""Results as people read them."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from vitforge.bundle import ParityReport
from vitforge.pipeline.bench import BenchResult
from vitforge.pipeline.parity_result import ParityResult
from vitforge.pipeline.triton_repo import TritonServerModel
from vitforge.report.summary import Row, Summary
from vitforge.report.wording import (
    PACKED,
    RANDOM_WEIGHTS,
    SCOPE,
    SIMULATED,
    cells,
    columns,
    judged_on,
    layer_shares,
    missing_files,
    timed_at,
    unreadable,
    with_titles,
)


def show_summary(summary: Summary) -> None:
    outputs = ", ".join(f"{name} {list(shape)}" for name, shape in summary.outputs.items())
    print(f"{summary.bundle}: {summary.model}, {summary.input} -> {outputs}")
    print(f"Input: batches to {summary.max_batch}; {summary.preprocess}")
    if summary.is_packed:
        print(f"{PACKED} Its files take {summary.size / 1e6:.1f} MB.")
    else:
        print(f"Graphs: {', '.join(summary.graphs) or 'none'}")
    if summary.missing:
        print(missing_files(summary))
    for precision, found in summary.calibration.items():
        count = sum(layer["quantised"] for layer in found["layers"])
        print(
            f"{precision.upper()}: {count} of {len(found['layers'])} linear layers "
            f"({found['quantised_share']:.0%} of their multiply-adds), calibrated on "
            f"{found['images']} images{unreadable(found['unreadable_images'])}"
        )
    rows = summary.engines
    titled = with_titles(rows)
    figures = columns(row.report for row in rows)
    _table(
        ("engine", "size", *figures, "images/s", "verdict"),
        (_cells(title, row, figures) for title, row in titled),
    )
    for title, row in titled:
        if row.verdict in ("fail", "inconclusive"):
            print(f"{title}: {row.reason}.")
    _explain([(t, r.report) for t, r in titled if r.report])
    for machine in dict.fromkeys(row.timing.machine for row in rows if row.timing):
        print(f"{timed_at(summary)}, with copies, {SCOPE}; on {machine}.")
    if summary.random_weights:
        print(RANDOM_WEIGHTS)
    if summary.default:
        print(f"Default (*): {summary.default}: {summary.reason}.")
    else:
        print(f"No default. {summary.reason}")


def show_layers(summary: Summary) -> None:
    """Each linear layer's part in the 8-bit error, the largest first."""
    for precision, found in summary.calibration.items():
        _table(
            ("layer", f"logit error in {precision}", "share of error", "multiply-adds", "runs in"),
            (
                (
                    layer.name,
                    f"{layer.logit_error:.4f}",
                    f"{layer.error_share:.1%}" if layer.quantised else "-",
                    f"{layer.work_share:.1%}",
                    precision if layer.quantised else "float",
                )
                for layer in layer_shares(found["layers"])
            ),
        )


def show_parity(result: ParityResult) -> None:
    named = [(report.name, report) for report in result.reports]
    figures = columns(result.reports)
    _table(
        ("engine", "images", *figures, "verdict"),
        (
            (
                name,
                str(r.images),
                *cells(r, figures),
                f"simulated {r.verdict}" if r.simulated else r.verdict,
            )
            for name, r in named
        ),
    )
    for check in result.checks:
        print(f"{check.name}: {check.verdict}: {check.reason}.")
    _explain(named)
    if weakest := result.weakest_classes():
        print(f"The weakest classes of {result.worst.name} (--json has all):", *weakest, sep="\n  ")
    if result.random_weights:
        print(RANDOM_WEIGHTS)


def show_bench(result: BenchResult) -> None:
    named = [(name, timing) for name, timings in result.timings.items() for timing in timings]
    _table(
        ("engine", "batch", "p50 ms", "p99 ms", "images/s", "runs", "scope"),
        (
            (
                name,
                str(t.batch),
                f"{t.p50_ms:.2f}",
                f"{t.p99_ms:.2f}",
                f"{t.images_per_second:,.1f}",
                str(t.runs),
                t.scope,
            )
            for name, t in named
        ),
    )
    print(f"Images/s at the median, {SCOPE}.")
    for line in dict.fromkeys(
        f"{t.target.backend} {t.target.version} on {t.machine}." for _, t in named
    ):
        print(line)
    if result.random_weights:
        print(RANDOM_WEIGHTS)


def show_triton_server_model(model: TritonServerModel, bundle: str) -> None:
    folder = Path(model.folder)
    print(f"{folder}: {model.precision}: {model.reason}.")
    print("It has no engine yet. In the Triton container, on the GPU that will serve:")
    print(" ", shlex.join(["sh", str(folder / "build.sh")]))
    print(" ", shlex.join(["tritonserver", f"--model-repository={folder.parent}"]))
    print("Then prove it:")
    check = ["vitforge", "parity", bundle, "--images", "DIR", "--url", "http://HOST:8000"]
    print(" ", shlex.join(check))
    if model.random_weights:
        print(RANDOM_WEIGHTS)


def show_machine(machine: dict[str, Any]) -> None:
    print(f"vitforge {machine['vitforge']} on {machine['cpu']}")
    print(
        f"export and calibrate: {'yes' if machine['can_export'] else 'no, torch is not installed'}"
    )
    for place in machine["backends"]:
        answer = "yes" if place["can_run"] else "no"
        print(f"{place['backend']} on {place['device']}: {answer}: {place['detail']}")
    if machine["can_build_without_gpu"]:
        print("tensorrt-rtx is installed: it builds engines even with no GPU.")


def _cells(title: str, row: Row, figures: list[str]) -> tuple[str, ...]:
    return (
        f"{title} *" if row.is_default else title,
        f"{row.size / 1e6:.1f} MB",
        *cells(row.report, figures),
        f"{row.timing.images_per_second:,.1f}" if row.timing else "-",
        row.status,
    )


def _explain(named: list[tuple[str, ParityReport]]) -> None:
    engines: dict[str, list[str]] = {}
    for name, r in named:
        if r.tied_flips:
            print(f"{name}: flips between tied classes, not counted: {r.tied_flips}.")
        if r.images:
            engines.setdefault(judged_on(r), []).append(name)
    for evidence, names in engines.items():
        print(f"{', '.join(names)}: judged" if len(engines) > 1 else "Judged", f"on {evidence}.")
    if any(r.simulated for _, r in named):
        print(SIMULATED)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        is_text = heading in (headings[0], headings[-1])
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else 200
    Console(width=width, markup=False, highlight=False, emoji=False).print(table)

"""report.html: what a bundle runs, and the evidence for it. It names no path outside the bundle."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from vitforge import host
from vitforge.bundle import Bundle, Timing
from vitforge.bundle.reading import served_name
from vitforge.engines.engine import engine_name
from vitforge.precisions import PRECISIONS
from vitforge.report.pages import render
from vitforge.report.summary import Row, Summary
from vitforge.report.wording import columns, with_titles
from vitforge.tasks.table import task_of

_LEAST_ERROR = 1e-8  # the chart is logarithmic, and an engine's error can be exactly 0


@dataclass(frozen=True)
class Chart:
    """Speed across and logit error down. Positions are percentages from the top left."""

    points: list[tuple[int, Row, float, float]]
    across: list[tuple[str, float]]
    down: list[tuple[str, float]]


def overview_page(bundle: Bundle, summary: Summary) -> str:
    name = served_name(bundle.place)
    return render(
        "report.html",
        name=name,
        summary=summary,
        model=bundle.model,
        task=task_of(bundle.model),
        columns=columns(row.report for row in summary.engines),
        # The reason may quote commands with the bundle's full path, which the page must not show.
        reason=summary.reason.replace(f"{os.path.dirname(bundle.place)}/{name}", name),
        machine=host.cpu_description(),
        rows=with_titles(summary.engines),
        chart=_chart(summary.engines),
        timings=_timings(bundle),
        gates={name: precision.gate for name, precision in PRECISIONS.items()},
        commands=_commands(bundle, summary, name),
    )


def _chart(rows: Sequence[Row]) -> Chart | None:
    measured = [
        (number, row, row.timing.images_per_second, math.log10(max(error, _LEAST_ERROR)))
        for number, row in enumerate(rows, 1)
        if row.timing and row.report and (error := row.report.logit_error) is not None
    ]
    if not measured:
        return None
    fastest, powers = max(point[2] for point in measured), [point[3] for point in measured]
    unit = 10 ** math.floor(math.log10(fastest / 4))
    tick = next(unit * n for n in (1, 2, 5, 10) if unit * n * 5 >= 1.05 * fastest)
    ticks = math.ceil(1.05 * fastest / tick)
    low, high = math.floor(min(powers) - 0.2), math.ceil(max(powers) + 0.2)
    return Chart(
        [
            (number, row, 100 * speed / (tick * ticks), 100 * (power - low) / (high - low))
            for number, row, speed, power in measured
        ],
        [(f"{n * tick:,g}", 100 * n / ticks) for n in range(ticks + 1)],
        [(f"{10.0**p:g}", 100 * (p - low) / (high - low)) for p in range(low, high + 1)],
    )


def _timings(bundle: Bundle) -> dict[str, list[tuple[str, Timing]]]:
    """By machine."""
    found: dict[str, list[tuple[str, Timing]]] = {}
    for engine in sorted(bundle.manifest.engines, key=engine_name):
        for timing in sorted(bundle.manifest.timings, key=lambda t: (t.scope, t.batch)):
            if (
                timing.engine == engine.sha256
                and engine.target
                and engine.target.admits(timing.target)
            ):
                found.setdefault(timing.machine, []).append((engine_name(engine), timing))
    return found


def _commands(bundle: Bundle, summary: Summary, name: str) -> list[str]:
    """A bundle does not record where the images were, so those are placeholders."""
    reports, timings = bundle.manifest.verdicts, bundle.manifest.timings
    judging = ["--images", "EVAL_DIR"]
    judging += ["--labels", "LABELS"] if any(report.labelled_images for report in reports) else []
    commands = []
    for precision, found in summary.calibration.items():
        settings = {"precision": precision, **found.get("settings", {})}
        options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
        commands.append(["calibrate", "--images", "CALIBRATION_DIR", *options])
    commands += [["build"], ["parity", *judging]]
    if any(report.simulated for report in reports):
        commands.append(["parity", *judging, "--simulate"])
    batches = ",".join(map(str, sorted({timing.batch for timing in timings})))
    timing = ["--batch", batches] if batches else []
    timing += ["--optimise-for", "latency"] if summary.optimise_for == "latency" else []
    commands += [["bench", *timing], ["report"]]
    folder = f"./{name}" if name.startswith("-") else name
    if summary.is_packed:
        folder, commands = "FULL_BUNDLE", [*commands, ["pack", folder]]
    return [shlex.join(["vitforge", verb, folder, *options]) for verb, *options in commands]

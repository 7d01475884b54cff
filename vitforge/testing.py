"""Regression tests for your own CI."""

from pathlib import Path
from typing import Any

from vitforge.pipeline.parity import parity
from vitforge.pipeline.parity_result import ParityResult


def assert_parity(bundle: str | Path, images: str | Path, **options: Any) -> ParityResult:
    """Fail unless every engine that runs here passes. Inconclusive is a failure.

    `options` are those of `vitforge.pipeline.parity`, such as labels, min_top1 and baseline.
    """
    __tracebackhide__ = True
    result = parity(bundle, images, **options)
    if not options.get("simulate") and any(report.simulated for report in result.reports):
        raise AssertionError(
            f"No {options.get('precision')} engine can run here, and a simulation of its graph "
            "does not stand for one. Check the GPU with `vitforge info`, or pass simulate=True."
        )
    if failed := [check for check in result.checks if check.verdict != "pass"]:
        lines = [f"{check.name}: {check.verdict}: {check.reason}" for check in failed]
        raise AssertionError("\n".join([*lines, *result.weakest_classes()]))
    return result

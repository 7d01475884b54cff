"""What a parity run found, and the user's own floors on accuracy.

Parity alone passes a badly retrained model, since the engine is as bad as its reference. The floors
catch that. They concern the model and not the engine, so they are not recorded in the bundle.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from vitforge.bundle import ParityReport
from vitforge.bundle.records import Verdict
from vitforge.data.folders import Sample
from vitforge.errors import InputError
from vitforge.precisions import PRECISIONS
from vitforge.report.wording import figures, judged_on
from vitforge.tasks.results import MAP, MIOU, ClassRecall

_SEVERITY = {"pass": 0, "inconclusive": 1, "fail": 2}


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class ParityResult:
    """`recall` is by engine name, and lists the classes that have labelled images."""

    reports: list[ParityReport]
    checks: list[Check]
    recall: dict[str, list[ClassRecall]]
    random_weights: bool

    @property
    def worst(self) -> ParityReport:
        """The report with the worst verdict, and then the largest logit error."""
        return max(self.reports, key=lambda r: (_SEVERITY[r.verdict], r.logit_error or 0))

    @property
    def verdict(self) -> Verdict:
        return max((check.verdict for check in self.checks), key=_SEVERITY.__getitem__)

    def weakest_classes(self, count: int = 5) -> list[str]:
        rows = sorted(
            self.recall.get(self.worst.name, []), key=lambda row: (row.recall, -row.images)
        )
        return [
            f"recall {row.recall:.0%} (reference {row.reference_recall:.0%}) on {row.images} "
            f"images of {row.index} {row.name!r}"
            for row in rows[:count]
        ]

    def junit(self) -> bytes:
        """JUnit XML with a test case a check. Inconclusive is a failure."""
        failed = [check for check in self.checks if check.verdict != "pass"]
        totals = {"tests": str(len(self.checks)), "failures": str(len(failed)), "errors": "0"}
        suite = ElementTree.Element("testsuite", totals, name="vitforge parity")
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname="parity", name=check.name)
            if check in failed:
                ElementTree.SubElement(case, "failure", type=check.verdict, message=check.reason)
        lines = ["The weights are random."] * self.random_weights
        for report in filter(lambda report: report.images, self.reports):
            found = ", ".join(f"{name} {text}" for name, text in figures(report).items())
            lines.append(f"{report.name}: {found}; judged on {judged_on(report)}.")
        lines += self.weakest_classes(max(map(len, self.recall.values()), default=0))
        ElementTree.SubElement(suite, "system-out").text = "\n".join(lines)
        return ElementTree.tostring(suite, "utf-8", xml_declaration=True)


class AccuracyFloors:
    """The least top-1 allowed: `min_top1`, or that of `baseline`, an earlier `parity --json`.

    For a task that has mAP or mIoU in place of top-1, `baseline` holds that figure instead.
    """

    def __init__(self, sample: Sample, min_top1: float | None, baseline: str | Path | None) -> None:
        if min_top1 is not None and not 0 <= min_top1 <= 1:
            raise InputError(f"The least top-1 is a fraction such as 0.85, not {min_top1}.")
        has_targets = any(file.target is not None for file in sample.files)
        if min_top1 is not None and has_targets:
            raise InputError(
                "This task has no top-1. To hold its mAP or mIoU, give a run as --baseline."
            )
        is_labelled = has_targets or any(file.label is not None for file in sample.files)
        if (min_top1 is not None or baseline) and not is_labelled:
            raise InputError("A floor needs labels. Give --labels, or images in class folders.")
        self._min_top1, self._baseline = (
            min_top1,
            baseline and _read_baseline(Path(baseline), sample),
        )

    def checks(self, report: ParityReport) -> list[Check]:
        checks = [Check(report.name, report.verdict, report.reason)]
        floors = {} if self._min_top1 is None else {"the least asked": self._min_top1}
        if self._baseline:
            before = self._baseline.get(report.precision, min(self._baseline.values()))
            floors["the baseline's, less the gate's drop"] = (
                before - PRECISIONS[report.precision].gate.top1_drop
            )
        name, score = _score(asdict(report))
        for what, floor in floors.items():
            holds = score is not None and score >= floor - 1e-9
            measured = "not measured" if score is None else f"{score:.2%}"
            reason = f"{name} is {measured}; {what} is {floor:.2%}"
            checks.append(
                Check(f"{report.name}: {name} against {what}", "pass" if holds else "fail", reason)
            )
        return checks


def _score(report: dict[str, Any]) -> tuple[str, Any]:
    """The name of the figure that floors apply to, and its value if it was measured."""
    others = report.get("figures", {})
    return next(((x, others[x]) for x in (MAP, MIOU) if x in others), ("top-1", report["top1"]))


def _read_baseline(path: Path, sample: Sample) -> dict[str, float]:
    """The score by precision."""
    try:
        reports = json.loads(path.read_bytes())["reports"]
        scores = {report["precision"]: float(_score(report)[1]) for report in reports}
        is_comparable = reports[0]["image_set"] == sample.key
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is not what `vitforge parity --json` prints for labelled images, with a "
            f"top-1, mAP or mIoU ({error!r})."
        ) from error
    if not is_comparable:
        raise InputError(
            f"{path} was measured on other images or labels, so its score cannot be compared. "
            "Run parity on the old bundle with today's images."
        )
    return scores

"""A bundle's table of contents: what it holds, what each thing came from, and what is proven."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from vitforge.bundle.records import (
    Artifact,
    ModelSpec,
    ParityReport,
    SelfCheck,
    Target,
    Timing,
    Verdict,
)

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    format_version: int
    model: ModelSpec
    artifacts: tuple[Artifact, ...] = ()
    self_checks: tuple[SelfCheck, ...] = ()
    verdicts: tuple[ParityReport, ...] = ()
    timings: tuple[Timing, ...] = ()

    def find(
        self, kind: str, precision: str | None = None, target: Target | None = None
    ) -> Artifact | None:
        wanted = (kind, precision, target)
        return next((a for a in self.artifacts if (a.kind, a.precision, a.target) == wanted), None)

    @property
    def engines(self) -> list[Artifact]:
        return [artifact for artifact in self.artifacts if artifact.kind == "engine"]

    def self_check(self, engine: Artifact, here: Target) -> SelfCheck | None:
        return next((c for c in self.self_checks if _about(c, engine, here)), None)

    def has_passed_self_check(self, engine: Artifact, here: Target) -> bool:
        check = self.self_check(engine, here)
        return check is not None and not check.fault

    def timings_of(self, engine: Artifact, here: Target) -> list[Timing]:
        return [timing for timing in self.timings if _about(timing, engine, here)]

    def report(self, engine: Artifact, here: Target) -> ParityReport | None:
        """The report that decides the engine's verdict on this target.

        A failure outranks a pass, so that an easier image set cannot undo it, and a pass outranks
        an inconclusive run. Among equals, the run on the most images wins.
        """
        reports = [report for report in self.verdicts if _about(report, engine, here)]
        weight = {"inconclusive": 0, "pass": 1, "fail": 2}
        return max(reversed(reports), key=lambda r: (weight[r.verdict], r.images), default=None)

    def verdict(self, engine: Artifact, here: Target) -> Verdict | None:
        check, report = self.self_check(engine, here), self.report(engine, here)
        return "fail" if check and check.fault else report.verdict if report else None

    def with_artifact(self, new: Artifact) -> "Manifest":
        """Add `new`, dropping the artifact that it replaces and everything made from that one."""
        old = self.find(new.kind, new.precision, new.target)
        return self.keeping([*(a for a in self.artifacts if a is not old), new])

    def keeping(self, artifacts: list[Artifact]) -> "Manifest":
        """Keep only `artifacts`, then drop every artifact or result whose source is gone."""
        # An engine may be its graph's own file, so engines do not count as anyone's source.
        sources = {a.sha256 for a in artifacts if a.kind != "engine"}
        valid = [a for a in artifacts if sources.issuperset(a.sources)]
        if len(valid) < len(artifacts):
            return self.keeping(valid)
        held = {artifact.sha256 for artifact in valid}
        return replace(
            self,
            artifacts=tuple(valid),
            self_checks=tuple(r for r in self.self_checks if r.engine in held),
            verdicts=tuple(r for r in self.verdicts if r.engine in held),
            timings=tuple(r for r in self.timings if r.engine in held),
        )

    def with_result(self, new: SelfCheck | ParityReport | Timing) -> "Manifest":
        """Add `new` in place of an earlier run of the same measurement."""
        section, identity = _SECTIONS[type(new)]
        kept = [
            old
            for old in getattr(self, section)
            if any(getattr(old, f) != getattr(new, f) for f in ("engine", "target", *identity))
        ]
        changes: dict[str, Any] = {section: (*kept, new)}
        return replace(self, **changes)


_SECTIONS: dict[type, tuple[str, tuple[str, ...]]] = {
    SelfCheck: ("self_checks", ()),
    ParityReport: ("verdicts", ("image_set", "reference")),
    Timing: ("timings", ("batch", "scope")),
}


def recipe_of(*settings: Any) -> str:
    """A short hash of JSON data: everything but the source files that decides an artifact."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _about(result: SelfCheck | ParityReport | Timing, engine: Artifact, here: Target) -> bool:
    return result.engine == engine.sha256 and result.target == here

"""A bundle's table of contents: what it holds, what each thing came from, and what is proven."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from vitforge.bundle.records import (
    Artifact,
    ModelSpec,
    ParityReport,
    SelfCheck,
    Target,
    Timing,
    Verdict,
)
from vitforge.options import OPTIMISE_FOR, OptimiseFor

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Manifest:
    format_version: int
    model: ModelSpec
    artifacts: tuple[Artifact, ...] = ()
    self_checks: tuple[SelfCheck, ...] = ()
    verdicts: tuple[ParityReport, ...] = ()
    timings: tuple[Timing, ...] = ()
    # The options that the user has given, by keyword.
    settings: dict[str, Any] = field(default_factory=dict)
    # It has only passed engines and what they need to run. Its artifacts still name their
    # sources, which it lacks, so nothing may be added to it: `keeping` would void them all.
    is_packed: bool = False

    @property
    def optimise_for(self) -> OptimiseFor:
        """Which timing chooses the default engine."""
        return self.settings.get("optimise_for", OPTIMISE_FOR)

    def as_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"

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
        # Two precisions' files can be equal, but their gates are not.
        reports = [report for report in reports if report.precision == engine.precision]
        weight = {"inconclusive": 0, "pass": 1, "fail": 2}
        return max(reversed(reports), key=lambda r: (weight[r.verdict], r.images), default=None)

    def verdict(self, engine: Artifact, here: Target) -> Verdict | None:
        check, report = self.self_check(engine, here), self.report(engine, here)
        return "fail" if check and check.fault else report.verdict if report else None

    def with_model(self, model: ModelSpec) -> "Manifest":
        """Keep all that does not depend on what changed. Nothing depends on the names."""
        old = self.model
        if replace(model, name=old.name, classes=old.classes, max_batch=old.max_batch) != old:
            return Manifest(FORMAT_VERSION, model, settings=self.settings)
        kept = list(self.artifacts)
        if model.max_batch != old.max_batch:  # only GPU engines are built for a batch size
            kept = [
                a
                for a in kept
                if not (a in self.engines and a.target and a.target.device == "cuda")
            ]
        return replace(self.keeping(kept), model=model)

    def with_artifact(self, new: Artifact) -> "Manifest":
        """Add `new`, dropping the artifact that it replaces and everything made from that one."""
        old = self.find(new.kind, new.precision, new.target)
        return self.keeping([*(a for a in self.artifacts if a is not old), new])

    def with_rewritten(self, old: str, new: Artifact) -> "Manifest":
        """The file whose hash was `old` now has `new`'s bytes, and computes the same as before.

        So everything that was made from it, and every result about it, still holds.
        """

        def moved(artifact: Artifact) -> Artifact:
            if artifact.sha256 == old:
                artifact = replace(artifact, sha256=new.sha256, size=new.size)
            sources = tuple(new.sha256 if each == old else each for each in artifact.sources)
            return replace(artifact, sources=sources)

        results: dict[str, Any] = {
            section: tuple(
                replace(result, engine=new.sha256) if result.engine == old else result
                for result in getattr(self, section)
            )
            for section, _ in _SECTIONS.values()
        }
        return replace(self, artifacts=tuple(map(moved, self.artifacts)), **results)

    def keeping(self, artifacts: list[Artifact]) -> "Manifest":
        """Keep only `artifacts`, then drop every artifact or result whose source is gone."""
        valid = [
            artifact
            for artifact in artifacts
            if {a.sha256 for a in artifacts if _may_be_source(a, artifact)} >= set(artifact.sources)
        ]
        if len(valid) < len(artifacts):
            return self.keeping(valid)
        held = {artifact.sha256 for artifact in valid}
        judged = {(artifact.sha256, artifact.precision) for artifact in valid}
        return replace(
            self,
            artifacts=tuple(valid),
            self_checks=tuple(r for r in self.self_checks if r.engine in held),
            verdicts=tuple(r for r in self.verdicts if (r.engine, r.precision) in judged),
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
    ParityReport: ("verdicts", ("precision", "image_set", "reference")),
    Timing: ("timings", ("batch", "scope")),
}


def recipe_of(*settings: Any) -> str:
    """A short hash of JSON data: everything but the source files that decides an artifact."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def _may_be_source(source: Artifact, made: Artifact) -> bool:
    """A hash is not enough, since an engine may be its graph's file and two graphs may be equal."""
    is_own_precision = source.precision in (None, made.precision)
    return source.kind != "engine" and (is_own_precision or made.kind == "graph")


def _about(result: SelfCheck | ParityReport | Timing, engine: Artifact, here: Target) -> bool:
    return result.engine == engine.sha256 and result.target == here

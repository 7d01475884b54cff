"""Tell the user when a change to a bundle has voided its calibration or verdicts."""

from dataclasses import asdict

from vitforge.bundle import Draft, Manifest


def describe_losses(before: Manifest, draft: Draft) -> str | None:
    """Results that were only measured again, or whose file was only rewritten, are not losses."""
    after = draft.manifest
    for old, new in draft.rewritten:
        before = before.with_rewritten(old, new)
    precisions = {
        str(artifact.precision).upper()
        for artifact in before.artifacts
        if artifact.kind in ("statistics", "scales") and not _is_held(artifact.sha256, after)
    }
    lost = [f"the {precision} calibration" for precision in sorted(precisions)]
    judged = {(report.engine, report.target) for report in after.verdicts}
    if names := sorted({r.name for r in before.verdicts if (r.engine, r.target) not in judged}):
        lost.append(f"the verdicts of {', '.join(names)}")
    if not lost:
        return None
    changed = _changes(before, after)
    cause = f"The change to {', '.join(changed)}" if changed else "This command"
    return f"{cause} voids {' and '.join(lost)}."


def _changes(before: Manifest, after: Manifest) -> list[str]:
    old, new = (asdict(m.model) | asdict(m.model.preprocess) for m in (before, after))
    derived = ("name", "preprocess", "output_shapes", "classes")
    changed = [key.replace("_", " ") for key in old if key not in derived and old[key] != new[key]]
    if (weights := before.find("weights")) and not _is_held(weights.sha256, after):
        changed.append("the weights")
    return changed


def _is_held(sha256: str, manifest: Manifest) -> bool:
    return any(artifact.sha256 == sha256 for artifact in manifest.artifacts)

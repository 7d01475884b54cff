"""Read an older format's manifest as today's. The file changes only when the bundle next does."""

from dataclasses import replace
from typing import Any

from vitforge.bundle.manifest import Manifest


def migrated(manifest: Manifest) -> Manifest:
    return _from_format_1(manifest) if manifest.format_version == 1 else manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    """Format 1 stored counts of flipped classes, as 0, even for outputs that have no classes."""
    verdicts = manifest.verdicts
    if not manifest.model.classes.names:
        verdicts = tuple(replace(report, flips=None, tied_flips=None) for report in verdicts)
    return replace(manifest, format_version=2, verdicts=verdicts, settings=_settings(manifest))


def _settings(manifest: Manifest) -> dict[str, Any]:
    """Format 1 did not record which settings the user gave, so they are inferred.

    Any of them may have come from the checkpoint instead, so they hold only for the same weights.
    """
    model, recipe = manifest.model, manifest.model.preprocess
    inferred: dict[str, Any] = {
        **{name: getattr(model, name) for name in ("max_batch", "input", "output")},
        **{name: list(getattr(recipe, name)) for name in ("size", "mean", "std")},
        "interpolation": recipe.interpolation,
    }
    if recipe.resize == recipe.size:
        inferred["crop"] = 1.0
    elif recipe.fit == "cover":
        inferred["resize"] = min(recipe.resize)
    if model.classes.names and not model.classes.are_numbered:
        inferred["classes"] = True
    settings: dict[str, Any] = {"inferred": inferred}
    for artifact in manifest.artifacts:
        if budget := artifact.details.get("settings", {}).get("max_logit_error"):
            settings["max_logit_error"] = budget
    return settings

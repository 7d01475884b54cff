"""Read an older format's manifest as today's. The file changes only when the bundle next does."""

from dataclasses import replace

from vitforge.bundle.manifest import Manifest


def migrated(manifest: Manifest) -> Manifest:
    return _from_format_1(manifest) if manifest.format_version == 1 else manifest


def _from_format_1(manifest: Manifest) -> Manifest:
    """Format 1 stored counts of flipped classes, as 0, even for outputs that have no classes."""
    verdicts = manifest.verdicts
    if not manifest.model.classes.names:
        verdicts = tuple(replace(report, flips=None, tied_flips=None) for report in verdicts)
    return replace(manifest, format_version=2, verdicts=verdicts)

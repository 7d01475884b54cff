"""Change a bundle while keeping its report.html up to date, and saying what the change voids."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitforge.bundle import Draft, ModelSpec, edit_bundle, open_bundle
from vitforge.bundle.reading import MANIFEST
from vitforge.pipeline.losses import describe_losses
from vitforge.pipeline.onnx_metadata import metadata_of, update_metadata
from vitforge.pipeline.report import REPORT, report
from vitforge.report.pages import is_ours

log = logging.getLogger(__name__)


@contextmanager
def editing(
    bundle: str | Path,
    *,
    model: ModelSpec | None = None,
    allow_read_only: bool = False,
    allow_packed: bool = False,
    with_report: bool = False,
) -> Iterator[Draft]:
    """Like `edit_bundle`, but if the bundle had a report, it is written again afterwards.

    The old report is deleted before the commit, so that a killed command cannot leave it
    describing weights that have been replaced. `with_report` writes one even if there was none.
    If `model` renames the classes, the ONNX files are given the new names.
    """
    with edit_bundle(bundle, model=model, allow_read_only=allow_read_only) as draft:
        page, before = draft.path / REPORT, None
        if (draft.path / MANIFEST).exists():
            before = (old := open_bundle(draft.path)).manifest
            if not allow_packed:
                old.require_full()
            if metadata_of(old.model) != metadata_of(draft.model):
                update_metadata(draft)
        yield draft
        has_changed = before not in (None, draft.manifest) and not draft.is_throwaway
        if before and has_changed and (losses := describe_losses(before, draft)):
            log.warning("%s", losses)
        is_outdated = has_changed and is_ours(page)
        if is_outdated:
            page.unlink(missing_ok=True)
    if is_outdated or (with_report and not page.exists()):
        report(bundle)

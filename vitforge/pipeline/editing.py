"""Change a bundle while keeping its report.html up to date."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitforge.bundle import Draft, ModelSpec, edit_bundle, open_bundle
from vitforge.pipeline.report import REPORT, report
from vitforge.report.pages import is_ours


@contextmanager
def editing(
    bundle: str | Path,
    *,
    model: ModelSpec | None = None,
    allow_read_only: bool = False,
    with_report: bool = False,
) -> Iterator[Draft]:
    """edit_bundle, after which a report that the bundle had is written again.

    The old one goes before the commit, so that a kill cannot leave it vouching for new weights.
    """
    page = Path(bundle, REPORT)
    with edit_bundle(bundle, model=model, allow_read_only=allow_read_only) as draft:
        before = open_bundle(bundle).manifest if is_ours(page) else None
        yield draft
        is_outdated = before not in (None, draft.manifest) and not draft.is_throwaway
        if is_outdated:
            page.unlink(missing_ok=True)
    if is_outdated or (with_report and not page.exists()):
        report(bundle)

"""The report stage, and keeping a bundle's report true as the bundle changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vitforge.bundle import Bundle, Draft, ModelSpec, edit_bundle, open_bundle
from vitforge.pipeline.summary import summarise
from vitforge.report.overview import overview_page
from vitforge.report.pages import check_destination, is_ours, save
from vitforge.runtime.backends import Request

REPORT = "report.html"


def report(bundle: str | Path, output: str | Path | None = None) -> Path:
    """Write the bundle's report, by default beside its manifest. It runs no engine."""
    if output is not None:
        return _write(open_bundle(bundle), Path(output))
    with edit_bundle(bundle) as draft:  # for the lock: another writer would outdate the page
        return _write(draft, draft.path / REPORT)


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


def _write(bundle: Bundle, file: Path) -> Path:
    check_destination(file)
    save(file, overview_page(bundle, summarise(bundle, Request())))
    return file

"""The report command: write a bundle's report.html."""

from pathlib import Path

from vitforge.bundle import Bundle, edit_bundle, open_bundle
from vitforge.engines.request import Request
from vitforge.report.overview import overview_page
from vitforge.report.pages import check_destination, save
from vitforge.report.summary import summarise

REPORT = "report.html"


def report(bundle: str | Path, output: str | Path | None = None) -> Path:
    """Write the bundle's report, by default beside its manifest. It runs no engine."""
    if output is not None:
        return _write(open_bundle(bundle), Path(output))
    with edit_bundle(bundle) as draft:  # locks out writers while the page is made
        return _write(draft, draft.path / REPORT)


def _write(bundle: Bundle, file: Path) -> Path:
    check_destination(file)
    save(file, overview_page(bundle, summarise(bundle, Request())))
    return file

"""Render a self-contained page, and save a report without overwriting any but an earlier one."""

import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitforge import __version__
from vitforge.errors import InputError
from vitforge.host import require_local
from vitforge.report import wording

# What each kind of report has in its first bytes.
PAGE, JUNIT = b'<meta name="generator" content="vitforge', b'name="vitforge parity"'


def render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["fmt"] = format
    return environment.get_template(template).render(values, version=__version__, wording=wording)


def is_ours(file: Path, mark: bytes = PAGE) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as page:
        return mark in page.read(256)


def check_destination(file: Path, mark: bytes = PAGE) -> None:
    """Call it before the work whose report is to go there."""
    require_local(file)
    if file.exists() and not is_ours(file, mark) and (file.is_dir() or file.stat().st_size):
        raise InputError(
            f"{file} exists and is not a report of this kind that vitforge wrote, so it is left "
            "as it is. Name another file, or delete it."
        )
    if not (nearest := next(each for each in file.absolute().parents if each.exists())).is_dir():
        raise InputError(f"{file} cannot be written: {nearest} is not a folder. Name another.")
    is_in_place = file.exists() and (file.is_symlink() or not file.is_file())
    if not os.access(place := file if is_in_place else nearest, os.W_OK):
        raise InputError(f"{file} cannot be written: {place} is read-only. Name another.")
    if file.is_symlink() and not file.resolve().parent.is_dir():
        raise InputError(f"{file} cannot be written: it links into no folder. Name another.")


def save(file: Path, page: str) -> None:
    if file.is_symlink() or (file.exists() and not file.is_file()):
        # Renaming would replace the link or device itself, such as /dev/stdout.
        file.write_text(page, "utf-8", "backslashreplace")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        partial.write_text(page, "utf-8", "backslashreplace")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)

"""Render a self-contained page, and save it without overwriting anything but an earlier one."""

import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from vitforge import __version__
from vitforge.errors import InputError
from vitforge.report import wording

_MARK = b'<meta name="generator" content="vitforge'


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


def is_ours(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as page:
        return _MARK in page.read(256)


def check_destination(file: Path) -> None:
    if file.exists() and not is_ours(file) and (file.is_dir() or file.stat().st_size):
        raise InputError(
            f"{file} exists and is not a page that vitforge wrote, so it is left as it is. "
            "Name another file, or delete it."
        )


def save(file: Path, page: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        partial.write_text(page, "utf-8", "backslashreplace")
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)

"""A list file: one image's path or URL a line."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vitforge.errors import InputError
from vitforge.host import is_url
from vitforge.redaction import redact

SUFFIXES = (".txt", ".lst", ".list")


def read_list(file: Path) -> Iterator[str]:
    """A line whose image is missing is kept, to become a row that says so."""
    base = _base_folder(file)
    for line in _lines(file):
        if is_url(line):
            yield line
        elif (path := _find(base, line)) or not line.startswith("#"):
            yield str(path or base / _as_stored(redact(line)))


def _base_folder(file: Path) -> Path:
    """Paths may be relative to the working folder or to the list's. One line decides for all."""
    first, others = None, False
    for line in _lines(file):
        if is_url(line) or os.path.isabs(os.path.expanduser(line)):
            others = True
            continue
        first = first or redact(line)
        here, beside = _find(Path(), line), _find(file.parent, line)
        if here and beside and not here.samefile(beside):
            raise InputError(
                f"{file} names {line!r}, which is both {here} and {beside}. Use absolute paths, "
                "or run from the list's folder."
            )
        if here or beside:
            return Path() if here else file.parent
    if first and not others:
        raise InputError(
            f"No line of {file} names a file in the working folder or beside the list (the first "
            f"is {first!r}). Write one image's path or URL a line, and nothing else."
        )
    return Path()


def _find(base: Path, line: str) -> Path | None:
    typed = (line, line.replace("\\", "/"), line.replace("\N{NO-BREAK SPACE}", " "))
    spellings = (line, *(unicodedata.normalize(f, x) for x in typed for f in ("NFC", "NFD")))
    paths = (base / _as_stored(spelling) for spelling in spellings)
    return next((path for path in paths if os.path.isfile(path)), None)


def _as_stored(line: str) -> str:
    """The name with the same bytes, in any locale."""
    return os.path.expanduser(os.fsdecode(line.encode()))


def _lines(file: Path) -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig") as text:
            for line in map(str.strip, text):
                if "\0" in line:
                    raise UnicodeError
                is_quoted = len(line) > 1 and line[0] == line[-1] == '"'
                if line := line[1:-1].replace('""', '"') if is_quoted else line:
                    yield line
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from error

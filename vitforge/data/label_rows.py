"""Split a label file's text into rows of cells."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from vitforge.data.decoding import SUFFIXES
from vitforge.data.folders import has_image_suffix
from vitforge.data.image_names import ImageNames
from vitforge.errors import InputError

_SPACE = " "
_DELIMITERS = ("\t", ";", ",", "|", _SPACE)
_ENOUGH_ROWS = 1000
_SUFFIX = "|".join(re.escape(suffix) for suffix in sorted(SUFFIXES))
# Both a file's name and a class's may hold spaces, so the split comes after the image's suffix.
_NAME_THEN_LABEL = re.compile(rf"\"?(.+?(?:{_SUFFIX})|\S+?)\"?\s+\"?(.+?)\"?", re.IGNORECASE)
_QUOTED = re.compile(r"""^\s*['"]""")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_NOT_BLANK = re.compile(r"\S")
_JSON = re.compile(r'\s*(?:\[\s*)?(?:\{|\[)\s*"')


class Row(NamedTuple):
    """`place` is where messages say that it is, such as "line 3"."""

    place: str
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_rows(text: str, names: ImageNames) -> list[Row]:
    """The rows that are not empty. The keys of JSON objects become a row of headings."""
    rows = _json_rows(text) if _JSON.match(text) else _delimited_rows(text, names)
    return [row for row in rows if any(row.cells)]


def list_items(cell: str) -> list[str] | None:
    """The items of a cell that is a list as JSON, Python or NumPy prints one. Otherwise None."""
    if cell[:1] + cell[-1:] not in ("[]", "()", "{}"):
        return None
    inner = cell[1:-1]
    if "," in inner and not _QUOTED.search(inner):
        return [item.strip() for item in inner.split(",") if item.strip()]
    return [single or double or bare for single, double, bare in _ITEM.findall(inner)]


def _delimited_rows(text: str, names: ImageNames) -> Iterator[Row]:
    delimiter = max(_DELIMITERS, key=lambda each: _fit(text, each, names))
    for row in _split(text, delimiter, strict=True):
        if len(row.cells) == 1 and any(_fit(row.cells[0], x, names)[-1] for x in _DELIMITERS):
            raise InputError(
                f"{row.place} is not split by {delimiter!r} as others are. Make it so."
            )
        yield row


def _fit(text: str, delimiter: str, names: ImageNames) -> tuple[int, int, int]:
    """How well a delimiter parts images' names from the rest of their rows; more is better.

    Whole names count first, then how closely they are cut, then names without a suffix.
    """
    found: set[str] = set()
    with suppress(InputError):
        rows = (row.cells for row in _split(text, delimiter, strict=False) if len(row.cells) > 1)
        named = (list(filter(names.find, cells)) for cells in rows)
        for cells in islice(filter(None, named), _ENOUGH_ROWS):
            found.update(cells)
    whole = list(filter(has_image_suffix, found))
    images = {names.find(name)[0] for name in whole}
    return len(images), -sum(map(len, whole)), len(found)


def _split(text: str, delimiter: str, strict: bool) -> Iterator[Row]:
    """Unless `strict`, a quote that never closes swallows the lines after it."""
    lines, number = (line.rstrip(" \n") + "\n" for line in io.StringIO(text)), 1
    if delimiter == _SPACE:
        for number, line in enumerate(map(str.strip, lines), 1):
            match = _NAME_THEN_LABEL.fullmatch(line)
            yield Row(f"line {number}", list(match.groups()) if match else [line])
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for cells in reader:
            yield Row(f"line {number}", [cell.strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {number} is not valid CSV ({error}). Check its quotes.") from error


def _json_rows(text: str) -> Iterator[Row]:
    records = _json_records(text)
    if all(isinstance(record, dict) for record in records):
        keys = list(dict.fromkeys(key for record in records for key in record))
        yield Row("its keys", keys)
        records = [[record.get(key) for key in keys] for record in records]
    for number, record in enumerate(records, 1):
        if not isinstance(record, list | tuple):
            raise InputError(f"entry {number} is unlike the others. Make each one an object.")
        cells = ("" if value is None else str(value).strip() for value in record)
        yield Row(f"entry {number}", [unicodedata.normalize("NFC", cell) for cell in cells])


def _json_records(text: str) -> list[Any]:
    """The entries of JSON Lines, of a JSON list, or of one object from name to label."""
    values, end, decoder = [], 0, json.JSONDecoder()
    try:
        while start := _NOT_BLANK.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({error}). Mend it, or save it as CSV.") from error
    match values:
        case [list(entries)]:
            return entries
        case [dict(labels)] if "label" not in labels:
            return list(labels.items())
    return values

"""Read an --expect file: what a user's own code gave for some named images."""

import re
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitforge.data.folders import find_images, has_image_suffix
from vitforge.data.image_names import ImageNames, as_typed
from vitforge.data.label_rows import Row, read_rows
from vitforge.data.text_files import read_text
from vitforge.errors import InputError

Table = NDArray[np.float64]

# Headings of the numbers that scripts save beside a model's outputs.
_NOT_OUTPUTS = re.compile(
    r"(|unnamed: 0|id|index|idx|y|y_true|y_pred|conf(idence)?|top_?1"
    r"|(true|pred|predicted|prediction|target|label|class)s?(_(id|idx|index|label|class))?)"
)
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
# A heading whose number is its place in the output. A number in a class's name may be anything.
_INDEXED = re.compile(r"(?:logit|prob|probability|score|output)s?[\s_.\[-]*(\d{1,9})\]?", re.I)
_BETWEEN_NUMBERS = re.compile(r"[\s,;\[\]']+")
_FORM = "Write one image a row: its name, and then all its logits or probabilities."


@dataclass(frozen=True)
class SavedOutputs:
    """`tables` are the readings of the file's numbers, each [images, values], under a heading.

    Which of them holds the outputs is decided once the model's shapes are known. `absent` are the
    places in the file that name no image.
    """

    file: Path
    paths: list[Path]
    tables: dict[str, Table]
    absent: list[str]


class _Images(ImageNames):
    """Finds an image in the first folder that has it, or else by its path from the file."""

    def __init__(self, file: Path, folders: Sequence[Path]) -> None:
        self.root, self._file = folders[0] if folders else file.parent, file
        self._folders = [ImageNames(find_images(f), f if f.is_dir() else f.parent) for f in folders]

    def find(self, text: str) -> list[Path]:
        found = next(filter(None, (names.find(text) for names in self._folders)), [])
        if found or not has_image_suffix(text):
            return found
        return [path for path in (self._file.parent / text, Path(text)) if path.is_file()][:1]


def read_saved_outputs(file: Path, folders: Sequence[Path]) -> SavedOutputs:
    images = _Images(file, folders)
    text = None if file.suffix.lower() == ".npz" else read_text(file)
    try:
        names, tables = _from_npz(file) if text is None else _from_text(text, images)
        paths, rows, absent = [], [], []
        for row, (place, name) in enumerate(names):
            match images.find(name):
                case []:
                    absent.append(place)
                case [path]:
                    paths.append(path)
                    rows.append(row)
                case [one, other, *_]:
                    raise InputError(f"{place}: {name!r} fits {one} and {other}. Give its folder.")
        if not paths:
            raise InputError(f"it names no image in {images.root}. {_FORM}")
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    return SavedOutputs(file, paths, {k: table[rows] for k, table in tables.items()}, absent)


def _from_npz(file: Path) -> tuple[list[tuple[str, str]], dict[str, Table]]:
    """One array of names beside arrays with a row for each, or else an array under each name."""
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as stored:
            arrays = dict(stored)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"it cannot be read as NumPy arrays ({error}). Save it with "
            "np.savez(file, images=[str(path) for path in paths], logits=logits)."
        ) from error
    texts = [a.astype(str).ravel().tolist() for a in arrays.values() if a.dtype.kind in "US"]
    numbers = {key: array for key, array in arrays.items() if array.dtype.kind == "f"}
    if not texts and len({array.size for array in numbers.values()}) == 1:
        texts, numbers = [list(numbers)], {"": np.stack([a.ravel() for a in numbers.values()])}
    names: list[str] = max(texts, key=lambda each: sum(map(has_image_suffix, each)), default=[])
    tables = {
        key: array.reshape(len(names), -1).astype(float)
        for key, array in numbers.items()
        if names and array.shape[:1] == (len(names),)
    }
    if not tables:
        raise InputError("it needs an array of images' names, and floats with a row for each.")
    places = [(f"entry {number}", as_typed(name)) for number, name in enumerate(names, 1)]
    return places, tables | ({"all": np.hstack(list(tables.values()))} if len(tables) > 1 else {})


def _from_text(text: str, images: _Images) -> tuple[list[tuple[str, str]], dict[str, Table]]:
    rows = read_rows(text, images)
    # Any number could be a file's name without its suffix, so whole names come first.
    has_suffixes = any(has_image_suffix(cell) for row in rows for cell in row.cells)
    is_name: Any = has_image_suffix if has_suffixes else images.find
    first = next((n for n, row in enumerate(rows) if any(map(is_name, row.cells))), None)
    if first is None:
        return [], {}
    named = [column for column, cell in enumerate(rows[first].cells) if is_name(cell)]
    header = max(reversed(rows[:first]), key=lambda row: sum(map(bool, row.cells)), default=None)
    body = [row for row in rows[first:] if header is None or row.cells != header.cells]
    columns = [
        (header.cell(column) if header else f"column {column + 1}", _column(body, column))
        for column in range(max(len(row.cells) for row in body))
        if column != named[0] and any(_numbers(row.cell(column)) for row in body[:8])
    ]
    return [(row.place, row.cell(named[0])) for row in body], _readings(columns)


def _column(rows: Sequence[Row], column: int) -> Table:
    values = [_numbers(row.cell(column)) for row in rows]
    usual = statistics.mode(filter(None, map(len, values)))
    for row, numbers in zip(rows, values, strict=True):
        if len(numbers) != usual:
            raise InputError(
                f"{row.place} has {row.cell(column)[:30]!r} in column {column + 1}, where others "
                f"have {f'{usual} numbers' if usual > 1 else 'a number'}. {_FORM}"
            )
    return np.array(values)


def _numbers(cell: str) -> list[float]:
    """A cell's number, or its list of them; nothing if it holds anything else."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if _DECIMAL_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    try:
        return [float(word) for word in _BETWEEN_NUMBERS.split(cell) if word]
    except ValueError:
        return []


def _index_in(heading: str) -> int:
    return int(match[1]) if (match := _INDEXED.fullmatch(heading)) else 0


def _readings(columns: list[tuple[str, Table]]) -> dict[str, Table]:
    """Columns with one stem, such as logit_0 and logit_1; then all of them, less any labels."""
    groups: dict[str, list[Table]] = defaultdict(list)
    for heading, values in sorted(columns, key=lambda column: _index_in(column[0])):
        groups[re.sub(r"[\s_.\[-]*\d+\]?$", "", heading)].append(values)
    groups |= {heading: [values] for heading, values in columns if values.shape[1] > 1}
    groups["all but labels"] = [v for h, v in columns if not _NOT_OUTPUTS.fullmatch(h.casefold())]
    groups["all fractions"] = [values for _, values in columns if np.any(values % 1)]
    groups["all"] = [values for _, values in columns]
    return {heading: np.hstack(parts) for heading, parts in groups.items() if parts}

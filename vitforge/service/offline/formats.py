"""Write rows as JSONL, CSV or Parquet."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from vitforge import host
from vitforge.bundle import ModelSpec
from vitforge.data.loading import batched
from vitforge.errors import InputError
from vitforge.outputs import value_count
from vitforge.service.offline.rows import Row, Work

Writer = Callable[[Path, Iterable[Row], ModelSpec, Work], None]

SUFFIXES = (".jsonl", ".csv", ".parquet")
# A group is held as Python objects while it is written, so wide rows make smaller groups.
_ROWS_PER_GROUP, _VALUES_PER_GROUP = 16384, 1 << 20
_OWN_HEADINGS = {"path", "positives", "error", "error_kind"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n']")
# Names such as 0012, 1e5 and 3-4, which a spreadsheet would turn into numbers and dates.
_NUMBER = re.compile(r"[\d\s.,:/%eE+-]+")


@dataclass(frozen=True)
class _Columns:
    """A task's part of a CSV file. `cells` is called only for a row that has an answer."""

    headings: list[str]
    cells: Callable[[Any], list[Any]]


def writer_for(path: Path) -> Writer:
    writers = dict(zip(SUFFIXES, (_write_jsonl, _write_csv, _write_parquet), strict=True))
    if (suffix := path.suffix.lower()) not in writers:
        raise InputError(f"The format of {path} is unknown. End its name in {', '.join(writers)}.")
    if suffix == ".parquet":
        host.require("pyarrow.parquet", "Parquet", host.install_extra("runtime-cpu", "runtime-gpu"))
    return writers[suffix]


def _write_jsonl(path: Path, rows: Iterable[Row], model: ModelSpec, work: Work) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def _write_csv(path: Path, rows: Iterable[Row], model: ModelSpec, work: Work) -> None:
    columns = _columns(model, work)
    with path.open("w", encoding="utf-8", newline="") as file:
        # All text is quoted, for spreadsheets that would split a name at a semicolon.
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["path", *map(_as_cell, columns.headings), "error", "error_kind"])
        for row in rows:
            has_answer = getattr(row, work.fields[0]) is not None
            cells = columns.cells(row) if has_answer else [""] * len(columns.headings)
            cells = [_as_cell(cell) if isinstance(cell, str) else cell for cell in cells]
            name = f"'{row.path}" if _NUMBER.fullmatch(row.path) else _as_cell(row.path)
            table.writerow([name, *cells, _as_cell(row.error or ""), row.error_kind or ""])


def _columns(model: ModelSpec, work: Work) -> _Columns:
    fields, shapes = work.fields, model.output_shapes
    if files := work.file_fields:
        return _Columns(files, lambda row: [getattr(row, name) or "" for name in files])
    if "outputs" in fields:
        return _Columns(
            [f"{name}_{n}" for name, shape in shapes.items() for n in range(math.prod(shape))],
            lambda row: [
                value for name in shapes for value in np.ravel(row.outputs[name]).tolist()
            ],
        )
    if "values" in fields:
        return _Columns(_named(model, "value"), lambda row: row.values)
    if work.top_k is None:
        scores = _Columns(_named(model, "probability"), lambda row: row.probabilities)
    else:
        ranks = range(1, min(work.top_k, len(model.classes.names)) + 1)
        scores = _Columns(
            [f"{x}_{n}" for n in ranks for x in ("index", "label", "probability")], _ranked_cells
        )
    if "positives" not in fields:
        return scores
    return _Columns(
        ["positives", *scores.headings], lambda row: ["; ".join(row.positives), *scores.cells(row)]
    )


def _ranked_cells(row: Any) -> list[Any]:
    classes = zip(row.indices, row.labels, row.probabilities, strict=True)
    return [cell for each in classes for cell in each]


def _named(model: ModelSpec, word: str) -> list[str]:
    """A heading for each value: its name, if the names can tell the columns apart."""
    names = model.classes.names
    if not model.classes.are_numbered and len(set(names) - _OWN_HEADINGS) == len(names):
        return list(names)
    return [f"{word}_{n}" for n in range(len(names) or value_count(model.output_shapes))]


def _as_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running it. Drop one to get the text back."""
    return f"'{text}" if _FORMULA.match(text) else text


def _write_parquet(path: Path, rows: Iterable[Row], model: ModelSpec, work: Work) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    def nested(depth: int) -> Any:
        return pa.list_(nested(depth - 1)) if depth else pa.float32()

    types = {
        "indices": pa.list_(pa.int32()),
        **dict.fromkeys(("labels", "positives"), pa.list_(pa.string())),
        **dict.fromkeys(("probabilities", "values", "shares"), nested(1)),
        "outputs": pa.struct({name: nested(len(x)) for name, x in model.output_shapes.items()}),
    }
    names = ["path", *work.fields, "error", "error_kind"]
    schema = pa.schema((name, types.get(name, pa.string())) for name in names)
    width = 1 if work.file_fields else work.top_k or value_count(model.output_shapes)
    per_group = max(1, min(_ROWS_PER_GROUP, _VALUES_PER_GROUP // width))
    with path.open("wb") as file, ParquetWriter(file, schema) as table:
        for group in batched(map(msgspec.structs.asdict, rows), per_group):
            table.write_table(pa.Table.from_pylist(group, schema))

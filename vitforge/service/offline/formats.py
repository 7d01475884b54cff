"""Write rows as JSONL, CSV or Parquet."""

import csv
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from vitforge import host
from vitforge.data.loading import batched
from vitforge.errors import InputError
from vitforge.service.offline.rows import Row

# Takes the file, the rows, and how many classes a row has.
Writer = Callable[[Path, Iterable[Row], int], None]

_ROW_GROUP = 16384
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n']")
# Names such as 0012, 1e5 and 3-4, which a spreadsheet would turn into numbers and dates.
_NUMBER = re.compile(r"[\d\s.,:/%eE+-]+")


def writer_for(path: Path) -> Writer:
    writers = {".jsonl": _write_jsonl, ".csv": _write_csv, ".parquet": _write_parquet}
    if (suffix := path.suffix.lower()) not in writers:
        raise InputError(f"The format of {path} is unknown. End its name in {', '.join(writers)}.")
    if suffix == ".parquet":
        host.require("pyarrow.parquet", "Parquet", host.install_extra("runtime-cpu", "runtime-gpu"))
    return writers[suffix]


def _write_jsonl(path: Path, rows: Iterable[Row], _: int) -> None:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in rows)


def _write_csv(path: Path, rows: Iterable[Row], top_k: int) -> None:
    ranked = [f"{x}_{n}" for n in range(1, top_k + 1) for x in ("index", "label", "probability")]
    with path.open("w", encoding="utf-8", newline="") as file:
        # All text is quoted, for spreadsheets that would split a name at a semicolon.
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["path", *ranked, "error", "error_kind"])
        for row in rows:
            labels = map(_as_cell, row.labels or ())
            classes = zip(row.indices or (), labels, row.probabilities or (), strict=True)
            cells = [cell for each in classes for cell in each] or [""] * len(ranked)
            name = f"'{row.path}" if _NUMBER.fullmatch(row.path) else _as_cell(row.path)
            table.writerow([name, *cells, _as_cell(row.error or ""), row.error_kind or ""])


def _as_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running it. Drop one to get the text back."""
    return f"'{text}" if _FORMULA.match(text) else text


def _write_parquet(path: Path, rows: Iterable[Row], _: int) -> None:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    types = [pa.string(), *map(pa.list_, (pa.int32(), pa.string(), pa.float32()))]
    schema = pa.schema(zip(Row.__struct_fields__, [*types, pa.string(), pa.string()], strict=True))
    with path.open("wb") as file, ParquetWriter(file, schema) as table:
        for group in batched(map(msgspec.structs.asdict, rows), _ROW_GROUP):
            table.write_table(pa.Table.from_pylist(group, schema))

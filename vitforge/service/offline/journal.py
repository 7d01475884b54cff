"""A job's progress, in an SQLite file beside its output.

Each image has one record, so it has one row however often it is listed, run or interrupted. The
output is written from here, and takes its name only when whole.
"""

import hashlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from vitforge.errors import InputError
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.listing import Listing
from vitforge.service.offline.migration import migrate
from vitforge.service.offline.refreshing import Earlier, look_again
from vitforge.service.offline.result_files import SCHEMA, ResultFiles
from vitforge.service.offline.rows import Result, Row, as_text

log = logging.getLogger(__name__)

# `answer` is an image's classes, or why it is bad, as of `version`. `fault` is why this run cannot
# vouch for that: the image was not read, or is stale. `listed` is its number in this run's listing,
# and `pending` is whether this run has still to classify it. `written` has the hashes that the
# output has had, and whether each got as far as taking the output's name.
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS job (model, top_k);
CREATE TABLE IF NOT EXISTS written (sha256 PRIMARY KEY, renamed);
CREATE TABLE IF NOT EXISTS inputs (
    id INTEGER PRIMARY KEY, identity UNIQUE, path, version,
    answer, error_kind, fault, listed, pending DEFAULT 0
);
{SCHEMA}
COMMIT;
"""
# An entry with no version keeps its answer for now, but is pending until its version is known.
_LIST = """
INSERT INTO inputs (identity, path, version, listed, pending) VALUES (?, ?, ?, ?, 1)
ON CONFLICT (identity) DO UPDATE SET
    path = excluded.path, listed = excluded.listed, fault = NULL,
    pending = answer IS NULL OR excluded.version IS NOT version OR NOT length(version),
    answer = CASE WHEN excluded.version IN (version, x'') THEN answer END
WHERE listed IS NULL
"""
# Rows with a fault have a `read` error if this run names them, and are otherwise `stale`.
_KIND = "CASE WHEN fault IS NULL THEN error_kind WHEN listed THEN 'read' ELSE 'stale' END"
_PAGE = 1000


class Journal:
    def __init__(self, db: sqlite3.Connection, output: Path) -> None:
        self._db, self._output = db, output
        was_written = db.execute("SELECT 1 FROM written WHERE renamed").fetchone()
        if was_written and not output.exists():  # deleting the output asks for a fresh start
            self._clear()

    def require_job(self, model: str, top_k: int | None) -> None:
        """`model` is a classifier's fingerprint."""
        if not self._db.execute("SELECT 1 FROM inputs WHERE answer IS NOT NULL").fetchone():
            self._clear()
            with self._db:
                self._db.execute("INSERT INTO job VALUES (?, ?)", (model, top_k))
        held_model, held_top_k = self._db.execute("SELECT model, top_k FROM job").fetchone()
        if (held_model, held_top_k) != (model, top_k):
            how = f"--top-k {held_top_k}" if held_top_k else "a run with no --top-k"
            how = "another model or precision" if held_model != model else how
            raise InputError(
                f"{self._output} has results from {how}, and the two must not mix. Name another "
                f"output, or delete it and {journal_path(self._output)} to start afresh."
            )

    def result_files(self, folder: Path, fields: list[str]) -> ResultFiles:
        return ResultFiles(self._db, folder, self._output, fields)

    def enlist(self, listing: Listing, files: ResultFiles | None = None) -> int:
        """Add this run's images to the earlier runs', and return how many are left to do.

        An image is done again if one of its `files` is missing.
        """
        with self._db as db:
            db.execute("UPDATE inputs SET listed = NULL, pending = 0")
            db.executemany(
                _LIST,
                (
                    (*map(os.fsencode, (entry.identity, entry.path, entry.version)), number)
                    for number, entry in listing.numbered()
                ),
            )
            db.execute("DELETE FROM inputs WHERE answer IS NULL AND listed IS NULL")
            self._refresh(listing)
            if files:
                files.start_below(listing)
                done = "listed IS NOT NULL AND NOT pending AND error_kind IS NULL"
                for id, identity in self._select("identity", done):
                    if not files.are_there(identity):
                        db.execute("UPDATE inputs SET pending = 1 WHERE id = ?", [id])
        return self._db.execute("SELECT count(*) FROM inputs WHERE pending").fetchone()[0]

    def pending(self, listing: Listing) -> Iterator[Entry]:
        return (listing.entry(number) for _, number in self._select("listed", "pending"))

    def record(self, results: Iterable[Result]) -> None:
        with self._db as db:
            for entry, row, _ in results:
                if row.error_kind == "read":
                    changes, values = "fault = ?", list[object]([row.error])
                else:
                    changes = "answer = ?, error_kind = ?, version = ?"
                    values = [msgspec.json.encode(row), row.error_kind, os.fsencode(entry.version)]
                query = f"UPDATE inputs SET pending = 0, {changes} WHERE identity = ?"
                db.execute(query, [*values, os.fsencode(entry.identity)])

    def counts(self) -> Counter[str | None]:
        """Rows by their kind of error."""
        return Counter(kind for (kind,) in self._db.execute(f"SELECT {_KIND} FROM inputs"))

    def write_output(self, write: Callable[[Path, Iterable[Row]], None]) -> None:
        output = self._output
        partial = output.with_name(f"{journal_path(output).name}.partial")
        try:
            write(partial, self._rows())
            with partial.open("ab") as file:
                os.fsync(file.fileno())
            with self._db as db:
                db.execute("INSERT OR IGNORE INTO written VALUES (?, 0)", [_sha256(partial)])
            self._keep_edits()
            os.replace(partial, output)
        finally:
            partial.unlink(missing_ok=True)
        with self._db as db:
            db.execute("UPDATE written SET renamed = 1")

    def _refresh(self, listing: Listing) -> None:
        """Settle the listed images that have not changed, and mark the unlisted ones that have."""
        doubtful = "answer IS NOT NULL AND (listed IS NULL OR (pending AND length(version)))"
        found = self._select("identity, path, version, listed", doubtful)
        images = (Earlier._make([id, *map(os.fsdecode, texts), n]) for id, *texts, n in found)
        for earlier, path, version in look_again(images, listing):
            if earlier.listed is None:
                fault = None
                if version is None:
                    fault = f"{as_text(path)} has gone since it was classified."
                elif version and version != earlier.version:
                    fault = f"{as_text(path)} has changed. Name it in a run to classify it again."
                query = "UPDATE inputs SET path = ?, fault = ? WHERE id = ?"
                self._db.execute(query, (os.fsencode(path), fault, earlier.id))
            elif version:
                change = "pending = 0" if version == earlier.version else "answer = NULL"
                self._db.execute(f"UPDATE inputs SET {change} WHERE id = ?", [earlier.id])

    def _select(self, columns: str, condition: str) -> Iterator[tuple[Any, ...]]:
        """The id and `columns`, a page at a time, so that the table may change meanwhile."""
        query = f"SELECT id, {columns} FROM inputs WHERE id > ? AND {condition} ORDER BY id"
        last = 0
        while page := self._db.execute(f"{query} LIMIT {_PAGE}", [last]).fetchall():
            last = page[-1][0]
            yield from page

    def _rows(self) -> Iterator[Row]:
        decoder = msgspec.json.Decoder(Row)
        query = f"SELECT path, answer, fault, {_KIND} FROM inputs ORDER BY id"
        for path, answer, fault, kind in self._db.execute(query):
            row = decoder.decode(answer) if answer else Row("")
            row.path, row.error_kind = as_text(os.fsdecode(path)), kind
            row.error = fault or row.error
            yield row

    def _keep_edits(self) -> None:
        if self._output.exists():
            found = _sha256(self._output)
            if not self._db.execute("SELECT 1 FROM written WHERE sha256 = ?", [found]).fetchone():
                kept = self._output.with_name(f"{self._output.name}.changed-{found[:8]}")
                os.replace(self._output, kept)
                log.warning("%s had been changed. That version is now %s.", self._output, kept)

    def _clear(self) -> None:
        with self._db as db:
            for table in ("job", "written", "inputs"):
                db.execute(f"DELETE FROM {table}")


def journal_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.progress")


def check_output(output: Path) -> None:
    path = journal_path(output)
    if output.is_dir() or (not path.exists() and output.exists() and output.stat().st_size):
        raise InputError(
            f"{output} exists, and no {path.name} shows it to be this job's, so it is left as it "
            "is. Name another output, or delete it."
        )


@contextmanager
def open_journal(output: Path) -> Iterator[Journal]:
    """Locked until the block ends, or the process does."""
    path = journal_path(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=1)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
            if tables and not {"job", "written"} <= tables:
                raise InputError(
                    f"{path} is not a job's progress, so it is left as it is. Name another output."
                )
            db.executescript(_SCHEMA)
            migrate(db)
            yield Journal(db, output)
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be used: {error}. If another job is writing {output}, wait for it; if "
            "its disk or TMPDIR is full, make room. Then run the command again to resume."
        ) from error


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()

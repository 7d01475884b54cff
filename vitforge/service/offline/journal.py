"""A job's progress, in an SQLite file beside its output.

Each image has one record, so it has one row however often it is listed, run or interrupted. The
output is written from here, and takes its name only when whole.
"""

import hashlib
import logging
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from vitforge.errors import InputError
from vitforge.service.offline.formats import Writer
from vitforge.service.offline.rows import Row
from vitforge.service.offline.storage import Entry

log = logging.getLogger(__name__)

# `settled` is 0 until an image has its classes or is known to be bad. `written` has the hashes
# that the output has had, and whether each got as far as taking the output's name.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS job (model, top_k);
CREATE TABLE IF NOT EXISTS written (sha256 PRIMARY KEY, renamed);
CREATE TABLE IF NOT EXISTS images (
    id INTEGER PRIMARY KEY, path UNIQUE, location UNIQUE, size, version,
    listed DEFAULT 1, settled DEFAULT 0, error_kind, row
);
COMMIT;
"""
# A file that cannot be seen just now has no version, and keeps the answer that it had.
_LIST = """
INSERT INTO images (path, location, size, version) VALUES (?, ?, ?, ?)
ON CONFLICT DO UPDATE SET
    location = excluded.location, size = excluded.size, listed = 1,
    settled = settled AND excluded.version IN (version, ''),
    version = coalesce(nullif(excluded.version, ''), version)
"""
_PAGE = 1000


class Journal:
    def __init__(self, db: sqlite3.Connection, output: Path) -> None:
        self._db, self._output = db, output
        was_written = db.execute("SELECT 1 FROM written WHERE renamed").fetchone()
        if was_written and not output.exists():  # deleting the output asks for a fresh start
            self._clear()

    def require_job(self, model: str, top_k: int) -> None:
        """`model` is a classifier's fingerprint."""
        if not self._db.execute("SELECT 1 FROM images WHERE row IS NOT NULL").fetchone():
            self._clear()
            with self._db:
                self._db.execute("INSERT INTO job VALUES (?, ?)", (model, top_k))
        held_model, held_top_k = self._db.execute("SELECT model, top_k FROM job").fetchone()
        if (held_model, held_top_k) != (model, top_k):
            how = "another model or precision" if held_model != model else f"--top-k {held_top_k}"
            raise InputError(
                f"{self._output} has results from {how}, and the two must not mix. Name another "
                f"output, or delete it and {journal_path(self._output)} to start afresh."
            )

    def enlist(self, entries: Iterable[Entry]) -> int:
        """Add this run's images to the earlier runs', and return how many are left to do."""
        with self._db as db:
            db.execute("UPDATE images SET listed = 0 WHERE NOT settled")
            db.executemany(_LIST, (entry.columns() for entry in entries))
            db.execute("DELETE FROM images WHERE NOT settled AND NOT listed")
        return self._db.execute("SELECT count(*) FROM images WHERE NOT settled").fetchone()[0]

    def pending(self) -> Iterator[Entry]:
        query = "SELECT id, path, location, size, version FROM images WHERE id > ? AND NOT settled"
        last = 0
        while page := self._db.execute(f"{query} ORDER BY id LIMIT {_PAGE}", [last]).fetchall():
            last = page[-1][0]
            yield from (Entry.from_columns(columns[1:]) for columns in page)

    def record(self, results: Iterable[tuple[Entry, Row]]) -> None:
        with self._db as db:
            db.executemany(
                "UPDATE images SET settled = ?, error_kind = ?, row = ? WHERE location = ?",
                (
                    (row.error_kind != "read", row.error_kind, msgspec.json.encode(row), location)
                    for entry, row in results
                    for location in [os.fsencode(entry.location)]
                ),
            )

    def counts(self) -> Counter[str | None]:
        """Rows by their kind of error."""
        query = "SELECT error_kind, count(*) FROM images GROUP BY error_kind"
        return Counter(dict(self._db.execute(query)))

    def write_output(self, write: Writer, classes_per_row: int) -> None:
        output, decoder = self._output, msgspec.json.Decoder(Row)
        partial = output.with_name(f"{journal_path(output).name}.partial")
        try:
            rows = self._db.execute("SELECT row FROM images ORDER BY id")
            write(partial, (decoder.decode(text) for (text,) in rows), classes_per_row)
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

    def _keep_edits(self) -> None:
        if self._output.exists():
            found = _sha256(self._output)
            if not self._db.execute("SELECT 1 FROM written WHERE sha256 = ?", [found]).fetchone():
                kept = self._output.with_name(f"{self._output.name}.changed-{found[:8]}")
                os.replace(self._output, kept)
                log.warning("%s had been changed. That version is now %s.", self._output, kept)

    def _clear(self) -> None:
        with self._db as db:
            for table in ("job", "written", "images"):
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
            db.executescript(_SCHEMA)
            yield Journal(db, output)
    except sqlite3.Error as error:
        raise InputError(
            f"{path} cannot be used: {error}. If another job is writing {output}, wait for it; if "
            "the disk is full, make room. Then run the command again to resume."
        ) from error


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()

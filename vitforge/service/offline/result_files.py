"""The folder of a job whose results are files, such as masks, and what each file is called."""

import itertools
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from vitforge.errors import InputError
from vitforge.host import is_url
from vitforge.service.answers import SUFFIXES
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.rows import Result, as_text
from vitforge.service.offline.urls import digest

# The rows' file, where the output that the user names is the folder.
INDEX = "index.jsonl"
# Names differ by more than case, so that the folder can be on, or be copied to, any disk.
SCHEMA = "CREATE TABLE IF NOT EXISTS names (identity PRIMARY KEY, stem, folded UNIQUE);"

_MAX_NAME_BYTES = 200
# What some disk refuses, a start that would hide a file, and an end like one of our own files'.
_UNSAFE = re.compile(r'[\x00-\x1f<>:"\\|?*]|^\.+|\.(?=(?:png|jpg|npz|jsonl|progress)$)', re.I)


class ResultFiles:
    """An image's files are named as it is, in the subfolders that it has below all of the inputs.

    Each image keeps its name in the journal, so that no other image takes it in a later run, and
    no file is replaced unless it was written for that same image.
    """

    def __init__(self, db: sqlite3.Connection, folder: Path, rows: Path, fields: list[str]) -> None:
        self._db, self._folder, self._base, self._fields = db, folder, rows.parent, fields
        self._depth = 0

    def start_below(self, entries: Iterable[Entry]) -> None:
        """Leave out of new names the folders that all of `entries` share."""
        shared: tuple[str, ...] | None = None
        for folders in (_place(entry).parent.parts for entry in entries):
            pairs = zip(folders, folders if shared is None else shared, strict=False)
            shared = tuple(a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))
        self._depth = len(shared or ())

    def are_there(self, identity: bytes) -> bool:
        stem = self._stem(identity)
        return stem is not None and all(self._path(stem, name).is_file() for name in self._fields)

    def save(self, result: Result) -> None:
        """Write the result's files, which appear only when whole, and name them in its row.

        Files that the image has from an earlier run, and that this one does not replace, are
        removed: they show another version of the image, or another model's answer.
        """
        stem = self._stem(os.fsencode(result.entry.identity))
        if result.row.error_kind == "read" or not (stem or result.files):
            return
        stem, partial = stem or self._new_stem(result.entry), self._folder / ".partial"
        for field in SUFFIXES:
            path = self._path(stem, field)
            if field not in result.files:
                path.unlink(missing_ok=True)
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(result.files[field])
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            setattr(result.row, field, as_text(path.relative_to(self._base).as_posix()))
        result.files.clear()

    def _path(self, stem: str, field: str) -> Path:
        return self._folder / (stem + SUFFIXES[field])

    def _stem(self, identity: bytes) -> str | None:
        found = self._db.execute("SELECT stem FROM names WHERE identity = ?", [identity]).fetchone()
        return os.fsdecode(found[0]) if found else None

    def _new_stem(self, entry: Entry) -> str:
        for stem in _stems(_place(entry).parts[self._depth :], entry.identity):
            if any(os.path.lexists(self._path(stem, field)) for field in SUFFIXES):
                continue
            values = list(map(os.fsencode, (entry.identity, stem, stem.casefold())))
            with self._db as db:  # before the file exists, or a kill would leave it with no owner
                if db.execute("INSERT OR IGNORE INTO names VALUES (?, ?, ?)", values).rowcount:
                    return stem
        raise AssertionError("there is always another name")


def check_folder(folder: Path, journal: Path) -> None:
    """Masks are named like their images, so they must never be written among someone's files."""
    if folder.is_file() or (not journal.exists() and folder.exists() and any(folder.iterdir())):
        raise InputError(
            f"{folder} exists, and no {journal.name} shows it to be this job's, so it is left as "
            "it is. Name a new or empty folder."
        )


def _place(entry: Entry) -> PurePosixPath:
    """Where the image is, with no secret and no `..`."""
    if is_url(entry.path):
        return PurePosixPath(entry.path.split("::")[0].partition("://")[2].partition("?")[0] or "_")
    return PurePosixPath(Path(os.path.abspath(entry.path)).as_posix())


def _stems(parts: tuple[str, ...], identity: str) -> Iterator[str]:
    """`photo`, then `photo_jpg`, and then that with a hash, for as long as each is taken."""

    def safe(*names: str) -> str:
        cut = (os.fsencode(name)[:_MAX_NAME_BYTES] for name in names)
        return "/".join(_UNSAFE.sub("_", os.fsdecode(name)) for name in cut)

    *folders, name = parts or ("_",)
    stem, suffix = os.path.splitext(name)
    yield safe(*folders, stem)
    yield (longer := safe(*folders, stem + suffix.replace(".", "_")))
    for attempt in itertools.count():
        yield f"{longer}-{digest(f'{attempt} {identity}')[:8]}"

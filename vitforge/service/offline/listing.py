"""Turn the user's files, folders, globs, list files and URLs into the images of a job."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vitforge.errors import InputError
from vitforge.host import is_url
from vitforge.redaction import redact
from vitforge.service.offline import lists
from vitforge.service.offline.entries import Disk, Entry
from vitforge.service.offline.storage import Storages, explain
from vitforge.service.offline.urls import WEB, Address, address_of, digest
from vitforge.service.offline.walking import WILDCARD, Pattern, walk_disk, walk_storage

Place = str | os.PathLike[str]

_COLUMNS = ", ".join(Entry._fields)
# A folder or glob has each image `once`. A list file has it as often as it names it.
_SCHEMA = f"""
CREATE TABLE found (source, rank, once, {_COLUMNS}, UNIQUE (source, rank), UNIQUE (source, once));
CREATE TABLE web (identity PRIMARY KEY, url) WITHOUT ROWID;
"""
_INSERT = f"INSERT OR IGNORE INTO found VALUES (?, ?, ?{', ?' * len(Entry._fields)})"


class Listing:
    """In the order given, each folder and glob sorted. Kept on disk, so of any size.

    Files in the folder `own` are the job's results, and are left out.
    """

    def __init__(
        self, paths: Sequence[Place], list_files: Sequence[Place] = (), own: Path | None = None
    ) -> None:
        self._own = (os.path.join(os.path.realpath(own), ""),) if own else ()
        texts = [os.fspath(path) for path in paths]
        # Only when alone: a shell's `photos/*` may bring in a README.txt.
        if len(texts) == 1 and texts[0].lower().endswith(lists.SUFFIXES) and not is_url(texts[0]):
            texts, list_files = [], [*texts, *list_files]
        if not texts and not list_files:
            raise InputError("There is nothing to classify. Name images or folders, or a --list.")
        self.has_urls, self._count = False, 0
        self.disk, self.storages = Disk(), Storages(only_listing=True)
        self._walked: list[Address] = []
        self._db = sqlite3.connect("")  # a temporary file, which has no name
        with _explained():
            self._db.executescript(_SCHEMA)
            for source, text in enumerate(texts):
                entries = self._in_storage(text) if is_url(text) else self._on_disk(text)
                self._add(source, text, ((_rank(e), os.fsencode(e.identity), e) for e in entries))
            for source, file in enumerate((os.fspath(x) for x in list_files), len(texts)):
                if is_url(file):
                    raise InputError(f"The list {redact(file)} is a URL. Download it first.")
                entries = (entry_of(name, self.disk) for name in lists.read_list(Path(file)))
                self._add(source, file, ((rank, None, e) for rank, e in enumerate(entries)))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        return (entry for _, entry in self.numbered())

    def numbered(self) -> Iterator[tuple[int, Entry]]:
        """Each entry, after the number by which `entry` finds it again."""
        with _explained():
            query = f"SELECT rowid, {_COLUMNS} FROM found ORDER BY source, rank"
            for columns in self._db.execute(query):
                yield columns[0], Entry.from_columns(columns[1:])

    def entry(self, number: int) -> Entry:
        with _explained():
            query = f"SELECT {_COLUMNS} FROM found WHERE rowid = ?"
            return Entry.from_columns(self._db.execute(query, [number]).fetchone())

    def within_walked(self, identity: str) -> Entry | None:
        """The entry for an identity that lies under one of this run's remote folders or globs."""
        for address in self._walked:
            if identity.startswith(address.identity(f"{address.path}/" if address.path else "")):
                return address.entry(identity.removeprefix(address.identity("")))
        return None

    def close(self) -> None:
        self._db.close()

    def _add(self, source: int, name: str, ranked: Iterable[tuple[Any, Any, Entry]]) -> None:
        before = self._count
        for rank, once, entry in ranked:
            if entry.identity.startswith(self._own):
                continue
            self.has_urls |= bool(entry.storage)
            columns = (self._told_apart(entry) if entry.storage == WEB else entry).columns()
            self._count += self._db.execute(_INSERT, (source, rank, once, *columns)).rowcount
        if self._count == before:
            raise InputError(f"{redact(name)} holds no images. Name some JPEG, PNG or WebP files.")

    def _told_apart(self, entry: Entry) -> Entry:
        """Two URLs of one run are two inputs, even if they differ only in their secrets."""
        url = digest(entry.location)
        self._db.execute("INSERT OR IGNORE INTO web VALUES (?, ?)", (entry.identity, url))
        first = self._db.execute("SELECT url FROM web WHERE identity = ?", [entry.identity])
        return entry if first.fetchone() == (url,) else entry._replace(identity=WEB + url)

    def _on_disk(self, text: str) -> Iterator[Entry]:
        if os.path.isfile(text):
            yield self.disk.entry(str(Path(text)))
            return
        is_glob = not os.path.isdir(text)
        pattern = Pattern(os.path.expanduser(text) if is_glob else text, is_glob)
        if not os.path.isdir(pattern.root or os.curdir) or (is_glob and not WILDCARD.search(text)):
            raise InputError(f"{text} does not exist. Name an image, or a folder of images.")
        for entry in walk_disk(self.disk, pattern):
            yield entry._replace(path=str(Path(entry.path)))

    def _in_storage(self, url: str) -> Iterator[Entry]:
        address = address_of(url)
        if not address.storage:
            yield from (
                e._replace(path=address.prefix + e.path) for e in self._on_disk(address.path)
            )
            return
        if address.storage == WEB:  # the web has no folders, and `?` starts a query
            yield address.entry(address.path)
            return
        try:
            with self.storages.open(address.storage) as storage:
                path = address.path
                is_glob = bool(WILDCARD.search(path)) and not storage.exists(path)
                details = None if is_glob else storage.info(path)
        except Exception as error:  # each storage's client has error classes of its own
            raise InputError(
                f"{redact(url)} cannot be listed: {explain(error, url)}. Check the URL and the "
                "storage's credentials."
            ) from None
        if details and details["type"] != "directory":
            yield address.entry(path, details)
        else:
            pattern = Pattern(path, is_glob)
            self._walked.append(address._replace(path=pattern.root.rstrip("/")))
            yield from walk_storage(storage, address, pattern)


def entry_of(name: str, disk: Disk) -> Entry:
    """One image, by its path or URL. No storage is asked about it."""
    if not is_url(name):
        return disk.entry(name)
    try:
        address = address_of(name)
    except InputError:  # one mistyped line is one row; a missing package still ends the job
        shown = redact(name)
        return Entry(shown, shown, shown, problem="it is not a URL that fsspec knows")
    entry = address.entry(address.path) if address.storage else disk.entry(address.path)
    return entry._replace(path=redact(name))


def _rank(entry: Entry) -> bytes:
    """With NUL for the separator, bytes sort as paths do: part by part."""
    return os.fsencode(entry.location if entry.storage else entry.path).replace(b"/", b"\0")


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        folder = os.environ.get("SQLITE_TMPDIR") or os.environ.get("TMPDIR") or "/var/tmp"
        raise InputError(
            f"The list of images cannot be kept in the temporary folder, {folder}: {error}. Make "
            "room there, or set TMPDIR to another folder."
        ) from error

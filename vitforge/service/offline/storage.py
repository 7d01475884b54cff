"""Where an image is, on a disk or behind an fsspec URL, and getting its bytes from there."""

import os
import re
import time
from typing import Any, NamedTuple

from vitforge.data.decoding import MAX_BYTES, Encoded, check_size, read_file
from vitforge.errors import InputError, ReadError, TooLargeError, UnavailableError

RETRY_SECONDS = (0.2, 1.0, 3.0)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class Entry(NamedTuple):
    """`path` is as the user wrote it, and `location` finds it from any working folder.

    `version` changes with the content, and is empty if the storage did not tell.
    """

    path: str
    location: str
    size: int | None = None
    version: str = ""

    def columns(self) -> tuple[Any, ...]:
        """For SQLite, whose text cannot hold every file's name."""
        return os.fsencode(self.path), os.fsencode(self.location), self.size, self.version

    @classmethod
    def from_columns(cls, columns: tuple[Any, ...]) -> "Entry":
        return cls(os.fsdecode(columns[0]), os.fsdecode(columns[1]), *columns[2:])


def is_url(text: str) -> bool:
    return re.match(r"(\w+::)*[A-Za-z][\w+.-]*://", text) is not None


def local_entry(path: str) -> Entry:
    # Not abspath: after a link, `..` leads elsewhere than it reads.
    location = os.path.realpath(path) if ".." in path.split(os.sep) else os.path.abspath(path)
    try:
        status = os.stat(path)
    except OSError:
        return Entry(path, location)  # reading it will give the reason
    return Entry(path, location, status.st_size, f"{status.st_size} {status.st_mtime_ns}")


def open_storage(url: str) -> tuple[Any, str]:
    """The file system, and the URL's path within it."""
    from fsspec.core import url_to_fs

    try:
        if url.startswith(("http://", "https://")):
            return url_to_fs(url.partition("//")[0] + "//")[0], url
        return url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        raise UnavailableError(f"{url} needs another package: {error}") from error
    except ValueError as error:
        raise InputError(f"{url} is not a URL that fsspec knows: {error}") from error


def fetch(entry: Entry) -> Encoded:
    """A temporary failure is retried. Whatever the storage raises is a ReadError."""
    for pause in RETRY_SECONDS:
        try:
            return _fetch_once(entry)
        except ReadError as error:
            if isinstance(error.__cause__, _LASTING):
                raise
        time.sleep(pause)
    return _fetch_once(entry)


def _fetch_once(entry: Entry) -> Encoded:
    if not is_url(entry.location):
        return read_file(entry.location, entry.path)
    try:
        check_size(entry.path, entry.size or 0)
        storage, path = open_storage(entry.location)
        end = MAX_BYTES + 1 if entry.size is None else None
        return Encoded(entry.path, storage.cat_file(path, end=end))
    except TooLargeError:
        raise
    except Exception as error:  # each storage's client has error classes of its own
        why = "it does not exist" if isinstance(error, FileNotFoundError) else repr(error)
        raise ReadError(f"{entry.path} cannot be read: {why}.") from error

"""One input of a job: what its row calls it, and where it really is."""

import os
import stat
from functools import lru_cache
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """`path` is as the user wrote it, less any secret. `identity` is the same for every way to
    name the image, from any working folder, and holds no secret either.

    `location` finds it within `storage`, a URL that is empty for the local disk. Those two may
    hold secrets, so they are never shown or saved. `version` changes with the content, and is
    empty if that is not known. `problem` is why it cannot be read, if listing has found that out.
    """

    path: str
    identity: str
    location: str
    storage: str = ""
    size: int | None = None
    version: str = ""
    problem: str = ""

    def columns(self) -> list[Any]:
        """For SQLite, whose text cannot hold every file's name."""
        return [os.fsencode(each) if isinstance(each, str) else each for each in self]

    @classmethod
    def from_columns(cls, columns: tuple[Any, ...]) -> "Entry":
        return cls._make(os.fsdecode(each) if isinstance(each, bytes) else each for each in columns)


class Disk:
    """Makes the entries of local files. It remembers where folders lead, so it lasts one run."""

    def __init__(self) -> None:
        self.real_folder = lru_cache(4096)(os.path.realpath)

    def entry(self, path: str) -> Entry:
        """A link to a file is an input of its own, since data sets are often made of them."""
        folder, name = os.path.split(path)
        location = os.path.join(self.real_folder(folder), name)
        try:
            status = os.stat(location)
        except OSError:
            return Entry(path, location, location)  # reading it will give the reason
        if not stat.S_ISREG(status.st_mode):  # reading a pipe might never end
            return Entry(path, location, location, problem="it is not a regular file")
        version = f"{status.st_size} {status.st_mtime_ns}"
        return Entry(path, location, location, "", status.st_size, version)

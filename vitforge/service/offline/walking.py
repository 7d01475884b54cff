"""Find the images under a folder or a glob, on a disk or in a storage.

A folder that cannot be listed becomes an entry that says so, and the walk goes on. The walks and
globs of Python and fsspec are not used, because they pass over such a folder in silence.
"""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from vitforge.data.folders import has_image_suffix, is_hidden
from vitforge.service.offline.entries import Disk, Entry
from vitforge.service.offline.storage import explain
from vitforge.service.offline.urls import Address

WILDCARD = re.compile(r"[*?[]")

# The parts of a glob that the next name may match, by their indices.
Steps = frozenset[int]


class Pattern:
    """A glob below the folder `root`. A folder that matches it brings in all that it holds."""

    def __init__(self, path: str, is_glob: bool) -> None:
        wildcard = WILDCARD.search(path) if is_glob else None
        cut = path.rfind("/", 0, wildcard.start()) + 1 if wildcard else len(path)
        self.root = path[:cut].rstrip("/") or path[:cut]
        parts = [part for part in path[cut:].split("/") if part not in ("", ".")]
        self._parts = [*parts, *["*"] * (bool(wildcard) and path.endswith("/")), "**"]
        self.start = self._skipping([0])

    def after(self, steps: Steps, name: str) -> Steps:
        """Empty if nothing at or under `name` can match."""
        return self._skipping(
            step + (part != "**")
            for step in steps
            for part in [self._parts[step]]
            if fnmatchcase(name, part) and (not is_hidden(name) or part[0] not in "*?[")
        )

    def takes_file(self, steps: Steps, relative: str) -> bool:
        for name in relative.split("/"):
            if name not in ("", "."):  # `tar -cf x.tar .` starts every name with `./`
                steps = self.after(steps, name)
        return len(self._parts) - 1 in steps and has_image_suffix(relative)

    def _skipping(self, steps: Iterable[int]) -> Steps:
        """`**` may match no folder at all."""
        found = set(steps)
        for step, part in enumerate(self._parts[:-1]):
            if part == "**" and step in found:
                found.add(step + 1)
        return frozenset(found)


def walk_disk(disk: Disk, pattern: Pattern) -> Iterator[Entry]:
    """Links to folders are followed last, so a folder goes by its own name and is walked once."""
    waiting, seen = deque([(pattern.root, pattern.start)]), set()
    while waiting:
        folder, steps = waiting.popleft()
        if (visit := (disk.real_folder(folder), steps)) in seen:
            continue
        seen.add(visit)
        links = []
        try:
            with os.scandir(folder or os.curdir) as children:
                for child in children:
                    if not (inside := pattern.after(steps, child.name)):
                        continue
                    path = os.path.join(folder, child.name)
                    if child.is_dir(follow_symlinks=False):
                        waiting.appendleft((path, inside))
                    elif child.is_symlink() and os.path.isdir(path):
                        links.append((path, inside))
                    elif child.is_symlink() and not os.path.exists(path):
                        problem = f"it is a link to {os.readlink(path)}, which cannot be found"
                        yield disk.entry(path)._replace(problem=problem)
                    elif pattern.takes_file(steps, child.name):
                        yield disk.entry(path)
        except OSError as error:
            problem = f"the folder cannot be listed ({error.strerror})"
            yield disk.entry(folder or os.curdir)._replace(problem=problem)
        waiting.extend(sorted(links))


def walk_storage(storage: Any, address: Address, pattern: Pattern) -> Iterator[Entry]:
    waiting = [(pattern.root, pattern.start)]
    while waiting:
        folder, steps = waiting.pop()
        try:
            for details in _contents(storage, folder):
                path = details["name"]
                relative = path.lstrip("/").removeprefix(folder.strip("/")).lstrip("/")
                is_link = details["type"] == "link"
                if is_link and pattern.after(steps, relative) and not has_image_suffix(path):
                    problem = "it is a link, which this storage does not follow. Name its target"
                    yield address.entry(path)._replace(problem=problem)
                elif details["type"] != "directory":
                    if pattern.takes_file(steps, relative):
                        yield address.entry(path, details)
                elif inside := pattern.after(steps, relative.rstrip("/")):
                    waiting.append((path.rstrip("/"), inside))
        except Exception as error:  # each storage's client has error classes of its own
            problem = f"the folder cannot be listed ({explain(error, address.storage)})"
            yield address.entry(folder)._replace(problem=problem)


def _contents(storage: Any, folder: str) -> Iterator[dict[str, Any]]:
    """A folder's files and folders, and deeper files where a folder cannot be listed by itself."""
    from fsspec.archive import AbstractArchiveFileSystem

    if isinstance(storage, AbstractArchiveFileSystem):
        # Listing each of its folders would go through the whole index every time.
        storage.info(folder)
        yield from _files_under(storage.dir_cache.values(), f"{folder}/" if folder else "")
        return
    for details in storage.ls(folder, detail=True):
        name = details["name"]
        if details["type"] != "directory" or name.strip("/") != folder.strip("/"):
            yield details
        elif name != folder:
            # Keys with `//` make a folder with no name, which fsspec would take for its parent.
            yield from _files_under(storage.find(folder, detail=True).values(), f"{folder}//")


def _files_under(index: Iterable[dict[str, Any]], prefix: str) -> Iterator[dict[str, Any]]:
    return (x for x in index if x["type"] != "directory" and x["name"].startswith(prefix))

"""Turn the user's files, folders, globs, list files and URLs into the images of a job."""

import glob
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vitforge.data.folders import has_image_suffix, is_hidden, walk_images
from vitforge.errors import InputError
from vitforge.service.offline import lists
from vitforge.service.offline.storage import Entry, is_url, local_entry, open_storage

Place = str | os.PathLike[str]

_GLOB = re.compile(r"[*?[]")
# Storages' names for a field that changes with an object's content, most reliable first.
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "last_modified", "modify")


class Listing:
    """In the order given, each folder and glob sorted. Kept on disk, so of any size."""

    def __init__(self, paths: Sequence[Place], list_files: Sequence[Place] = ()) -> None:
        texts = [os.fspath(path) for path in paths]
        # Only when alone: a shell's `photos/*` may bring in a README.txt.
        if len(texts) == 1 and texts[0].lower().endswith(lists.SUFFIXES) and not is_url(texts[0]):
            texts, list_files = [], [*texts, *list_files]
        if not texts and not list_files:
            raise InputError("There is nothing to classify. Name images or folders, or a --list.")
        self.has_urls, self._count = False, 0
        self._db = sqlite3.connect("")  # a temporary file
        self._db.execute(
            "CREATE TABLE found (source, rank, path, location, size, version, "
            "PRIMARY KEY (source, rank)) WITHOUT ROWID"
        )
        for source, text in enumerate(texts):
            entries = _in_storage(text) if is_url(text) else map(local_entry, _on_disk(text))
            # With NUL for the separator, bytes sort as paths do: part by part.
            self._add(
                source, text, ((os.fsencode(e.path).replace(b"/", b"\0"), e) for e in entries)
            )
        for source, file in enumerate(list_files, len(texts)):
            self._add(source, file, enumerate(lists.read_list(Path(file))))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Entry]:
        query = "SELECT path, location, size, version FROM found ORDER BY source, rank"
        return map(Entry.from_columns, self._db.execute(query))

    def close(self) -> None:
        self._db.close()

    def _add(self, source: int, name: Place, ranked: Iterable[tuple[Any, Entry]]) -> None:
        before = self._count
        for rank, entry in ranked:
            if is_url(entry.location) and not self.has_urls:
                open_storage(entry.location)  # a missing package should not become a million rows
                self.has_urls = True
            insert = "INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?, ?, ?)"
            self._count += self._db.execute(insert, (source, rank, *entry.columns())).rowcount
        if self._count == before:
            raise InputError(f"{name} holds no images. Name some JPEG, PNG or WebP files.")


def _on_disk(text: str) -> Iterator[str]:
    if os.path.isfile(text):
        yield str(Path(text))
    elif os.path.isdir(text):
        yield from map(str, walk_images(Path(text)))
    elif not _GLOB.search(text):
        raise InputError(f"{text} does not exist. Name an image, or a folder of images.")
    else:
        for match in map(Path, glob.iglob(os.path.expanduser(text), recursive=True)):
            if match.is_dir():
                yield from map(str, walk_images(match))
            elif has_image_suffix(match.name):
                yield str(match)


def _in_storage(url: str) -> Iterator[Entry]:
    storage, path = open_storage(url)
    if url.startswith(("http://", "https://")):  # the web has no folders, and `?` starts a query
        yield Entry(url, url)
        return
    # In `zip://inner::s3://outer`, it is the first path that varies.
    protocol, _, rest = url.partition("://")
    suffix = rest[rest.index("::") :] if "::" in rest else ""
    prefix = url[: url.rindex(path)] if path and not suffix and path in url else f"{protocol}://"

    def entry(details: dict[str, Any]) -> Entry:
        stamp = next((details[field] for field in _VERSION_FIELDS if field in details), "")
        name, size = prefix + details["name"] + suffix, details.get("size")
        return Entry(name, name, size, f"{size} {stamp}")

    try:
        is_glob = bool(_GLOB.search(path)) and not storage.exists(path)
        for found in storage.glob(path, detail=True).values() if is_glob else [storage.info(path)]:
            name = found["name"].rpartition("/")[2]
            if found["type"] == "directory":
                yield from map(entry, _walk_storage(storage, found["name"]))
            elif not is_glob or (has_image_suffix(name) and not is_hidden(name)):
                yield entry(found)
    except Exception as error:  # each storage's client has error classes of its own
        raise InputError(
            f"{url} cannot be listed: {error!r}. Check the URL and the storage's credentials."
        ) from error


def _walk_storage(storage: Any, folder: str) -> Iterator[dict[str, Any]]:
    # By default, fsspec passes over a folder that it fails to list.
    for _, folders, files in storage.walk(folder, detail=True, on_error="raise"):
        for name in list(filter(is_hidden, folders)):
            del folders[name]
        yield from (files[name] for name in files if has_image_suffix(name) and not is_hidden(name))

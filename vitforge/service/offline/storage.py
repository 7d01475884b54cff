"""Get an image's bytes, or its version, from a disk or an fsspec storage."""

import shutil
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vitforge import host
from vitforge.data.decoding import MAX_BYTES, Encoded, check_size, read_file
from vitforge.errors import ReadError, TooLargeError, UnavailableError
from vitforge.redaction import describe
from vitforge.service.offline.entries import Entry
from vitforge.service.offline.urls import WEB, version_of

RETRY_SECONDS = (0.2, 1.0, 3.0)
# Reads from object storage wait on the network, not on a core.
URL_READERS = 32
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_OPEN_ARCHIVES = 8


class Storages:
    """The file systems of one run. An archive is opened once, as that reads its whole index.

    `only_listing` spares unpacking a compressed tar, which is done to read its images.
    """

    def __init__(self, only_listing: bool = False) -> None:
        self._only_listing = only_listing
        self._archives: dict[str, tuple[Any, threading.RLock]] = {}
        self._opening = threading.Lock()

    @contextmanager
    def open(self, storage: str) -> Iterator[Any]:
        """An archive is one open file, so threads take turns with it."""
        with self._opening:
            if not (found := self._archives.get(storage)):
                system = _connect(storage)
                if not self._only_listing and _is_compressed_tar(system, storage):
                    system = _unpacked(system)
                found = system, threading.RLock()
                if not found[0].cachable:  # fsspec itself keeps the others
                    if len(self._archives) == _OPEN_ARCHIVES:
                        del self._archives[next(iter(self._archives))]
                    self._archives[storage] = found
        with found[1]:
            yield found[0]

    def fetch(self, entry: Entry) -> tuple[Encoded, str]:
        """The image and its version. A temporary failure is retried, and any is a ReadError."""
        if entry.problem:
            raise ReadError(f"{entry.path} cannot be read: {entry.problem}.")
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return self._read(entry)
            except (TooLargeError, UnavailableError):
                raise
            except Exception as error:  # each storage's client has error classes of its own
                cause = error.__cause__ if isinstance(error, ReadError) else error
                if isinstance(cause, _LASTING) or (pause := next(pauses, None)) is None:
                    if isinstance(error, ReadError):
                        raise
                    why = explain(error, f"{entry.storage} {entry.location}")
                    raise ReadError(f"{entry.path} cannot be read: {why}.") from None
            time.sleep(pause)

    def version(self, entry: Entry) -> str | None:
        """Of a URL's image as it is now: None if it is missing, and empty if that is not known."""
        try:
            with self.open(entry.storage) as storage:
                if entry.storage != WEB:
                    return version_of(storage.info(entry.location))
                from vitforge.service.offline import web

                return web.version(storage, entry.location)
        except FileNotFoundError:
            return None
        except Exception:  # reading it will give the reason
            return ""

    def _read(self, entry: Entry) -> tuple[Encoded, str]:
        if not entry.storage:
            return read_file(entry.location, entry.path), entry.version
        with self.open(entry.storage) as storage:
            if entry.storage == WEB:
                from vitforge.service.offline import web

                data, version = web.get(storage, entry.location)
            else:
                size, version = entry.size, entry.version
                if size is None:
                    details = storage.info(entry.location)
                    size, version = details.get("size"), version_of(details)
                check_size(entry.path, size or 0)
                data = storage.cat_file(entry.location, end=MAX_BYTES + 1 if size is None else None)
        return Encoded(entry.path, data), version


def explain(error: Exception, url: str) -> str:
    return "it does not exist" if isinstance(error, FileNotFoundError) else describe(error, url)


def _connect(storage: str) -> Any:
    from fsspec.config import conf
    from fsspec.core import url_to_fs

    # URLs are sent as given, also after a redirect, since requoting would break a signature.
    client = conf.get("http", {}).get("client_kwargs", {}) | {"requote_redirect_url": False}
    if storage == WEB:
        return url_to_fs(WEB, client_kwargs=client)[0]
    chained = {
        scheme: {"encoded": " " not in storage and storage.isascii(), "client_kwargs": client}
        for scheme in ("http", "https")
        if f"::{scheme}://" in storage
    }
    return url_to_fs(storage, use_listings_cache=False, **chained)[0]


def _is_compressed_tar(system: Any, storage: str) -> bool:
    from fsspec.utils import infer_compression

    return system.protocol == "tar" and infer_compression(storage) is not None


def _unpacked(tar: Any) -> Any:
    """Each step back in a compressed stream would decompress it again from its start."""
    try:
        plain = tempfile.TemporaryFile()  # noqa: SIM115
        tar.fo.seek(0)
        shutil.copyfileobj(tar.fo, plain)
        plain.seek(0)
    except OSError as error:
        if error.errno not in host.NO_ROOM:
            raise
        raise UnavailableError(
            f"A compressed tar is unpacked into {tempfile.gettempdir()}, which has no room for it. "
            "Make room there, or set TMPDIR to another folder."
        ) from error
    # fsspec guesses the compression from the name, and this file's own name is a number.
    plain.original = "unpacked.tar"  # type: ignore[attr-defined]
    weakref.finalize(unpacked := type(tar)(plain), plain.close)
    return unpacked

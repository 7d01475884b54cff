"""A folder at an fsspec URL. Its errors are BundleErrors that hold none of the URL's secrets."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vitforge.errors import BundleError, UnavailableError
from vitforge.redaction import describe, redact


class RemoteFolder:
    """`shown` is the URL without its secrets. Files are named from the folder, with `/`."""

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        self._url, self.shown = url, redact(url)
        self.is_web = re.match(r"https?://", url) is not None
        # A web address is sent as it was given, since quoting it again would break a signature.
        options = {"encoded": " " not in url and url.isascii()} if self.is_web else {}
        with self._explained("opened"):
            # A listing that fsspec remembered would hide a new version of the bundle.
            self._storage, root = url_to_fs(url, use_listings_cache=False, **options)
        root, mark, query = root.partition("?") if self.is_web else (root, "", "")
        self._root, self._query = root.rstrip("/"), mark + query

    def read(self, file: str) -> bytes | None:
        """None if there is no such file."""
        with self._explained("read"):
            try:
                return self._storage.cat_file(self._path(file))
            except FileNotFoundError:
                return None

    def has(self, file: str, size: int) -> bool:
        """A web server may not state a size, and then the file need only exist."""
        with self._explained("read"):
            try:
                return self._storage.info(self._path(file)).get("size") in (size, None)
            except FileNotFoundError:
                return False

    def files(self) -> list[str]:
        """Everything under the folder. If the URL names a file, that is listed as ``""``."""
        with self._explained("listed"):
            found = self._storage.find(self._root)
        # S3's console marks a folder with an empty object, whose name ends in a slash.
        return [x.removeprefix(self._root).lstrip("/") for x in found if not x.endswith("/")]

    def write(self, file: str, data: bytes) -> None:
        with self._explained("written"):
            # fsspec's asynchronous storages are the object stores, which have no folders to make.
            # Asked to make one, they would create a bucket whose name was only mistyped.
            if not self._storage.async_impl:
                self._storage.makedirs(self._path(file).rpartition("/")[0], exist_ok=True)
            self._storage.pipe_file(self._path(file), data)

    def delete(self, file: str) -> None:
        with self._explained("tidied"):
            self._storage.rm_file(self._path(file))

    def _path(self, file: str) -> str:
        return f"{self._root}/{file}{self._query}"

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        # `from None`: the client's own error quotes the URL, and a traceback would print it.
        try:
            yield
        except ImportError as error:
            raise UnavailableError(f"{self.shown} needs another package: {error}") from None
        except Exception as error:  # each storage's client has error classes of its own
            raise BundleError(
                f"{self.shown} cannot be {action}: {describe(error, self._url)}. "
                "Check the URL, the network and your credentials."
            ) from None

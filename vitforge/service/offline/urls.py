"""Split an fsspec URL into a storage and a path within it.

fsspec takes every `::` for a chain of file systems, but an object's key may hold one too.
"""

import hashlib
import inspect
import os
import re
from functools import cache
from typing import Any, NamedTuple

from vitforge.data.folders import has_image_suffix
from vitforge.errors import InputError, UnavailableError
from vitforge.host import is_url
from vitforge.redaction import describe, hide_password, redact
from vitforge.service.offline.entries import Entry

WEB = "http://"
# The parameters that change when a URL is signed again. The last are Azure's, beside its `sig`.
_SIGNING = r"x-(amz|goog)-.*|.*(signature|token)|sig|exp(ires)?|policy|key-pair-id|awsaccesskeyid"
_AZURE_SIGNING = r"|s[eprtv]|spr|sk(oid|tid|[estv])"
# Storages' names for a field that changes with an object's content, most reliable first.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "CRC", "blob_id"),
    *("mtime", "last_modified", "LastModified", "modify", "created"),
)


class Address(NamedTuple):
    """A path in `storage` is shown between `prefix` and `suffix`."""

    storage: str
    path: str
    prefix: str = ""
    suffix: str = ""

    def entry(self, path: str, details: dict[str, Any] | None = None) -> Entry:
        """Another path of the same storage, with what its listing says of it."""
        size, version = (details.get("size"), version_of(details)) if details else (None, "")
        shown = redact(self.prefix + path + self.suffix)
        return Entry(shown, self.identity(path), path, self.storage, size, version)

    def identity(self, path: str) -> str:
        if self.storage.endswith(WEB):
            return _web_identity(path)
        return f"{_storage_identity(self.storage)}\0{path}"


def address_of(url: str) -> Address:
    """A `file://` URL is a local path, with no storage."""
    wrappers, protocol, rest = re.fullmatch(r"((?:\w+::)*)(.*?)://(.*)", url, re.S).groups()  # type: ignore[union-attr]
    plain = f"{protocol}://{rest}"
    if protocol.lower() in ("http", "https"):
        return Address(WEB, plain, wrappers)
    try:
        kind, is_container = _file_system(protocol)
        inner, chain, outer = rest.partition("::") if is_container else (rest, "", "")
        path = kind._strip_protocol(f"{protocol}://{inner}")
    except ImportError as error:
        raise UnavailableError(f"{redact(url)} needs another package: {error}") from None
    except ValueError as error:
        why = describe(error, url)
        raise InputError(f"{redact(url)} is not a URL that fsspec knows: {why}.") from None
    if protocol in ("file", "local"):
        return Address("", path, f"{protocol}://")
    if chain:
        outer_path = outer.removeprefix("file://")
        real = outer if is_url(outer_path) or "::" in outer else os.path.realpath(outer_path)
        start = f"{wrappers}{protocol}://"
        return Address(f"{start}::{real}", path, start, chain + outer)
    prefix = url[: url.rindex(path)] if path and path in url else f"{wrappers}{protocol}://"
    return Address(f"{wrappers}{protocol}://{re.split('/|::', rest)[0]}", path, prefix)


def in_local_archive(identity: str) -> tuple[str, str] | None:
    """The archive, and a URL that finds the image from any working folder."""
    storage, _, path = identity.partition("\0")
    start, chain, archive = storage.rpartition("::")
    is_local = start.endswith("://") and os.path.isabs(archive)
    return (archive, start + path + chain + archive) if is_local else None


def version_of(details: dict[str, Any]) -> str:
    stamp = next((details[field] for field in _VERSION_FIELDS if field in details), None)
    return "" if stamp is None else f"{details.get('size')} {stamp}"


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@cache
def _file_system(protocol: str) -> tuple[Any, bool]:
    """Its class, and whether it reads from another file system, as that of an archive does."""
    from fsspec import get_filesystem_class

    kind = get_filesystem_class(protocol)
    return kind, bool({"fo", "target_protocol"} & set(inspect.signature(kind.__init__).parameters))


def _storage_identity(storage: str) -> str:
    start, chain, outer = storage.rpartition("::")
    is_web = outer.startswith(("http://", "https://"))
    return hide_password(start + chain) + (_web_identity(outer) if is_web else hide_password(outer))


def _web_identity(url: str) -> str:
    """The same for a URL that has been signed again. It is a hash, as any part may be secret."""
    base, _, query = hide_password(url).partition("#")[0].partition("?")
    pairs = [pair.partition("=")[::2] for pair in query.split("&")]
    names = {name.lower() for name, _ in pairs}
    # Otherwise a token may be all that says which image is meant.
    if has_image_suffix(base) or any(name.endswith("signature") for name in names):
        signing = _SIGNING + _AZURE_SIGNING * ("sig" in names)
        pairs = [pair for pair in pairs if not re.fullmatch(signing, pair[0].lower())]
    return WEB + digest(repr((base, [pair for pair in pairs if any(pair)])))

"""Get an image, or only its version, from an HTTP URL.

It uses fsspec's session, so fsspec's configuration applies. fsspec's own reads would requote the
URL, which breaks a signature, and would not tell which version they had read.
"""

import string
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from fsspec.asyn import sync
from yarl import URL

from vitforge.data.decoding import MAX_BYTES


def get(storage: Any, url: str) -> tuple[bytes, str]:
    """The bytes, which stop soon after MAX_BYTES, and their version."""
    return sync(storage.loop, _request, storage, "GET", url, True)


def version(storage: Any, url: str) -> str:
    try:
        return sync(storage.loop, _request, storage, "HEAD", url, False)[1]
    except OSError:  # a signature holds for one method only
        return sync(storage.loop, _request, storage, "GET", url, False)[1]


async def _request(storage: Any, method: str, url: str, with_body: bool) -> tuple[bytes, str]:
    session = await storage.set_session()
    async with session.request(method, _as_given(url), **storage.kwargs) as reply:
        if reply.status >= 300:
            kinds = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}
            raise kinds.get(reply.status, OSError)(f"the server answered {reply.status}")
        data = bytearray()
        while with_body and len(data) <= MAX_BYTES and (chunk := await reply.content.readany()):
            data += chunk
        return bytes(data), _version(reply.headers)


def _as_given(url: str) -> URL:
    """Only what cannot be sent, such as a space or an accent, is escaped."""
    parts, parsed = urlsplit(url), URL(url)
    target = quote(parts.path + f"?{parts.query}" * bool(parts.query), string.punctuation)
    login = "".join(parts.netloc.rpartition("@")[:2])
    return URL(f"{parsed.scheme}://{login}{parsed.host_port_subcomponent}{target}", encoded=True)


def _version(headers: Mapping[str, str]) -> str:
    modified = headers.get("Last-Modified")
    # A time is given in seconds, so an image from this very second may change again within it.
    stamp = headers.get("ETag") or (modified != headers.get("Date") and modified)
    return f"{headers.get('Content-Length')} {stamp}" if stamp else ""

"""Read a request's body, within the limits.

Bytes are charged as they arrive and after decompression. Charging Content-Length in advance would
let a few stalled uploads hold the whole budget.
"""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from vitforge.data.decoding import UNNAMED, Encoded
from vitforge.errors import InputError
from vitforge.service.online.admission import Refusal, Ticket

TRANSFER_SECONDS = 60
_CHUNK = 1 << 18
_GZIP_OR_DEFLATE = 32 + zlib.MAX_WBITS
# aiohttp reports a malformed body in all but the last of these ways.
_MALFORMED = (
    *(web.RequestPayloadError, HttpProcessingError, ValueError, AssertionError, RuntimeError),
    zlib.error,
)


async def read_body(request: web.Request, ticket: Ticket) -> bytes:
    with _uploading(request, ticket, ("identity", "gzip", "deflate")) as encoding:
        chunks = request.content.iter_any()
        return await _joined(
            chunks if encoding == "identity" else _inflated(chunks), request, ticket
        )


async def read_images(request: web.Request, ticket: Ticket) -> tuple[list[Encoded], str | None]:
    """The body as one image, or each part of a multipart one; and a form's `top_k`, if any."""
    if not request.content_type.startswith("multipart/"):
        return [Encoded(UNNAMED, await read_body(request, ticket))], None
    images: list[Encoded] = []
    top_k = None
    with _uploading(request, ticket, ("identity",)):
        parts = await request.multipart()
        while part := await parts.next():
            if not isinstance(part, BodyPartReader):
                raise InputError("Multipart bodies cannot be nested. Send one image a part.")
            is_top_k = top_k is None and (part.name, part.filename) == ("top_k", None)
            ticket.require_images_within_limit(len(images) + (not is_top_k))
            data = await _joined(_chunks_of(part), request, ticket)
            if is_top_k:
                top_k = data.decode(errors="replace")
            else:
                name = f"Image {len(images) + 1} ({part.filename or part.name})"
                images.append(Encoded(name, data))
    if not images:
        raise InputError("The form holds no image. Send one file a part.")
    return images, top_k


async def _chunks_of(part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        yield await part.read_chunk(_CHUNK)


async def _inflated(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Not left to aiohttp, which goes on inflating a refused body and stalls the event loop."""
    inflater = zlib.decompressobj(_GZIP_OR_DEFLATE)
    async for chunk in chunks:
        while piece := inflater.decompress(chunk, _CHUNK):
            yield piece
            chunk = inflater.unconsumed_tail
        if inflater.unused_data:
            raise ValueError("more follows its compressed stream")


async def _joined(chunks: AsyncIterator[bytes], request: web.Request, ticket: Ticket) -> bytes:
    held, size = [], 0
    async for chunk in chunks:
        size += len(chunk)
        ticket.require_body_within_limit(max(size, request.content.total_bytes))
        ticket.charge(len(chunk))
        held.append(chunk)
    return b"".join(held)


@contextmanager
def _uploading(request: web.Request, ticket: Ticket, encodings: tuple[str, ...]) -> Iterator[str]:
    """Yields the body's encoding, which is one of `encodings`."""
    if (encoding := request.headers.get("Content-Encoding", "identity").lower()) not in encodings:
        raise Refusal(415, f"This body's Content-Encoding must be {' or '.join(encodings)}.")
    ticket.require_body_within_limit(request.content_length or 0)
    ticket.require_room(request.content_length or 0)
    too_slow = Refusal(
        408, f"The body took over {TRANSFER_SECONDS} s to arrive. Send less at once."
    )
    timer = asyncio.get_running_loop().call_later(
        TRANSFER_SECONDS, request.content.set_exception, too_slow
    )
    try:
        yield encoding
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(
            f"The body cannot be read ({error}). Check its Content-Type and Content-Encoding."
        ) from error
    finally:
        timer.cancel()

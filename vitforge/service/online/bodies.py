"""Read a request's body, within the limits.

Bytes are charged as they arrive and after decompression. Charging Content-Length in advance would
let a few stalled uploads hold the whole budget.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError

from vitforge.data.decoding import UNNAMED, Encoded
from vitforge.errors import InputError
from vitforge.service.online.admission import Refusal, Ticket

TRANSFER_SECONDS = 60
_CHUNK = 1 << 18


async def read_body(request: web.Request, ticket: Ticket) -> bytes:
    with _uploading(request, ticket):
        return await _read_all(request.content.readany, request, ticket)


async def read_images(request: web.Request, ticket: Ticket) -> tuple[list[Encoded], str | None]:
    """The body as one image, or each part of a multipart one; and a form's `top_k`, if any."""
    if not request.content_type.startswith("multipart/"):
        return [Encoded(UNNAMED, await read_body(request, ticket))], None
    images: list[Encoded] = []
    top_k = None
    with _uploading(request, ticket):
        parts = await request.multipart()
        while part := await parts.next():
            if not isinstance(part, BodyPartReader):
                raise InputError("Multipart bodies cannot be nested. Send one image a part.")
            is_top_k = top_k is None and (part.name, part.filename) == ("top_k", None)
            ticket.require_images_within_limit(len(images) + (not is_top_k))
            data = await _read_all(partial(_next_chunk, part), request, ticket)
            if is_top_k:
                top_k = data.decode(errors="replace")
            else:
                name = f"Image {len(images) + 1} ({part.filename or part.name!s})"
                images.append(Encoded(name, data))
    if not images:
        raise InputError("The form holds no image. Send one file a part.")
    return images, top_k


async def _next_chunk(part: BodyPartReader) -> bytes:
    while not part.at_eof():  # an empty chunk alone does not mean the end
        if chunk := await part.read_chunk(_CHUNK):
            return chunk
    return b""


async def _read_all(
    read: Callable[[], Awaitable[bytes]], request: web.Request, ticket: Ticket
) -> bytes:
    chunks = []
    while chunk := await read():
        ticket.require_body_within_limit(request.content.total_bytes)
        ticket.charge(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


@contextmanager
def _uploading(request: web.Request, ticket: Ticket) -> Iterator[None]:
    ticket.require_body_within_limit(request.content_length or 0)
    ticket.require_room(request.content_length or 0)
    too_slow = Refusal(
        408, f"The body took over {TRANSFER_SECONDS} s to arrive. Send less at once."
    )
    timer = asyncio.get_running_loop().call_later(
        TRANSFER_SECONDS, request.content.set_exception, too_slow
    )
    try:
        yield
    except InputError:
        raise
    # aiohttp reports a malformed body in all of these ways.
    except (
        *(web.RequestPayloadError, HttpProcessingError),
        *(ValueError, AssertionError, RuntimeError),
    ) as error:
        raise InputError(
            f"The body cannot be read ({error}). Check its Content-Type and Content-Encoding."
        ) from error
    finally:
        timer.cancel()

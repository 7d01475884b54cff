"""Which requests the server takes on. Everything that one holds is charged to a shared budget."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from vitforge.bundle import ModelSpec
from vitforge.options import Limits
from vitforge.outputs import batch_limit

# A request's own objects and socket buffers, so that tiny ones are bounded too.
_OVERHEAD = 16 << 10


class Refusal(Exception):
    """An answer other than 200."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


def try_later(why: str) -> Refusal:
    return Refusal(503, why, {"Retry-After": "1"})


def image_bytes(model: ModelSpec) -> int:
    return model.input_dtype.itemsize * math.prod(model.input_shape(1))


def limits_for(
    models: Iterable[ModelSpec], given: dict[str, int], so_far: Limits | None = None
) -> Limits:
    """Raise the limits that the user did not set, until each model's full raw batch fits.

    Of very large outputs, such as segmentation logits, only `batch_limit` images' need to fit.
    They never fall below `so_far`, under which requests may already have been accepted.
    """
    usual = so_far or Limits()
    body, images, queued = usual.max_body_bytes, usual.max_images, usual.max_queued_bytes
    for model in models:
        images = max(images, model.max_batch)
        body = max(body, model.max_batch * image_bytes(model) + (1 << 20))
        replies = min(model.max_batch, batch_limit(model.output_shapes))
        queued = max(queued, 2 * (body + 4 * replies * sum(model.output_widths)))
    queued = max(queued, 2 * given.get("max_body_bytes", 0))
    return replace(Limits(body, usual.max_pixels, images, queued), **given)


class Budget:
    """Used from the event loop alone. `bytes` is 0 only when no request is under way."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.bytes, self.is_closed = limits, 0, False

    @contextmanager
    def admit(self) -> Iterator["Ticket"]:
        if self.is_closed:
            raise try_later("The server is shutting down. Send the request to another.")
        ticket = Ticket(self)
        try:
            ticket.charge(_OVERHEAD)
            yield ticket
        finally:
            self.bytes -= ticket.bytes


class Ticket:
    """One accepted request's share of the budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self.bytes = budget, 0

    def require_room(self, size: int) -> None:
        if self.bytes + size > (limit := self._budget.limits.max_queued_bytes):
            raise Refusal(
                413,
                f"The request and its reply need more than the server's whole queue, {limit:,} "
                "bytes. Send fewer images, or raise --max-queued-bytes.",
            )
        if self._budget.bytes + size > limit:
            raise try_later("The server's queue is full. Try again shortly.")

    def charge(self, size: int) -> None:
        self.require_room(size)
        self.bytes += size
        self._budget.bytes += size

    def require_body_within_limit(self, size: int) -> None:
        if size > (limit := self._budget.limits.max_body_bytes):
            raise Refusal(
                413,
                f"The body is over the limit of {limit:,} bytes. Send fewer or smaller images, or "
                "raise --max-body-bytes.",
            )

    def require_images_within_limit(self, count: int) -> None:
        if count > (limit := self._budget.limits.max_images):
            raise Refusal(
                413, f"A request may hold {limit:,} images. Send fewer, or raise --max-images."
            )

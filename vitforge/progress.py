"""Progress bars for long work. They go to stderr, and become a few log lines off a terminal."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)

SECONDS_PER_LINE = 30


def track(steps: Iterable[T], description: str, total: int) -> Iterator[T]:
    if not sys.stderr.isatty():
        log.info("%s", description)
        logged_at = time.monotonic()
        for done, step in enumerate(steps, 1):
            yield step
            if time.monotonic() - logged_at > SECONDS_PER_LINE:
                log.info("%s: %d of %d", description, done, total)
                logged_at = time.monotonic()
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(steps, total=total, description=description)


def printable(text: str) -> str:
    """A file or class name with its control characters spelt out, so that it stays one line."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)

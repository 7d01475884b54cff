"""Standard output and error that cannot change what a command does, or its exit status."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from vitforge.redaction import redact


class _Stream:
    """After its first failure, it discards what is written. A `harmless` failure is not raised."""

    def __init__(self, stream: TextIO, harmless: type[OSError]) -> None:
        self._stream, self._harmless, self.has_failed = stream, harmless, False

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            self.has_failed = True
            # Python flushes once more as it exits, and would exit with 120 if that failed too.
            with suppress(OSError):
                _discard(self._stream.fileno())
            if not isinstance(error, self._harmless):
                error.filename = "standard output"
                raise


class _ErrorStream(_Stream):
    """argparse and the storages' clients write here too, and may quote a URL."""

    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """A closed stream, or a reader that has gone, is ignored. A result that is cut short is not."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:
            # Otherwise the next file to be opened takes this number, and libraries print into it.
            _discard(descriptor)
    with ExitStack() as held:
        out, err = (
            stream or held.enter_context(open(os.devnull, "w", errors="replace"))
            for stream in (sys.stdout, sys.stderr)
        )
        held.enter_context(redirect_stdout(cast(TextIO, _Stream(out, BrokenPipeError))))
        held.enter_context(redirect_stderr(cast(TextIO, _ErrorStream(err, OSError))))
        yield


def reader_has_gone() -> bool:
    return getattr(sys.stdout, "has_failed", False)


def _discard(descriptor: int) -> None:
    if (null := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(null, descriptor)
        os.close(null)
    os.set_inheritable(descriptor, True)

"""Run functions in a process of their own, so that a crash or a hang there costs only that work.

The process is a new interpreter that imports only what it is asked to run. A fork would inherit
CUDA's state, which cannot be used there, and multiprocessing's spawn would run the user's script
again. Calls and replies are pickles on the process's standard input and output.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Protocol, TypeVar

from vitforge.errors import EngineError, InputError, VitforgeError

T = TypeVar("T")
log = logging.getLogger(__name__)

TIMEOUT_VARIABLE, TIMEOUT_SECONDS = "VITFORGE_GPU_TIMEOUT", 600
_EXIT_SECONDS = 10
# The process must find the same packages as this one, whatever has been done to sys.path.
_START = "import sys; sys.path[:] = sys.argv[1:]; from vitforge.worker import serve; serve()"


class Holder(Protocol):
    """Somewhere to make one object, and then call functions on it."""

    def make(self, function: Callable[..., object], *arguments: Any) -> None:
        """Keep the result of `function(*arguments)`."""

    def apply(self, function: Callable[..., T], *arguments: Any, seconds: float = 0) -> T:
        """Return `function(kept, *arguments)`. `seconds` is how long that is meant to take."""

    def close(self) -> None: ...


class InProcess:
    """A holder in this process, for work that needs no isolation."""

    def make(self, function: Callable[..., object], *arguments: Any) -> None:
        self._kept = function(*arguments)

    def apply(self, function: Callable[..., T], *arguments: Any, seconds: float = 0) -> T:
        return function(self._kept, *arguments)

    def close(self) -> None:
        self._kept = None


class Worker:
    """A holder in a child process. Use it from one thread.

    vitforge's own errors arrive as they were raised. Any other error, the death of the process, or
    a call that neither returns nor logs for TIMEOUT_SECONDS, becomes an EngineError.
    """

    def __init__(self) -> None:
        self._timeout = _timeout()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        _in_background(_receive, self._process.stdout, self._replies)
        self._relay = _in_background(_log_lines, self._process.stderr)

    def make(self, function: Callable[..., object], *arguments: Any) -> None:
        self._call((InProcess.make, function, *arguments), 0)

    def apply(self, function: Callable[..., T], *arguments: Any, seconds: float = 0) -> T:
        return self._call((InProcess.apply, function, *arguments), seconds)

    def close(self) -> None:
        """The process ends when its input does. The driver then frees all that it held."""
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        if self._wait() is None:
            self._process.kill()
            self._wait()

    def _call(self, request: tuple[Any, ...], seconds: float) -> Any:
        assert self._process.stdin
        limit = self._timeout + seconds
        try:
            with suppress(OSError):  # it has died, which its replies will show
                _send(self._process.stdin, request)
            while (reply := self._replies.get(timeout=limit)) and reply[0] == "log":
                _, name, level, message = reply
                logging.getLogger(name).log(level, "%s", message)
        except queue.Empty:
            self._process.kill()
            raise EngineError(
                f"its process gave no sign of life for {limit:g} s, and was stopped. If this "
                f"machine is only slow, set {TIMEOUT_VARIABLE} to more seconds"
            ) from None
        except BaseException:  # an interrupt must not wait for the call to finish
            self._process.kill()
            raise
        if reply is None:
            self._replies.put(None)  # for any later call
            raise EngineError(f"its process {_ending(self._wait())}")
        if reply[0] == "error":
            raise reply[1]
        return reply[1]

    def _wait(self) -> int | None:
        # A process that is stuck inside the driver outlives even SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
            self._relay.join(1)
        return self._process.returncode


def serve() -> None:
    """The child's side. It ends as soon as its parent has gone, even in the middle of a call."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and decides
    calls, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a library prints must not land among the replies
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def listen() -> None:
        _receive(calls, requests, bytes)
        sys.stdout.flush()
        os._exit(0)

    _in_background(listen)
    (logger := logging.getLogger("vitforge")).addHandler(sender := _Sender(replies))
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    holder = InProcess()
    while True:
        if request := requests.get():
            sender.send(_answer(holder, request))


def _answer(holder: InProcess, request: bytes) -> tuple[str, Any]:
    try:
        method, *arguments = pickle.loads(request)
        return "result", method(holder, *arguments)
    except VitforgeError as error:
        return "error", error
    except Exception as error:
        log.debug("%s", traceback.format_exc())
        return "error", EngineError(f"its process raised {error!r}")


class _Sender(logging.Handler):
    """Sends replies and log records. A record also shows that a long build is still alive."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream, self._turn, self._sent_at = stream, threading.Lock(), 0.0

    def emit(self, record: logging.LogRecord) -> None:
        # TensorRT logs many thousands of lines in a build, and one now and then is enough.
        if record.levelno > logging.DEBUG or time.monotonic() - self._sent_at > 0.1:
            self._sent_at = time.monotonic()
            self.send(("log", record.name, record.levelno, record.getMessage()))

    def send(self, message: tuple[Any, ...]) -> None:
        with self._turn:
            _send(self._stream, message)


def _send(stream: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    stream.write(len(data).to_bytes(8, "little"))
    stream.write(data)
    stream.flush()


def _receive(
    stream: IO[bytes],
    messages: "queue.SimpleQueue[Any]",
    decode: Callable[[bytes], Any] = pickle.loads,
) -> None:
    """Queue each whole message, and None once the stream has ended."""
    try:
        with stream:
            while size := int.from_bytes(stream.read(8), "little"):
                if len(data := stream.read(size)) == size:
                    messages.put(decode(data))
    finally:
        messages.put(None)


def _log_lines(stream: IO[bytes]) -> None:
    with stream:
        for line in stream:
            log.warning("%s", line.decode(errors="replace").rstrip())


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    (thread := threading.Thread(target=function, args=arguments, daemon=True)).start()
    return thread


def _ending(status: int | None) -> str:
    if status is None:
        return "stopped answering"
    if status >= 0:
        return f"ended with status {status}"
    cause = f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return cause + (", perhaps for lack of memory" if -status == signal.SIGKILL else "")


def _timeout() -> int:
    stated = os.environ.get(TIMEOUT_VARIABLE) or str(TIMEOUT_SECONDS)
    if not stated.isdecimal() or not 0 < int(stated) <= 1_000_000:
        raise InputError(
            f"{TIMEOUT_VARIABLE} is {stated!r}. Set it to whole seconds, from 1 to 1000000, or "
            "unset it."
        )
    return int(stated)

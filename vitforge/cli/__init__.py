"""The `vitforge` command."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vitforge import host
from vitforge.cli.arguments import make_parser
from vitforge.cli.status import Status
from vitforge.cli.streams import guarded_streams
from vitforge.errors import VitforgeError, WrongResultError
from vitforge.redaction import redact

log = logging.getLogger("vitforge")


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line: a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    with guarded_streams():
        options = vars(make_parser().parse_args(argv))
        log.addHandler(handler := _StderrHandler())
        log.setLevel(logging.INFO)
        try:
            return _run(options.pop("command"), options.pop("json"), options)
        finally:
            log.removeHandler(handler)


def _run(name: str, as_json: bool, options: dict[str, Any]) -> Status:
    from vitforge.cli import commands  # after parsing, so that --help loads nothing heavy

    host.turn_off_telemetry()
    try:
        status = getattr(commands, name.replace("-", "_"))(as_json, **options)
        sys.stdout.flush()
        return status
    except (VitforgeError, OSError) as error:
        log.error("error: %s", message := redact(_explain(error)))
        with suppress(OSError):  # the error has been logged, and its status stands
            if as_json:
                commands.print_json({"error": message})
            sys.stdout.flush()
        return Status.FAILED if isinstance(error, WrongResultError) else Status.BAD_INPUT
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return Status.INTERRUPTED


def _explain(error: Exception) -> str:
    if not isinstance(error, OSError) or error.errno not in host.NO_ROOM:
        return str(error)
    return (
        f"There is no room to write {error.filename or 'a file'}: {error.strerror}. Make room on "
        f"the output's disk and in the temporary folder, {os.environ.get('TMPDIR') or '/tmp'}, or "
        "set TMPDIR to another. Then run the command again."
    )

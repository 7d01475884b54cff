"""The `vitforge` command."""

import logging
import os
import sys
from collections.abc import Sequence

from vitforge.cli.arguments import make_parser
from vitforge.cli.status import Status
from vitforge.errors import VitforgeError, WrongResultError


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line: a progress bar swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(make_parser().parse_args(argv))
    from vitforge.cli import commands  # after parsing, so that --help loads nothing heavy

    command, as_json = (
        getattr(commands, options.pop("command").replace("-", "_")),
        options.pop("json"),
    )
    log, handler = logging.getLogger("vitforge"), _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return command(as_json, **options)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Status.DONE
    except (VitforgeError, OSError) as error:
        log.error("error: %s", error)
        if as_json:
            commands.print_json({"error": str(error)})
        return Status.FAILED if isinstance(error, WrongResultError) else Status.BAD_INPUT
    except KeyboardInterrupt:
        log.error("Interrupted.")
        return Status.INTERRUPTED
    finally:
        log.removeHandler(handler)

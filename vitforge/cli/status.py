"""Exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    INCONCLUSIVE = 3
    INTERRUPTED = 130
    # As a shell reports SIGPIPE: work was left undone, because nothing was reading its results.
    READER_GONE = 141


BY_VERDICT = {"pass": Status.DONE, "fail": Status.FAILED, "inconclusive": Status.INCONCLUSIVE}

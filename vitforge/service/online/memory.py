"""Give the memory of a closed model back to the operating system.

glibc keeps freed memory in the arena of the thread that allocated it. Each version of a model has
new threads, so left alone, the server grows at each reload until every arena is large.
"""

import ctypes
import gc
import platform
from collections.abc import Callable

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its mmap threshold as far as this by itself, and its trim threshold to twice this.
_SETTLED_MMAP_BYTES = 32 << 20


def close_and_release(close: Callable[[], None]) -> None:
    """It also collects reference cycles, which a busy server may otherwise keep for hours."""
    if platform.libc_ver()[0] != "glibc":
        close()
        gc.collect()
        return
    libc = ctypes.CDLL(None)
    # malloc_trim skips the free end of a thread's arena. Only free() returns that, and only when
    # it is over this threshold.
    libc.mallopt(_M_TRIM_THRESHOLD, 0)
    try:
        close()
        gc.collect()
        libc.malloc_trim(0)
    finally:
        # Left at 0, each request would fault its buffers in afresh. Setting either threshold also
        # stops glibc from raising them, so both go to where it would have taken them.
        libc.mallopt(_M_MMAP_THRESHOLD, _SETTLED_MMAP_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _SETTLED_MMAP_BYTES)

"""Give the memory of a closed model back to the operating system."""

import ctypes
import gc
import platform


def release_freed_memory() -> None:
    """A scheduler is a reference cycle, and an old one may wait hours for a full collection.

    glibc then keeps what was freed in the arena of the thread that allocated it. The next version
    has other threads, so without the trim the process grows by most of a model at each reload.
    """
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)

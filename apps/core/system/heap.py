"""Return freed memory to the operating system. glibc's `malloc` otherwise keeps it until the process exits."""

import ctypes
import gc

# Only glibc has it. The allocators of musl and macOS return large blocks by themselves.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def release_free_memory() -> None:
    """Collect reference cycles, and return the heap's free pages to the operating system.

    This takes some milliseconds, so call it after a large request or job, and not after every one.
    """
    gc.collect()
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))

"""Control garbage collection, and return freed memory to the operating system, which glibc's `malloc` would keep."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Only glibc has it. The allocators of musl and macOS return large blocks by themselves.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@contextmanager
def importing() -> Iterator[None]:
    """Exempt the modules that the block imports from garbage collection.

    Collections would take a fifth of a command's time. They also write to memory pages that forked children share.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_free_memory() -> None:
    """Collect reference cycles, and return the heap's free pages to the operating system.

    This takes some milliseconds, so call it after a large request or job, and not after every one.
    """
    gc.collect()
    if _malloc_trim is not None:
        _malloc_trim(ctypes.c_size_t(0))

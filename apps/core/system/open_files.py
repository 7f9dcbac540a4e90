"""The limit on open files (RLIMIT_NOFILE), which counts sockets too and is often only 1,024."""

import resource
from contextlib import suppress

# Not simply the hard limit: that can be a billion, and some programs loop over every possible descriptor.
_WANTED = 65536
# macOS reports no hard limit, but refuses a soft limit above `kern.maxfilesperproc`.
_FALLBACKS = (24576, 10240)


def get_limit() -> int:
    """Return how many files this process may have open."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _WANTED if soft == resource.RLIM_INFINITY else soft


def raise_limit() -> None:
    """Raise the soft limit as far as the hard limit allows, up to 65,536. Child processes inherit it.

    Descriptors can then be above 1,023, so code that may hold that many must use `poll` and not `select`.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_WANTED, *_FALLBACKS):
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if soft > get_limit():
                resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            return

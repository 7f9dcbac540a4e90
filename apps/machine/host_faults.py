"""Recognises errors that are caused by the host running out of a resource, and not by the site or the page.

Each one ends the attempt as an infrastructure failure, whichever request met it, since the page may be incomplete.
"""

import errno
import os
import re
import socket

from apps.core.failures import ErrorKind, Failure, JobFailed

OUT_OF_SOCKETS = "out_of_sockets"

OUT_OF_PROCESSES = Failure(
    ErrorKind.INFRASTRUCTURE,
    "out_of_processes",
    "The host could not start a process or thread. Its limit is usually the `pids.max` of its cgroup.",
)
OUT_OF_MEMORY = Failure(ErrorKind.INFRASTRUCTURE, "out_of_memory", "The host could not allocate memory.")
DISK_FULL = Failure(ErrorKind.INFRASTRUCTURE, "disk_full", "The host has no disk space left.")
OUT_OF_PORTS = Failure(ErrorKind.INFRASTRUCTURE, OUT_OF_SOCKETS, "The host has no free port for a new connection.")

INSUFFICIENT_RESOURCES = "ERR_INSUFFICIENT_RESOURCES"
"""Chromium's error for EMFILE and ENFILE, and also for a page that has too many requests in flight."""

# A browser connects to nothing but its gate, so a failed connection to its proxy is never the site's fault.
_NET_ERRORS = {
    INSUFFICIENT_RESOURCES: (OUT_OF_SOCKETS, "The browser ran out of file descriptors or another resource"),
    "ERR_PROXY_CONNECTION_FAILED": (OUT_OF_SOCKETS, "The browser could not open a connection to its gate"),
    "ERR_NO_BUFFER_SPACE": (OUT_OF_SOCKETS, "The host ran out of socket buffers"),
    "ERR_OUT_OF_MEMORY": (OUT_OF_MEMORY.code, "The browser could not allocate memory"),
    "ERR_FILE_NO_SPACE": (DISK_FULL.code, "The browser ran out of disk space"),
    "ERR_NETWORK_CHANGED": ("host_network_changed", "The host's network interfaces changed"),
    "ERR_NETWORK_IO_SUSPENDED": ("host_network_changed", "The host was suspended"),
}


def from_exception(error: BaseException | None) -> Failure | None:
    """Return the host fault that an exception in the worker shows, if it shows one."""
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        return OUT_OF_PROCESSES
    if isinstance(error, MemoryError):
        return OUT_OF_MEMORY
    if isinstance(error, socket.gaierror):  # its numbers are not errno values
        return OUT_OF_MEMORY if error.errno == socket.EAI_MEMORY else None
    if not isinstance(error, OSError):
        return None
    if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOBUFS):
        cause = f"{os.strerror(error.errno)} ({errno.errorcode[error.errno]})"
        return Failure(ErrorKind.INFRASTRUCTURE, OUT_OF_SOCKETS, f"The worker could not use a socket or file: {cause}.")
    by_errno = {errno.ENOMEM: OUT_OF_MEMORY, errno.ENOSPC: DISK_FULL, errno.EDQUOT: DISK_FULL}
    return by_errno.get(error.errno or 0)


def raise_if_host_fault(error: BaseException) -> None:
    """Raise JobFailed if the host is at fault, so that no caller blames the site or the job for the error."""
    if fault := from_exception(error):
        raise JobFailed(fault) from error


def from_net_error(url: str, error: str) -> Failure | None:
    """Return the host fault that Chromium's error for a request shows, if it shows one."""
    name = re.search(r"\bERR_\w+$", error)
    # A blob: URL gives some of the same errors when the page has filled its blob storage.
    if not name or name[0] not in _NET_ERRORS or not url.startswith(("http:", "https:", "ws:", "wss:")):
        return None
    code, cause = _NET_ERRORS[name[0]]
    return Failure(ErrorKind.INFRASTRUCTURE, code, f"{cause} while loading {url} ({name[0]}).")


def check_sockets() -> Failure | None:
    """Return a host fault if the worker cannot open a socket at this moment."""
    try:
        socket.socket().close()
    except OSError as error:
        return from_exception(error)
    return None

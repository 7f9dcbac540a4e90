"""Private files, file locks and PID files that stay consistent through a crash."""

import fcntl
import json
import os
import tempfile
from pathlib import Path
from typing import BinaryIO

from apps.core.system.processes import ProcessRef


def write_private(path: Path, content: bytes) -> None:
    """Atomically write a file that only its owner can read."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as temporary:
        temporary.write(content)
        temporary.flush()
        os.fsync(temporary)
    Path(temporary.name).replace(path)
    sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Call fsync on a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_private(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_CREAT | os.O_WRONLY | os.O_APPEND, 0o600), "ab")


def lock(path: Path, mode: int = fcntl.LOCK_EX) -> BinaryIO:
    """Wait for the lock. It is held until every process that has the file open has closed it or died."""
    file = open_private(path)
    try:
        fcntl.flock(file, mode)
    except BaseException:
        file.close()
        raise
    return file


def try_lock(path: Path) -> BinaryIO | None:
    try:
        return lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def write_pid_file(path: Path, pid: int) -> ProcessRef:
    process = ProcessRef.of(pid)
    write_private(path, json.dumps(process).encode())
    return process


def read_pid_file(path: Path) -> ProcessRef | None:
    """Return the process that the file names, if it is still running."""
    try:
        process = ProcessRef(*json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    return process if process.find() else None

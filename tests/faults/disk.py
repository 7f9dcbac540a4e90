"""A small filesystem of the test's own, which it may fill."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from apps.fleet.start_pacing import MIN_FREE_DISK


class CannotMount(Exception):
    pass


@contextlib.contextmanager
def small_disk(size=MIN_FREE_DISK * 3 // 2):
    with tempfile.TemporaryDirectory(prefix="ll-disk-", dir="/tmp") as folder:
        command = ["mount", "-t", "tmpfs", "-o", f"size={size},mode=0711", "tmpfs", folder]
        if (mounted := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise CannotMount(f"A full disk needs a tmpfs, and this user cannot mount one: {mounted.stderr.strip()}")
        try:
            yield Path(folder)
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def filled(disk):
    assert disk.is_mount(), "only the small disk is ever filled"
    with tempfile.TemporaryFile(dir=disk) as ballast:
        for _ in range(10):  # others write meanwhile
            with contextlib.suppress(OSError):
                os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, shutil.disk_usage(disk).free)
        yield

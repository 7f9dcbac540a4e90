"""Returning free memory to the operating system."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

# Each block that is kept stops `free` from shrinking the heap past it.
FRAGMENT_THE_HEAP = """
import psutil
from apps.core.system.heap import release_free_memory

blocks = [b"x" * 100_000 for _ in range(1000)]
kept = blocks[49::50]
del blocks
before = psutil.Process().memory_info().rss
release_free_memory()
print(before - psutil.Process().memory_info().rss)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has malloc_trim")
def test_free_pages_in_the_middle_of_the_heap_are_returned():
    released = subprocess.check_output([sys.executable, "-c", FRAGMENT_THE_HEAP], cwd=Path(__file__).parents[4])

    assert int(released) > 80_000_000

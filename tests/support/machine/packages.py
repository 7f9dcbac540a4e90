"""Programs that only the tests need. One that is missing is installed from Debian."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from apps.core.system import files
from apps.machine.browser_builds import install_packages


def find_or_install(name, package):
    """Return the path of the program `name`, or None if the machine lacks it and `package` could not be installed."""

    def find():
        return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")

    # Test processes run in parallel, and a program is on the PATH before its package is fully configured.
    with files.lock(Path(tempfile.gettempdir()) / f"loadline-test-packages-{os.geteuid()}.lock"):
        if not find():
            install_packages([package], package)
    return find()


def debian_program(name, package):
    """Return the path of the program `name`. Without it the test is skipped, or as root it fails."""
    if not (path := find_or_install(name, package)):
        give_up = pytest.skip if os.geteuid() else pytest.fail
        give_up(f"This test needs {name}. On Debian: apt-get install {package}")
    return Path(path)

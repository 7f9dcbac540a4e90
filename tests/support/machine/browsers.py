"""The two builds of Chromium, which read different switches: the headless shell and the full browser."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from apps.machine import browser_builds
from tests.support.machine import pipe_filter
from tests.support.machine.packages import debian_program, find_or_install

BUILDS = {"shell": "chromium-headless-shell", "full": "chromium"}
"""Debian's program and package for each build."""


def is_debian():
    return sys.platform == "linux" and platform.freedesktop_os_release().get("ID") == "debian"


def install_builds():
    """Install both builds on Debian, before any test runs: they share a folder, whose digest names the releases."""
    if is_debian():
        for name in BUILDS.values():
            find_or_install(name, name)


def kept_build(build):
    """Return the path of a copy of the build. Outside Debian, skip the test if the machine has no such build."""
    if is_debian():
        return browser_builds.store_build(debian_program(BUILDS[build], BUILDS[build])).path
    for path in filter(None, [browser_builds.find_browser(), *map(shutil.which, ("chromium", "google-chrome"))]):
        with suppress(browser_builds.BrowserMissing):
            if ("headless" in Path(path).name) == (build == "shell"):
                return browser_builds.store_build(browser_builds.resolve_browser(str(path), build)).path
    pytest.skip(f"This machine has no {build} build of Chromium.")


def setuid_helper(folder):
    """Unpack Debian's setuid sandbox helper into the folder. Installing it would change every other test's browser."""
    download = ["apt-get", "-q", "download", "chromium-sandbox"]
    if subprocess.run(download, cwd=folder, capture_output=True).returncode:
        subprocess.run(["apt-get", "-q", "update"])
        subprocess.run(download, cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "package"], check=True)
    return folder / "package/usr/lib/chromium/chrome-sandbox"


@contextmanager
def public_folder():
    """Yield a temporary folder that the browser's own user can enter, unlike pytest's tmp_path."""
    with tempfile.TemporaryDirectory(prefix="ll-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@contextmanager
def lacking(executable, *names):
    """Yield a wrapper script for the browser, which then seems to lack these CDP methods and events."""
    with public_folder() as folder:
        # The browser's own user may be unable to read the checkout or its virtual environment.
        python = shutil.which("python3", path=os.defpath) or sys.executable
        command = [python, shutil.copy(pipe_filter.__file__, folder), ",".join(names), str(executable)]
        wrapper = folder / "browser"
        wrapper.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && exec {shlex.quote(str(executable))} --version\n'
            f'exec {shlex.join(command)} "$@"\n'
        )
        for path in folder.iterdir():
            path.chmod(0o755)
        yield wrapper

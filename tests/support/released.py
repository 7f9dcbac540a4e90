"""Released versions of Loadline, each installed from the repository's history with its own pinned dependencies."""

import subprocess
import sys
import tempfile
from pathlib import Path

from apps.core.system import files
from tests.support.system import CHECKOUT

COMMITS = {"0.1.0": "93db2e2"}


def install(version):
    """Return the command that runs this version. The first call installs it under .venv, where it is kept."""
    home = CHECKOUT / ".venv" / "released" / version
    home.parent.mkdir(parents=True, exist_ok=True)
    with files.lock(home.parent / "lock"):
        if not (home / "installed").exists():
            with tempfile.TemporaryDirectory() as source:
                archive = Path(source) / "source.tar"
                _run("git", "-C", CHECKOUT, "archive", "--output", archive, COMMITS[version])
                _run("tar", "--extract", "--file", archive, "--directory", source)
                _run(sys.executable, "-m", "venv", "--clear", home)
                _run(home / "bin" / "pip", "install", "--constraint", Path(source) / "requirements.txt", source)
            (home / "installed").touch()
    return (str(home / "bin" / "loadline"),)


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} failed. This needs the full git history and PyPI.\n{done.stderr}"

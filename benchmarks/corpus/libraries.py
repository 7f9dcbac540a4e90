"""Install the libraries of the corpus on first use, and again when their versions change.

They go into the folder that CORPUS_LIBRARIES names, by default `build/corpus`.
"""

import os
import sys
from pathlib import Path

from benchmarks.support import installation
from tests.support.system import CHECKOUT

FOLDER = Path(os.environ.get("CORPUS_LIBRARIES") or CHECKOUT / "build/corpus").resolve()
NODE_MODULES = FOLDER / "node_modules"
VENV = FOLDER / "venv"
PYTHON = VENV / "bin/python"
_HERE = Path(__file__).parent


def install() -> None:
    installation.install_from_npm(_HERE / "package.json", FOLDER)
    installation.install(
        _HERE / "requirements.txt",
        FOLDER,
        [sys.executable, "-m", "venv", str(VENV)],
        [str(PYTHON), "-m", "pip", "install", "--quiet", "--requirement", "requirements.txt"],
    )

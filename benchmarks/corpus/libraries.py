"""Install the libraries of the corpus on first use, and again when their versions change.

They go into the folder that CORPUS_LIBRARIES names, by default `build/corpus`.
"""

import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from tests.support.system import CHECKOUT

FOLDER = Path(os.environ.get("CORPUS_LIBRARIES") or CHECKOUT / "build/corpus").resolve()
NODE_MODULES = FOLDER / "node_modules"
VENV = FOLDER / "venv"
PYTHON = VENV / "bin/python"
_HERE = Path(__file__).parent


def install() -> None:
    if not _is_installed("package.json"):
        if not shutil.which("npm"):
            raise SystemExit("The corpus needs npm to install its JavaScript libraries.")
        FOLDER.mkdir(parents=True, exist_ok=True)
        shutil.copy(_HERE / "package.json", FOLDER)
        _run("npm", "install", "--include=dev", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund")
        _mark_installed("package.json")
    if not _is_installed("requirements.txt"):
        _run(sys.executable, "-m", "venv", VENV)
        _run(PYTHON, "-m", "pip", "install", "--quiet", "--requirement", _HERE / "requirements.txt")
        _mark_installed("requirements.txt")


def import_module(name: str) -> ModuleType:
    """Import a package of the corpus's virtual environment. Loadline's own packages keep precedence."""
    packages = sysconfig.get_path("platlib", "venv", {"platbase": str(VENV)})
    if packages not in sys.path:
        sys.path.append(packages)
    return importlib.import_module(name)


def _is_installed(manifest: str) -> bool:
    copy = FOLDER / f"installed-{manifest}"
    return copy.exists() and copy.read_bytes() == (_HERE / manifest).read_bytes()


def _mark_installed(manifest: str) -> None:
    shutil.copy(_HERE / manifest, FOLDER / f"installed-{manifest}")


def _run(*command: str | Path) -> None:
    print(f"Running {' '.join(map(str, command))} in {FOLDER}.", file=sys.stderr)
    subprocess.run(command, cwd=FOLDER, stdout=sys.stderr, check=True)

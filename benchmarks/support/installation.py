"""Install the libraries that benchmarks' pages load, on first use and again when their versions change."""

import shutil
import subprocess
import sys
from pathlib import Path


def install_from_npm(manifest: Path, folder: Path) -> None:
    """Install the packages of a `package.json` into the `node_modules` of a folder."""
    if not shutil.which("npm") and not _is_installed(manifest, folder):
        raise SystemExit("This benchmark needs npm to install its JavaScript libraries.")
    options = ["--include=dev", "--ignore-scripts", "--no-package-lock", "--no-audit", "--no-fund"]
    install(manifest, folder, ["npm", "install", *options])


def install(manifest: Path, folder: Path, *commands: list[str]) -> None:
    """Copy the manifest into the folder and run the commands there, unless that has succeeded for this manifest."""
    if _is_installed(manifest, folder):
        return
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(manifest, folder)
    for command in commands:
        print(f"Running {' '.join(command)} in {folder}.", file=sys.stderr)
        subprocess.run(command, cwd=folder, stdout=sys.stderr, check=True)
    shutil.copy(manifest, folder / f"installed-{manifest.name}")


def _is_installed(manifest: Path, folder: Path) -> bool:
    copy = folder / f"installed-{manifest.name}"
    return copy.exists() and copy.read_bytes() == manifest.read_bytes()

"""Finds or installs a Chromium, and stores a copy of the exact build that a release names."""

import contextlib
import hashlib
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from apps.core.errors import Unavailable
from apps.core.system import executable_copies

logger = logging.getLogger(__name__)

_SHELLS = ("chromium-headless-shell", "chrome-headless-shell", "headless_shell")
_FULL_BROWSERS = ("chromium", "chromium-browser", "google-chrome-stable", "google-chrome")
_MAC_APPS = ("Chromium", "Google Chrome")
_WRAPPED_EXECUTABLES = {
    Path("/usr/bin/chromium-headless-shell"): Path("/usr/lib/chromium/chromium-headless-shell"),
    Path("/usr/bin/chromium"): Path("/usr/lib/chromium/chromium"),
    Path("/opt/google/chrome/google-chrome"): Path("/opt/google/chrome/chrome"),
}
_DEBIAN_PACKAGES = (
    "chromium-headless-shell",
    "fontconfig",
    "fonts-liberation",
    "fonts-noto-core",
    "fonts-noto-cjk",
    "fonts-noto-color-emoji",
)
_RUNS_CONFINED = re.compile(rb"^[^#\n]*(/snap/bin/chrom|\b(snap|flatpak) run )", re.MULTILINE)
_CONFINED_MESSAGE = (
    "starts a snap or a Flatpak. Loadline cannot use one: it has a private /tmp, where downloads would be lost, "
    "and no copy of it can be kept for a release."
)
_PLAYWRIGHT = (sys.executable, "-m", "playwright")


class BrowserMissing(Unavailable):
    pass


@dataclass(frozen=True)
class Build:
    path: Path
    version: str
    digest: str


def find_browser() -> Path:
    """Return the browser that LOADLINE_BROWSER names, or else the best one on this machine."""
    if setting := os.environ.get("LOADLINE_BROWSER"):
        return resolve_browser(setting, "LOADLINE_BROWSER")
    candidates = [_unwrap(candidate) for candidate in _list_candidates()]
    confined = [path for path in candidates if _is_confined(path)]
    for path in sorted(candidates, key=lambda path: not can_copy(path)):
        if path not in confined and is_runnable(path):  # a download may lack system libraries
            return path
    problem = f"{confined[0]} {_CONFINED_MESSAGE}" if confined else "No working Chromium was found."
    raise BrowserMissing(f"{problem} {_build_install_hint()}")


def resolve_browser(path: str, setting_name: str) -> Path:
    if not (executable := shutil.which(os.path.expanduser(path))):  # noqa: PTH111 (Path would drop a leading "./")
        raise BrowserMissing(f"{setting_name} is {path!r}, which is not an executable file.")
    if _is_confined(binary := _unwrap(Path(executable))):
        raise BrowserMissing(f"{setting_name} is {path!r}, which {_CONFINED_MESSAGE} {_build_install_hint()}")
    _read_version(binary)
    return binary


def can_copy(path: Path) -> bool:
    """Return true for a browser's own executable in its own folder, and false for a wrapper script or a snap."""
    return _get_build_folder(path) is not None


def build_wrapper_warning(path: Path) -> str:
    return (
        f"{path} is a wrapper script or a launcher, so Loadline cannot keep a copy of the browser. "
        f"When the browser is upgraded, this release is lost and cannot be rolled back to. {_build_install_hint()}"
    )


def get_install_signature() -> list[tuple[Path, int, int]]:
    """Return a value that changes when a browser is installed, upgraded or removed. It only calls `stat`."""
    setting = os.environ.get("LOADLINE_BROWSER")
    signature = []
    for path in [Path(shutil.which(setting) or setting).expanduser()] if setting else _list_candidates():
        with contextlib.suppress(OSError):
            stat = (binary := _unwrap(path)).stat()
            signature.append((binary, stat.st_size, stat.st_ctime_ns))
    return signature


def find_or_install_browser() -> Path:
    """Find a browser, and try to install one if there is none that can be copied."""
    if not os.environ.get("LOADLINE_BROWSER"):
        for install in (_download, _install_package):
            with contextlib.suppress(BrowserMissing):
                if can_copy(path := find_browser()):
                    return path
            install()
    return find_browser()


def store_build(path: Path) -> Build:
    """Identify a build, and store a copy that upgrades do not change. A build that cannot be copied runs in place."""
    path = _unwrap(path)
    version = _read_version(path)
    if folder := _get_build_folder(path):
        try:
            copy = executable_copies.ensure_copy(folder)
        except OSError as error:
            logger.warning("Could not copy the browser, so it runs in place and an upgrade can change it: %s", error)
        else:
            relative_path = path.relative_to(folder)
            # One folder can hold two builds: the full browser and the headless shell.
            digest = hashlib.sha256(os.fsencode(executable_copies.get_digest(copy) / relative_path)).hexdigest()
            return _record_build(Build(copy / relative_path, version, digest), original=path)
    else:
        logger.warning("%s", build_wrapper_warning(path))
    return _record_build(Build(path, version, _digest_in_place(path, version)))


def find_stored_build(digest: str) -> Path | None:
    """Return the path of the build with this digest, if this machine still has it."""
    if not (recorded := executable_copies.read_note(digest)):
        return None
    path = Path(json.loads(recorded))
    if recorded_copy := executable_copies.find_containing_copy(path):
        copy = executable_copies.find_copy(executable_copies.get_digest(recorded_copy))
        return path if copy and (path := copy / path.relative_to(recorded_copy)).exists() else None
    with contextlib.suppress(BrowserMissing):
        if _digest_in_place(path, _read_version(path)) == digest:
            return path
    return None


def find_original(executable: Path) -> Path | None:
    """Return the installed executable that a copy was made from, as long as it is still the same build."""
    copy = executable_copies.find_containing_copy(executable)
    recorded = executable_copies.read_note(f"original of {executable}")
    if copy and recorded and (folder := _get_build_folder(original := Path(json.loads(recorded)))):
        return original if executable_copies.is_unchanged(folder, copy) else None
    return None


def is_runnable(path: Path) -> bool:
    with contextlib.suppress(BrowserMissing):
        return bool(_read_version(path))
    return False


def _record_build(build: Build, original: Path | None = None) -> Build:
    try:
        executable_copies.write_note(build.digest, json.dumps(str(build.path)))
        if original and not executable_copies.find_containing_copy(original):
            executable_copies.write_note(f"original of {build.path}", json.dumps(str(original)))
    except OSError as error:
        root = executable_copies.get_root()
        raise Unavailable(f"Cannot record the browser's build in {root}: {error.strerror}.") from error
    return build


def _list_candidates() -> Iterator[Path]:
    yield from (Path(executable) for name in (*_SHELLS, *_FULL_BROWSERS) if (executable := shutil.which(name)))
    for applications in (Path("/Applications"), Path.home() / "Applications"):
        yield from (path for app in _MAC_APPS for path in applications.glob(f"{app}.app/Contents/MacOS/{app}"))
    downloads = Path(os.environ.get("PLAYWRIGHT_BROWSERS_PATH") or platformdirs.user_cache_path("ms-playwright"))
    complete = [marker.parent for marker in downloads.glob("chromium_headless_shell-*/INSTALLATION_COMPLETE")]
    for download in sorted(complete, key=lambda folder: int(folder.name.rpartition("-")[2]), reverse=True):
        yield from (path for name in _SHELLS for path in download.glob(f"*/{name}"))


def _unwrap(path: Path) -> Path:
    binary = _WRAPPED_EXECUTABLES.get(path.resolve(), path.resolve())
    # Otherwise keep the name as given: every snap is a symlink to one program, which dispatches on that name.
    return binary if _get_build_folder(binary) else path.absolute()


def _is_confined(path: Path) -> bool:
    """Return true if the path starts a snap or a Flatpak, directly or as Ubuntu's chromium-browser script does."""
    if path.resolve().name == "snap":
        return True
    try:
        with path.open("rb") as program:
            start = program.read(65536)
    except OSError:
        return False
    return start.startswith(b"#!") and bool(_RUNS_CONFINED.search(start))


def _build_install_hint() -> str:
    dependencies = "" if sys.platform == "darwin" else " --with-deps"
    return (
        f"Run `{' '.join(_PLAYWRIGHT)} install{dependencies} --only-shell chromium`, install Debian's "
        "chromium-headless-shell, or set LOADLINE_BROWSER to the executable in a Chrome or Chromium's own folder."
    )


def _get_build_folder(path: Path) -> Path | None:
    """Return the folder that holds this build and nothing else, if there is one."""
    if not path.is_file() or path.is_relative_to("/snap"):
        return None
    with path.open("rb") as program:
        if program.read(2) == b"#!":
            return None
    if path.match("*.app/Contents/MacOS/*"):
        return path.parents[2]
    return path.parent if (path.parent / "icudtl.dat").exists() else None


def _read_version(path: Path) -> str:
    try:
        result = subprocess.run(
            [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BrowserMissing(f"The browser {path} does not run: {error}") from error
    if version := re.search(r"\b\d+\.\d+\.\d+\.\d+\b", result.stdout):
        return version[0]
    output = (result.stderr.strip() or result.stdout.strip() or "nothing").splitlines()[0]
    raise BrowserMissing(f"{path} is not a working Chromium. Asked for its version, it said: {output}")


def _digest_in_place(path: Path, version: str) -> str:
    with path.open("rb") as program:
        return hashlib.file_digest(program, lambda: hashlib.sha256(version.encode())).hexdigest()


def _download() -> None:
    print("No suitable Chromium was found. Trying Playwright's download.", file=sys.stderr)
    # Playwright tries five times, and by default waits 30 s each time on a network that drops packets.
    environment = {"PLAYWRIGHT_DOWNLOAD_CONNECTION_TIMEOUT": "4000", **os.environ}
    _run_installer([*_PLAYWRIGHT, "install", "--only-shell", "chromium"], environment)


def _install_package() -> None:
    install_packages(_DEBIAN_PACKAGES, "chromium-headless-shell, with fonts")


def install_packages(packages: Sequence[str], description: str) -> None:
    """Install Debian packages. Do nothing unless apt is present and this user is root or has passwordless sudo."""
    sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-o", "DPkg::Lock::Timeout=120"]
    apt += ["-o", "Acquire::http::Timeout=15", "-o", "Acquire::Retries=1"]
    if not shutil.which("apt-get") or not shutil.which(apt[0]):
        return
    if subprocess.run([*apt, "--version"], capture_output=True).returncode == 0:
        print(f"Installing Debian's {description}.", file=sys.stderr)
        _run_installer([*apt, "update"])
        _run_installer([*apt, "install", "--yes", "--no-install-recommends", *packages])


def _run_installer(command: list[str], environment: dict[str, str] | None = None) -> None:
    result = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        lines = (result.stderr + result.stdout).splitlines()
        cause = next((line for line in lines if line.startswith(("E:", "Error:"))), f"status {result.returncode}")
        print(f"That failed: {cause}", file=sys.stderr)

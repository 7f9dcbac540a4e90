import asyncio
import contextlib
import dataclasses
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from django.conf import settings
from django.core.management.base import BaseCommand, CommandParser

from apps.browser.capture.screenshot_command import retry_capture
from apps.browser.chromium import required_methods
from apps.browser.chromium.launch import LAUNCH_S, Chromium, LaunchFailed
from apps.browser.chromium.playwright_driver import ping
from apps.browser.failures import BrowserError
from apps.core.errors import Refusal
from apps.core.failures import JobFailed
from apps.core.units import MB
from apps.fleet import start_pacing
from apps.jobspec.attempt import DeviceProfile
from apps.machine import browser_builds, fonts, sandbox
from apps.machine.resources import read_resources
from controlplane.config.data_folder import DataFolder

_MIN_MEMORY = 1024 * MB
_ADVISED_MEMORY = 2048 * MB
_ADVISED_PIDS = 1024
_BROWSER_ERRORS = (
    Refusal,
    required_methods.ProbeFailed,
    sandbox.SandboxRequired,
    LaunchFailed,
    BrowserError,
    JobFailed,
    TimeoutError,
)
_BROWSER_FIX = "Set LOADLINE_BROWSER to a working Chrome or Chromium, or unset it and `loadline up` installs one."


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    state: Literal["ok", "warning", "failed"]
    found: str
    fix: str = ""


class Command(BaseCommand):
    help = "Check that this machine can run Loadline. It starts a browser, and no database."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", dest="as_json", help="print one JSON document")

    def handle(self, *args: Any, as_json: bool, **options: Any) -> None:
        checks = [
            Check("python", "ok", f"{platform.python_version()} at {sys.executable}"),  # pip refuses an older one
            *_check_browser(),
            _check_fonts(),
            _check_memory(),
            _check_processes(),
            _check_disk(),
            _check_data_folder(),
        ]
        is_fit = all(check.state != "failed" for check in checks)
        if as_json:
            self.stdout.write(json.dumps({"ok": is_fit, "checks": list(map(dataclasses.asdict, checks))}, indent=2))
        else:
            for check in checks:
                self.stdout.write(f"{check.state:<9}{check.name:<13}{check.found}")
                if check.fix:
                    self.stdout.write(f"{'':<22}{check.fix}")
        if not is_fit:
            sys.exit(1)


def _check_browser() -> Iterator[Check]:
    try:
        sandbox.SandboxMode.from_environment()
    except Refusal as refusal:
        yield Check("sandbox", "failed", str(refusal), "Correct the value, or unset it.")
        return
    try:
        path = browser_builds.find_browser()
        build = browser_builds.store_build(path)
        if missing := asyncio.run(required_methods.find_missing(build.path)):
            yield Check("browser", "failed", required_methods.describe_missing(build.version, missing), _BROWSER_FIX)
            return
        chromium, has_driver = asyncio.run(_launch_and_screenshot(build.path))
    except _BROWSER_ERRORS as error:
        if isinstance(required := error.__cause__ or error, sandbox.SandboxRequired):
            found = f"LOADLINE_SANDBOX is required, so no browser runs. {required.problem.cause}"
            yield Check("sandbox", "failed", found, required.problem.fix)
            return
        found = str(error).partition("\n")[0] or "It started, and drew no page."
        yield Check("browser", "failed", found, _BROWSER_FIX)
        return
    found = f"{chromium.browser.version} at {path}"
    if browser_builds.can_copy(path):
        yield Check("browser", "ok", found)
    else:
        yield Check("browser", "warning", found, browser_builds.build_wrapper_warning(path))
    if not has_driver:
        fix = f"`{sys.executable} -m playwright --version` shows why. A slim image may lack libatomic1."
        yield Check(
            "playwright", "failed", "Its driver does not start, so no job with steps or selectors can run.", fix
        )
    if problem := chromium.sandbox.problem:
        yield Check("sandbox", "warning", f"It is off. {chromium.sandbox.consequence} {problem.cause}", problem.fix)
    else:
        yield Check("sandbox", "ok", "Pages run in the browser's sandbox.")


async def _launch_and_screenshot(executable: Path) -> tuple[Chromium, bool]:
    """Return the closed browser, and whether Playwright's driver started."""
    has_driver = False
    # Not in TMPDIR, which the browser's own user may be unable to enter.
    with tempfile.TemporaryDirectory(prefix="loadline-doctor-", dir="/tmp") as folder:
        chromium = await Chromium.launch(executable, Path(folder))
        try:
            async with asyncio.timeout(LAUNCH_S):
                page = await (await chromium.browser.new_context(DeviceProfile())).new_page()
                await retry_capture(lambda: page.session.send("Page.captureScreenshot"))
            with chromium.driver.in_use(), contextlib.suppress(JobFailed):
                has_driver = await ping(await chromium.driver.get())
        finally:
            await chromium.close()
    return chromium, has_driver


def _check_fonts() -> Check:
    if scripts := fonts.find_missing_scripts():
        return Check("fonts", "failed", fonts.describe_missing(scripts), fonts.build_install_hint(scripts))
    return Check("fonts", "ok", f"There is one for each of {', '.join(fonts.SAMPLES)}.")


def _check_memory() -> Check:
    host = read_resources()
    found = f"{host.memory_available_bytes // MB} MB available of {host.memory_bytes // MB}, with {host.cpus:g} CPUs"
    more = f"Give the machine or its container {_ADVISED_MEMORY // MB} MB or more."
    if host.memory_bytes < _MIN_MEMORY:
        return Check("memory", "failed", found, more)
    if start_pacing.memory_share(host) < settings.EMERGENCY_MEMORY:
        fix = f"Free some: no job starts with less than {settings.EMERGENCY_MEMORY:.0%} available."
        return Check("memory", "failed", found, fix)
    if host.memory_bytes < _ADVISED_MEMORY:
        return Check("memory", "warning", found, more)
    return Check("memory", "ok", found)


def _check_processes() -> Check:
    if (pids := read_resources().pids) is None:
        return Check("processes", "ok", "No cgroup limits processes and threads.")
    found = f"{pids.available} more processes and threads can start under a pids.max of {pids.limit}"
    raise_limit = "Raise Docker's --pids-limit, systemd's TasksMax or the kubelet's podPidsLimit"
    if pids.headroom < 1:
        return Check("processes", "failed", found, f"{raise_limit}: no job starts with fewer than {pids.reserve}.")
    if pids.limit < _ADVISED_PIDS:
        return Check("processes", "warning", found, f"{raise_limit} to {_ADVISED_PIDS} or more.")
    return Check("processes", "ok", found)


def _check_disk() -> Check:
    free, folder = min((shutil.disk_usage(_nearest_existing(path)).free, path) for path in settings.WATCHED_FOLDERS)
    found = f"{free // MB} MB free for {folder}"
    if free < start_pacing.MIN_FREE_DISK:
        fix = f"Free some: no job starts with less than {start_pacing.MIN_FREE_DISK // MB} MB."
        return Check("disk", "failed", found, fix)
    return Check("disk", "ok", found)


def _check_data_folder() -> Check:
    folder = DataFolder.current()
    fix = "Mend that, or set LOADLINE_DATA to a folder of this user's."
    nearest = _nearest_existing(folder.path)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Check("data folder", "failed", f"{nearest} is not a folder that this user can write to.", fix)
    if not (folder.path / "format").exists():
        return Check("data folder", "ok", f"{folder.path}, which the first start sets up")
    try:
        folder.create()
    except Refusal as refusal:
        return Check("data folder", "failed", str(refusal), fix)
    return Check("data folder", "ok", str(folder.path))


def _nearest_existing(path: Path) -> Path:
    """Return the path, or its closest ancestor that exists."""
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))  # noqa: PTH110 (Path may raise)

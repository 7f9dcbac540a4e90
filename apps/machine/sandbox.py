"""Starts a browser with Chromium's sandbox wherever that works, and decides what it may do where it does not."""

import logging
import os
import re
import shlex
import stat
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self, TypeVar

from apps.core.errors import Invalid
from apps.core.system import executable_copies
from apps.machine import browser_builds
from apps.machine.resources import read_text_or_empty

logger = logging.getLogger(__name__)

T = TypeVar("T")

UNAVAILABLE = "sandbox_unavailable"
"""The error code of a job that needed an unlisted destination in a browser without the sandbox."""

_PROC = Path("/proc")
_NEEDED_SYSCTLS = {
    "user.max_user_namespaces": 10000,
    "user.max_pid_namespaces": 10000,
    "user.max_net_namespaces": 10000,
    "kernel.unprivileged_userns_clone": 1,
}
_HELPER = "chrome-sandbox"
_HELPER_FOLDERS = (Path("/opt/google/chrome"), Path("/usr/lib/chromium"))
# The same source files also report a lack of memory or of processes, which is no reason to give up the sandbox.
_FAILURE = re.compile(
    r"No usable sandbox|The SUID sandbox helper binary|The setuid sandbox is not running as root|sys_chroot\("
    r"|(Failed to move to new namespace|credentials\.cc).*"
    r"(Operation not permitted|Permission denied|No space left on device)"
)


class SandboxMode(StrEnum):
    """The values of LOADLINE_SANDBOX. They differ only where the sandbox cannot start."""

    PREFERRED = "preferred"
    """The browser runs without it, and opens only submitted HTML and the destinations that a route lists."""
    REQUIRED = "required"
    """The browser does not run."""
    OFF = "off"
    """The browser runs without it, and opens any site."""

    @classmethod
    def from_environment(cls) -> Self:
        value = os.environ.get("LOADLINE_SANDBOX") or "preferred"
        try:
            return cls(value)
        except ValueError:
            raise Invalid(f"LOADLINE_SANDBOX is {value[:40]!r}. It must be preferred, required or off.") from None


class LaunchError(Exception):
    """The browser exited as it started. The message is for people, and `output` is all that the browser wrote."""

    def __init__(self, message: str, output: str) -> None:
        super().__init__(message)
        self.output = output


class SandboxRequired(Exception):
    """LOADLINE_SANDBOX is `required`, and the browser has no sandbox."""

    def __init__(self, problem: "SandboxProblem") -> None:
        super().__init__(f"LOADLINE_SANDBOX requires its sandbox. {problem.cause} {problem.fix}")
        self.problem = problem


@dataclass(frozen=True)
class SandboxProblem:
    """Why a browser has no sandbox, and how the operator gets it one."""

    cause: str
    fix: str


@dataclass(frozen=True)
class SandboxStatus:
    """Whether a running browser has the sandbox, and so which destinations its jobs may open."""

    mode: SandboxMode
    problem: SandboxProblem | None = None

    @property
    def is_on(self) -> bool:
        return self.problem is None

    @property
    def listed_only(self) -> bool:
        return not self.is_on and self.mode != SandboxMode.OFF

    @property
    def consequence(self) -> str:
        if self.listed_only:
            return (
                "Jobs can open only submitted HTML and the destinations that their route lists, "
                "unless you set LOADLINE_SANDBOX=off."
            )
        return "LOADLINE_SANDBOX=off lets jobs open any site without the sandbox."

    @property
    def note(self) -> str:
        """Return the consequence, the cause and the fix, or an empty string while the sandbox is on."""
        return f"{self.consequence} {self.problem.cause} {self.problem.fix}" if self.problem else ""


async def start(
    mode: SandboxMode, executable: Path, launch: Callable[[Path, bool], Awaitable[T]]
) -> tuple[T, SandboxProblem | None]:
    """Call `launch(executable, with_sandbox)` until a browser starts, trying without the sandbox last."""
    try:
        return await launch(executable, True), None
    except LaunchError as error:
        # With user namespaces but without these, the browser exits and does not say why.
        lacks_namespaces = "0" in (_read_sysctl("user.max_pid_namespaces"), _read_sysctl("user.max_net_namespaces"))
        if not (_FAILURE.search(error.output) or lacks_namespaces):
            raise
    for alternative in _iter_alternative_paths(executable):
        try:
            return await launch(alternative, True), None
        except LaunchError as error:
            logger.info("%s did not start with the sandbox either: %s", alternative, str(error))
    problem = _diagnose(executable)
    if mode == SandboxMode.REQUIRED:
        raise SandboxRequired(problem)
    return await launch(executable, False), problem


def get_status(mode: SandboxMode, problem: SandboxProblem | None, command_line: Sequence[str]) -> SandboxStatus:
    """Return a started browser's status. Its command line is checked because wrapper scripts often add --no-sandbox."""
    # Chromium rewrites its command line as one string.
    if problem is None and "--no-sandbox" in " ".join(command_line).split():
        problem = SandboxProblem(
            "The browser is a wrapper script that adds --no-sandbox.",
            "Remove that switch from the script, or set LOADLINE_BROWSER to the browser's own executable.",
        )
        if mode == SandboxMode.REQUIRED:
            raise SandboxRequired(problem)
    return SandboxStatus(mode, problem)


def _iter_alternative_paths(executable: Path) -> Iterator[Path]:
    """Yield other paths to the same build, at which the sandbox may start although it does not in the copy."""
    # An AppArmor profile names the installed path, and the installed folder may have a setuid helper.
    if original := browser_builds.find_original(executable):
        yield original
    # CHROME_DEVEL_SANDBOX would not do: Chromium ignores it if the folder has a helper of its own, even one that is
    # not setuid, and also if another user owns the executable. So the helper is linked into the folder.
    if (copy := executable_copies.find_containing_copy(executable)) and (helper := _find_setuid_helper()):
        try:
            yield executable_copies.make_symlink_variant(copy, _HELPER, helper) / executable.relative_to(copy)
        except OSError as error:
            logger.warning("Could not link the setuid sandbox helper %s into the browser's copy: %s", helper, error)


def _find_setuid_helper() -> Path | None:
    configured = [Path(setting).absolute()] if (setting := os.environ.get("CHROME_DEVEL_SANDBOX")) else []
    for path in (*configured, *(folder / _HELPER for folder in _HELPER_FOLDERS)):
        with suppress(OSError):
            if (info := path.stat()).st_uid == 0 and info.st_mode & stat.S_ISUID:
                return path
    return None


def _diagnose(executable: Path) -> SandboxProblem:
    for name, value in _NEEDED_SYSCTLS.items():
        if _read_sysctl(name) == "0":
            return SandboxProblem(
                f"The sandbox needs to create namespaces, and the sysctl {name} is 0.",
                f"To enable it, run `sudo sysctl {name}={value}`, add that to /etc/sysctl.d, and restart Loadline.",
            )
    # A container sees this sysctl too, but it applies only to processes that no AppArmor profile confines.
    is_restricted = _read_sysctl("kernel.apparmor_restrict_unprivileged_userns") == "1"
    if is_restricted and "(enforce)" not in read_text_or_empty(_PROC, "self/attr/current"):
        return SandboxProblem(
            "The sandbox needs user namespaces, and AppArmor allows them only to programs that have a profile.",
            f"To enable it, run this and restart Loadline: {_build_apparmor_command(executable)}",
        )
    return SandboxProblem(
        "The sandbox needs user namespaces, and the container or the kernel does not allow them.",
        "To enable it in Docker, start the container with `--security-opt seccomp=deploy/seccomp.json`. "
        "docs/deployment.md covers other platforms.",
    )


def _read_sysctl(name: str) -> str:
    return read_text_or_empty(_PROC, "sys", name.replace(".", "/"))


def _build_apparmor_command(executable: Path) -> str:
    """Return a shell command that installs an AppArmor profile for this browser, and for its later versions' copies."""

    def escaped(path: Path) -> str:
        return re.sub(r'[\\"*?\[\]{}^@]', r"\\\g<0>", str(path))

    copy = executable_copies.find_containing_copy(executable)
    paths = (
        f"{escaped(copy.parent.resolve())}/*/{escaped(executable.relative_to(copy))}" if copy else escaped(executable)
    )
    name = f"loadline-{os.geteuid()}-{re.sub(r'[^A-Za-z0-9]', '-', executable.name)}"
    profile = f'abi <abi/4.0>, profile {name} "{paths}" flags=(unconfined) {{ userns, }}'
    file = f"/etc/apparmor.d/{name}"
    return f"printf '%s\\n' {shlex.quote(profile)} | sudo tee {file} && sudo apparmor_parser -r {file}"

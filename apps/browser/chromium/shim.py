"""The program that Playwright launches: prepares the arguments and the profile, drops root, and execs the browser.

It is started without site packages, so it may import only the standard library.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

_FEATURE_FLAGS = ("--disable-features=", "--enable-features=")
_NICE = 5


def merge_feature_flags(arguments: list[str]) -> list[str]:
    """Merge repeated feature flags. Chromium reads only the last of each, which would drop Playwright's."""
    lists = {flag: [arg.removeprefix(flag) for arg in arguments if arg.startswith(flag)] for flag in _FEATURE_FLAGS}
    others = [argument for argument in arguments if not argument.startswith(_FEATURE_FLAGS)]
    return [*(flag + ",".join(features) for flag, features in lists.items() if features), *others]


def write_preferences(profile: str, preferences: str) -> None:
    Path(profile, "Default").mkdir(exist_ok=True)
    Path(profile, "Default", "Preferences").write_text(preferences)


def drop_privileges(uid: int, gid: int, profile: str) -> None:
    for folder, _, files in os.walk(profile, topdown=False):
        for path in (*(f"{folder}/{name}" for name in files), folder):
            os.lchown(path, uid, gid)
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)


def lower_priority() -> None:
    """Lower the browser's CPU priority, so that heartbeats and API responses come first on a saturated host."""
    os.nice(_NICE)
    # Where Linux shares the CPU by session, a process's own niceness counts only within its session.
    if os.getsid(0) == os.getpid():
        with contextlib.suppress(OSError):
            Path("/proc/self/autogroup").write_text(str(_NICE))


def main(arguments: list[str]) -> None:
    browser = os.environ.pop("SHIM_BROWSER")
    del os.environ["SHIM_PYTHON"]
    (profile,) = (argument.partition("=")[2] for argument in arguments if argument.startswith("--user-data-dir="))
    write_preferences(profile, os.environ.pop("SHIM_PREFERENCES"))
    lower_priority()
    if user := os.environ.pop("SHIM_USER", None):
        uid, gid = user.split(":")
        drop_privileges(int(uid), int(gid), profile)
    os.chdir(os.environ["HOME"])
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the browser would inherit that
    try:
        os.execv(browser, [browser, *merge_feature_flags(arguments)])
    except OSError as error:
        sys.exit(f"{browser} cannot be run by user {os.getuid()}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])

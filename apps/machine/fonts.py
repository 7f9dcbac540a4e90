"""Checks for and installs the fonts without which a browser draws some scripts as empty boxes."""

import contextlib
import subprocess
import sys

from apps.core.system import executable_copies
from apps.machine.browser_builds import install_packages

# A sample character for each script, and the Debian package that has it. The emoji is one that text fonts lack.
SAMPLES = {
    "Latin": ("é", "fonts-liberation"),
    "Arabic": ("ع", "fonts-noto-core"),
    "Hindi": ("ह", "fonts-noto-core"),
    "Thai": ("ท", "fonts-noto-core"),
    "Japanese": ("あ", "fonts-noto-cjk"),
    "Chinese": ("汉", "fonts-noto-cjk"),
    "Korean": ("한", "fonts-noto-cjk"),
    "emoji": ("🧠", "fonts-noto-color-emoji"),
}
_TRIED = "tried to install fonts"


def find_missing_scripts() -> list[str]:
    """Return the scripts for which fontconfig has no font. macOS comes with all of them."""
    if sys.platform == "darwin":
        return []
    return [name for name, (sample, _) in SAMPLES.items() if not _has_font_for(sample)]


def install_missing() -> str | None:
    """Install the missing fonts if permitted. Return a warning if some are still missing."""
    if not (scripts := find_missing_scripts()):
        return None
    # Try only once: without a network, it would delay every start.
    with contextlib.suppress(OSError):
        if not executable_copies.read_note(_TRIED):
            executable_copies.write_note(_TRIED, "yes")
            install_packages(_list_packages(scripts), "fonts")
    if not (scripts := find_missing_scripts()):
        return None
    return f"{describe_missing(scripts)} {build_install_hint(scripts)}"


def describe_missing(scripts: list[str]) -> str:
    return f"No font was found for {', '.join(scripts)}, so such text may be captured as empty boxes."


def build_install_hint(scripts: list[str]) -> str:
    return f"Install the Noto fonts; on Debian or Ubuntu: apt-get install {' '.join(_list_packages(scripts))}"


def _list_packages(scripts: list[str]) -> list[str]:
    return ["fontconfig", *dict.fromkeys(SAMPLES[name][1] for name in scripts)]


def _has_font_for(character: str) -> bool:
    try:
        result = subprocess.run(["fc-list", "--quiet", f":charset={ord(character):x}"], capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return result.returncode == 0

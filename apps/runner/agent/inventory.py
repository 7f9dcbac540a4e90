"""Track a host's browser releases and operating system, which a package manager can change while it runs."""

import hashlib
import logging
import os
import platform
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from django.db import transaction

from apps.core.events import event_log
from apps.fleet.models import Host
from apps.machine import browser_builds
from apps.policies import releases
from apps.policies.models import Release
from apps.runner.agent import browser_check

logger = logging.getLogger(__name__)

REFRESH_INTERVAL_S = 30
_DPKG_STATUS = Path("/var/lib/dpkg/status")


def get_os_image() -> str:
    if configured := os.environ.get("LOADLINE_OS_IMAGE", "").strip():
        return configured[:200]
    with suppress(OSError):
        patches = _get_patch_level(_DPKG_STATUS, _DPKG_STATUS.stat().st_mtime_ns if _DPKG_STATUS.exists() else None)
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {platform.machine()}, patch level {patches}"
    return platform.platform()


@lru_cache(maxsize=1)
def _get_patch_level(status: Path, changed_at: int | None) -> str:
    """Return a digest of what a browser depends on: the kernel and, on Debian systems, libraries and fonts."""
    status_text = status.read_text(errors="replace") if changed_at else ""
    packages = re.findall(r"^Package: ((?:lib|font)\S+)\n(?:.+\n)*?Version: (\S+)", status_text, re.MULTILINE)
    return hashlib.sha256(repr([platform.release(), sorted(packages)]).encode()).hexdigest()[:8]


def copy_installed_browser() -> browser_builds.Build | None:
    """Copy the installed browser and return its build, or None if there is none. Earlier copies still run."""
    with suppress(browser_builds.BrowserMissing):
        return browser_builds.store_build(browser_builds.find_browser())
    return None


def get_runnable_releases(known: Collection[Release] = ()) -> list[Release]:
    """Return the releases whose copies run on this host. A copy can lose a library that it needs.

    Releases in `known` are not tested again, so that a transient failure does not drop them.
    """
    paths = {release: browser_builds.find_stored_build(release.digest) for release in Release.objects.all()}
    return [
        release for release, path in paths.items() if path and (release in known or browser_builds.is_runnable(path))
    ]


@transaction.atomic
def update_host(host: Host, runnable: list[Release]) -> None:
    if set(runnable) != set(host.releases.all()):
        host.releases.set(runnable)
        names = sorted(release.name for release in runnable)
        event_log.record("host.releases_changed", host.name, wake=True, releases=names)
    if Host.objects.filter(pk=host.pk).exclude(os_image=(image := get_os_image())).update(os_image=image):
        event_log.record("host.os_image_changed", host.name, os_image=image)


class Inventory:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._seen = self._registered = browser_builds.get_install_signature()

    def refresh(self) -> None:
        before, self._seen = self._seen, browser_builds.get_install_signature()
        # Wait for two equal signatures, since a package manager replaces a browser's files one by one.
        if before == self._seen != self._registered:
            build = copy_installed_browser()
            if build and (problem := browser_check.find_reason_not_to_register(build)):
                logger.error("The installed browser is not a candidate. %s", problem)
            elif build:
                release = releases.register(build.version, build.digest, get_os_image())
                logger.warning("The installed browser is now the release %s, which is %s.", release, release.state)
            self._registered = self._seen
        update_host(self._host, get_runnable_releases(set(self._host.releases.all())))

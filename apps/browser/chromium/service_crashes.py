"""Notices the crash of a Chromium process that all pages share, such as the network service.

Chromium restarts these without an event. Their requests end as if the page had aborted them, and the page goes on.
"""

import contextlib
import time

import psutil

from apps.browser.cdp.connection import CdpSession
from apps.core.failures import ErrorKind, Failure
from apps.core.system.processes import ProcessRef
from apps.machine import host_faults

SERVICE_CRASHED = "browser_service_crashed"
LIST_INTERVAL_S = 1
GPU_STARTUP_S = 5
"""While a browser starts, its GPU process may exit to be replaced by one that renders in software."""

_NETWORK, _GPU = "network service", "GPU process"
_NAMES = {"network.mojom.NetworkService": _NETWORK, "storage.mojom.StorageService": "storage service", "GPU": _GPU}

RunningServices = dict[str, ProcessRef]


class ServiceTracker:
    def __init__(self, browser: CdpSession) -> None:
        self._browser = browser
        self._launched_at = self._listed_at = time.monotonic()
        self._running: RunningServices = {}

    async def list_running(self) -> RunningServices:
        """Return the services that run now, by name. The browser is asked only if the last list may be stale."""
        is_recent = time.monotonic() < self._listed_at + LIST_INTERVAL_S
        if not (is_recent and _NETWORK in self._running) or find_crash(self._running):
            self._running, self._listed_at = await self._list(), time.monotonic()
        return self._running

    async def _list(self) -> RunningServices:
        running = {}
        for process in (await self._browser.send("SystemInfo.getProcessInfo"))["processInfo"]:
            with contextlib.suppress(KeyError, psutil.NoSuchProcess):
                name, ref = _NAMES[process["type"]], ProcessRef.of(process["id"])
                if ref.status() and (name != _GPU or time.monotonic() > self._launched_at + GPU_STARTUP_S):
                    running[name] = ref
        return running


def find_crash(services: RunningServices) -> Failure | None:
    """Return a failure if one of the services has exited."""
    for name, process in services.items():
        if not process.status():
            message = f"The browser's {name} crashed or was killed, so the page may be incomplete."
            # Without a free file descriptor, no process's status can be read.
            return host_faults.check_sockets() or Failure(ErrorKind.INFRASTRUCTURE, SERVICE_CRASHED, message)
    return None


def network_service_exited(services: RunningServices) -> bool:
    """Return true if the network service has exited. The contexts that were open lose their cookies and proxy."""
    return _NETWORK in services and not services[_NETWORK].status()

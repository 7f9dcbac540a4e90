"""Register a host with the fleet when its agent starts, and clean up after the previous agent."""

import logging
import os
import socket
import time
from pathlib import Path

import psutil
from django.conf import settings
from django.db import transaction

from apps.core.errors import Unavailable
from apps.core.startup_retry import retry_until_available
from apps.core.storage import marker as storage_marker
from apps.core.system.processes import ProcessRef
from apps.fleet import encryption_keys, groups, hosts
from apps.fleet.hosts import HostOptions, MachineInfo
from apps.fleet.models import HEARTBEAT_TIMEOUT, Host
from apps.jobs.trials import reservations
from apps.machine import browser_builds, sandbox
from apps.machine.resources import read_resources
from apps.policies import releases
from apps.policies.models import Release, ReleaseState
from apps.runner.agent import browser_check, inventory, reconciliation
from apps.runner.djangoq import cluster
from apps.runner.djangoq.broker import NotifyBroker

logger = logging.getLogger(__name__)


def register_host(options: HostOptions) -> Host:
    sandbox.SandboxMode.from_environment()  # a wrong value stops the worker here, and not at each launch
    retry_until_available(lambda: _verify_keys_and_storage(options.name))
    build = _get_build_to_register()
    machine = _get_machine_id()
    host, previous = retry_until_available(lambda: _register_with_retry(options, machine))
    if previous and previous.machine != machine:
        previous = None  # its process ids mean nothing here
    return retry_until_available(lambda: _prepare_host(host, previous, build))


def _get_build_to_register() -> browser_builds.Build | None:
    """Return the installed browser's build, or None if the host must run on the copies that it already has."""
    build = inventory.copy_installed_browser()
    problem = retry_until_available(lambda: browser_check.find_reason_not_to_register(build)) if build else None
    if build and not problem:
        return build
    if retry_until_available(inventory.get_runnable_releases):
        if problem:
            logger.error("The installed browser is not a candidate. %s", problem)
        return None
    if problem:
        raise Unavailable(f"{problem} This machine has no other browser.")
    # There is no browser at all. This raises an error that says why.
    return browser_builds.store_build(browser_builds.find_browser())


def _verify_keys_and_storage(name: str) -> None:
    encryption_keys.require_compatible(name)
    storage_marker.verify(may_be_first=settings.ONE_MACHINE)


def _prepare_host(host: Host, previous: Host | None, build: browser_builds.Build | None) -> Host:
    _clean_up_after_previous_agent(host, previous)
    reservations.end_on_host(host, "host_stopped")
    NotifyBroker(list_key=host.queue).purge_queue()

    installed_release = releases.register(build.version, build.digest, host.os_image) if build else None
    host.releases.set(runnable := inventory.get_runnable_releases())
    if (default := Release.objects.default()) not in runnable:
        logger.warning(
            "This machine lacks the release %s. It runs only trial jobs and canaries until its browser is promoted.",
            default,
        )
    elif installed_release and installed_release.state == ReleaseState.CANDIDATE:
        logger.warning(
            "The installed browser, %s, is a candidate. Jobs stay on the release %s.", installed_release, default
        )
    return host


def _clean_up_after_previous_agent(host: Host, previous: Host | None) -> None:
    """Drain the groups that outlived the previous agent on this machine, and kill everything else that it left."""
    survivors = []
    for group in groups.open_on(host):
        groups.close_if_pending(group, "agent_restarted")
        group.refresh_from_db()  # a worker of the previous agent may have just started it
        if previous and group.processes and group.process_refs[0].find():
            groups.drain(group, "agent_restarted")
            survivors += group.process_refs
        else:
            reconciliation.clean_up_group(group, "agent_restarted", kill=previous is not None)
    reconciliation.clean_up_written_off(host, since=previous.joined_at if previous else None, kill=previous is not None)
    if previous:
        cluster.kill([ProcessRef(*recorded) for recorded in previous.processes], sparing=survivors)


def _register_with_retry(options: HostOptions, machine: str) -> tuple[Host, Host | None]:
    # After a reboot or in a new container, the last agent's heartbeat may be too recent to tell that it is gone.
    deadline = time.monotonic() + HEARTBEAT_TIMEOUT.total_seconds() + 1
    graphics = "hardware" if any(Path("/dev/dri").glob("renderD*")) else "software"
    description = MachineInfo(machine, read_resources(), graphics, inventory.get_os_image())
    while True:
        try:
            with transaction.atomic():
                registered = hosts.register(options, description, ProcessRef.of(os.getpid()))
                encryption_keys.register(options.name)
                return registered
        except hosts.HostNameInUse:
            if time.monotonic() > deadline:
                raise
            time.sleep(1)


def _get_machine_id() -> str:
    """Return an id of the pid namespace and boot, within which a pid and start time identify one process."""
    if psutil.LINUX:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    return socket.gethostname()

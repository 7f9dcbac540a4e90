"""The gate's DNS lookups and connections in a process that has reached a real limit."""

import subprocess
import sys

import psutil
import pytest

from tests.support.machine import cgroups
from tests.support.system import CHECKOUT

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="The limits are those of Linux")

SCRIPT = """
import asyncio, fcntl, resource, socket, struct, sys
from pathlib import Path
from apps.core.failures import JobFailed
from apps.egress.dialer import Dialer, system_resolver
from apps.egress.ip_ranges import parse_address
from apps.egress.url_parsing import Target

async def look_up(dialer):
    await dialer.get_addresses(Target("site.test", 80))

async def connect(dialer, port, *addresses):
    return await dialer.connect(Target("site.test", port), list(map(parse_address, addresses)))

def listen_in_own_network():
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
    return socket.create_server(("127.0.0.1", 8000))

async def main():
    dialer = Dialer(lambda _: system_resolver("localhost"), lambda: None)
    try:
        {}
    except JobFailed as error:
        print(error.failure.kind, error.failure.code)

asyncio.run(main())
"""
OWN_NETWORK = ("unshare", "--map-root-user", "--net")


def failure_of(*lines, wrap=tuple):
    command = wrap([sys.executable, "-c", SCRIPT.format("; ".join(lines))])
    return subprocess.check_output(command, cwd=CHECKOUT, text=True).strip()


@pytest.fixture
def in_own_network():
    """Use a network namespace that ends with the process, so that /proc/sys/net can be changed."""
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode:
        pytest.skip("This user cannot make a network namespace.")
    return lambda command: (*OWN_NETWORK, *command)


def test_a_look_up_has_no_descriptor():
    exhaust = "'a'.encode('idna'); resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))"
    assert failure_of(exhaust, "await look_up(dialer)") == "infrastructure out_of_sockets"


def test_a_look_up_has_no_thread():
    with cgroups.pids_limited_or_skip(1) as cgroup:
        assert failure_of("await look_up(dialer)", wrap=cgroup.around) == "infrastructure out_of_processes"


def test_no_port_is_free_and_the_other_address_refuses(in_own_network):
    failure = failure_of(
        "server = listen_in_own_network()",
        "Path('/proc/sys/net/ipv4/ip_local_port_range').write_text('40000 40001')",
        "held = [await connect(dialer, 8000, '127.0.0.2', '127.0.0.1') for _ in range(3)]",
        wrap=in_own_network,
    )
    assert failure == "infrastructure out_of_sockets"


def test_a_host_without_ipv6_is_not_out_of_ports(in_own_network):
    failure = failure_of(
        "server = listen_in_own_network()",
        "setting = Path('/proc/sys/net/ipv6/conf/lo/disable_ipv6')",
        "setting.exists() and setting.write_text('1')",
        "await connect(dialer, 8000, '::1')",
        wrap=in_own_network,
    )
    assert failure == "network address_unreachable"

"""Neither build of Chromium sends anything past the gate, or uses the gate for requests of its own."""

import json
import subprocess
import sys

import pytest

from tests.support.machine import namespaces
from tests.support.machine.packages import debian_program
from tests.support.system import CHECKOUT, PATIENCE_S

# `release add` refuses these. They show that an option could not undo a switch even if it were stored.
CONTRARY_OPTIONS = (
    "--force-webrtc-ip-handling-policy=default",
    "--webrtc-ip-handling-policy=default",
    "--host-resolver-rules=",
    "--disable-features=Translate",
)


@pytest.mark.skipif(not namespaces.available(), reason="needs a network namespace")
def test_nothing_leaves_the_browser_but_the_pages_requests_through_the_gate(each_build):
    probe = [sys.executable, "-m", "tests.apps.browser.chromium.network_probe", each_build, *CONTRARY_OPTIONS]
    command = [*namespaces.offline(debian_program("ip", "iproute2")), *probe]
    assert json.loads(subprocess.check_output(command, cwd=CHECKOUT, timeout=PATIENCE_S)) == {
        "datagrams": 0,
        "connections": 0,
        "denied": ["127.0.0.1", "hint.test", "turn.test"],
        "form": 0,
        "certificate": ["bad_certificate", 0],
    }

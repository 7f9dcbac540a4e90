"""`loadline up` on a machine where Chromium's sandbox cannot start."""

import json

import pytest

from tests.support.machine import namespaces
from tests.support.servers.proxies import HttpProxy
from tests.support.system import LOADLINE, System

pytestmark = [pytest.mark.acceptance, pytest.mark.skipif(not namespaces.available(), reason="needs a user namespace")]


def test_the_open_internet_needs_the_operators_consent(site):
    """The proxy stands for the open internet, and resolves the site's name to loopback."""
    page = {"url": f"http://unlisted.com:{site.server_port}/"}
    site.add("/", "Anything")
    with HttpProxy(names=["unlisted.com"]) as proxy, System(command=[*namespaces.forbidding(), *LOADLINE]) as system:
        route = {"name": "default", "allow": ["*.com"], "proxy": proxy.url(), "proxy_resolves": True}
        system.cli("apply", "-", input=json.dumps({"routes": [route]}))
        assert "Sandbox:    OFF. Jobs can open only submitted HTML" in system.banner
        assert "The host local has no sandbox." in system.cli("readiness").stdout
        assert system.api.post("screenshot", json={"html": "<h1>Invoice</h1>"}).status_code == 200
        refused = system.api.post("screenshot", json=page)
        assert refused.is_client_error
        assert ("sandbox_unavailable" in refused.text, "LOADLINE_SANDBOX=off" in refused.text) == (True, True)
        assert proxy.asked == []

        system.env["LOADLINE_SANDBOX"] = "off"
        system.restart()
        assert "LOADLINE_SANDBOX=off lets jobs open any site" in system.banner
        assert system.api.post("screenshot", json=page).status_code == 200


def test_a_wrong_value_stops_the_start():
    with System(env={"LOADLINE_SANDBOX": "false"}, up=False) as system:
        done = system.cli("up", "--port", system.port, check=False)
    assert done.returncode != 0
    assert "LOADLINE_SANDBOX is 'false'. It must be preferred, required or off." in done.stderr

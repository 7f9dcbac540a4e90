import pytest

from apps.browser.chromium.launch import Chromium
from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import build_spec, run_spec
from tests.support.machine import browsers
from tests.support.servers.tls import make_ca


@pytest.fixture(scope="module")
async def chromium(request):
    """The headless shell, unless the test is marked `in_both_builds`."""
    with browsers.public_folder() as folder:
        launched = await Chromium.launch(browsers.kept_build(getattr(request, "param", "shell")), folder)
        yield launched
        await launched.close()


@pytest.fixture(scope="module")
def ca():
    return make_ca()


@pytest.fixture
def job(chromium, ca, site):
    """Return a function that runs a job on a route that reaches loopback, and by default trusts `ca`."""

    async def job(url=None, *, trusted_cas=ca.pem, proxy="", **fields):
        route = RouteRules("corp", allow_private=("localhost",), proxy=proxy, trusted_cas=trusted_cas)
        return await run_spec(chromium, build_spec(site, route=route, **({"url": url} if url else {}), **fields))

    return job

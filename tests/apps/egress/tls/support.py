import pytest

from tests.apps.browser.support import evaluate, result
from tests.support.machine.browsers import BUILDS
from tests.support.servers.tls import make_self_signed

HTML = {"output": "content"}

in_both_builds = pytest.mark.parametrize("chromium", BUILDS, indirect=True)


def permanent_failure(outcome, code):
    """Check the failure's code, and return its message."""
    failure = outcome.failure
    assert failure and (failure.code, failure.permanent) == (code, True), failure
    return failure.message


async def run_script(job, url, script, **fields):
    return result(await job(url, steps=[evaluate(script)], **fields))["value"]


def trusted_by_browser(chromium):
    """Return a certificate that the browser accepts by itself, like a public site's, and that no route lists."""
    return make_self_signed(key=chromium.authority._server_key)


async def fetch_with_node(page, params):
    return await (await page.request.get(params["url"])).text()

"""Fixtures that run jobs in warm contexts, on both builds."""

import pytest

from apps.browser.execution.attempt import run_attempt
from apps.browser.execution.context_pool import ContextPool
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import ContextReuse
from tests.apps.browser.support import build_lease, build_spec, eventually


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture
async def pool(chromium):
    pool = ContextPool(chromium, on_stuck=pytest.fail)
    yield pool
    pool.clear()
    await eventually(lambda: not chromium.gates)
    assert await chromium.list_context_ids() == set()


@pytest.fixture
def warm_job(chromium, pool, site, monkeypatch):
    """Like `job`, under `reuse`. Its route also reaches the site as localhost, which is another site to a browser."""
    monkeypatch.setattr("apps.browser.execution.job_context.CLEAN_S", 30)  # a busy machine must not cause a discard

    async def warm_job(page=None, /, lease=None, **fields):
        if page is not None:
            fields["url"] = site.add("/", page)
        route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
        spec = build_spec(site, **{"reuse": ContextReuse((1,)), "route": route, "timeout_s": 40} | fields)
        return await run_attempt(chromium, spec, lease or build_lease(), pool)

    return warm_job

"""Contexts made ahead of their jobs."""

import asyncio
import errno
import socket
from unittest.mock import Mock

import psutil
import pytest
from playwright.async_api import Error as PlaywrightError

from apps.browser.execution import context_pool as ahead_module
from apps.browser.execution.attempt import run_attempt
from apps.browser.execution.context_pool import MAX_CONTEXTS, ContextPool
from apps.browser.execution.job_context import ContextKey, JobContext
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import build_lease, build_spec, evaluate, eventually, output, result


@pytest.fixture
async def ahead(chromium):
    stock = ContextPool(chromium, on_stuck=pytest.fail)
    yield stock
    stock.clear()
    await eventually(lambda: not chromium.gates)
    assert await chromium.contexts() == set()


async def made(chromium, ahead, order):
    ahead.prepare_for(order)
    await eventually(lambda: any(it.pages for it in chromium.browser.contexts))
    (context,) = chromium.browser.contexts
    return context


async def test_a_job_uses_it_up_and_gets_the_same_pixels(chromium, ahead, site):
    order = build_spec(site, url=site.add("/", "<h1>Same</h1>"), output="screenshot")
    without = output(await run_attempt(chromium, order, build_lease()))
    context, asked = await made(chromium, ahead, order), []
    context.on("request", lambda it: asked.append(it.url))
    assert output(await run_attempt(chromium, order, build_lease(), ahead)) == without
    assert (asked, len(ahead), await chromium.contexts()) == ([site.url()], 0, set())


async def test_warming_up_leaves_the_page_blank(chromium, site):
    fresh = JobContext(chromium, ContextKey.of(build_spec(site, url=site.url())))
    page = (await fresh.page()).page
    await page.evaluate("new MutationObserver(() => window.touched = true).observe(document.body, {childList: true})")
    fresh.warm_up()
    await fresh.page()
    assert await page.evaluate("[window.touched, document.body.innerHTML]") == [True, ""]
    assert await fresh.close()


async def test_nothing_of_one_job_is_in_the_next_one_s(chromium, ahead, site):
    script = "[[document.cookie, localStorage.a], document.cookie = localStorage.a = 'a=1'][0]"
    order = build_spec(site, url=site.add("/", "<p>"), steps=[evaluate(script)])
    for _ in range(3):
        assert result(await run_attempt(chromium, order, build_lease(), ahead)) == {"value": ["", None]}
        ahead.prepare_for(order)


async def test_its_gate_is_closed_until_it_is_leased(chromium, site):
    fresh = JobContext(chromium, ContextKey.of(build_spec(site, url=site.add("/", "Reached"))))
    page = (await fresh.page()).page
    with pytest.raises(PlaywrightError):
        await page.goto(site.url())
    with socket.create_connection(("127.0.0.1", int(fresh.gate.proxy_url.rpartition(":")[2]))) as knock:
        knock.sendall(b"\x05\x01\x00")
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(knock.recv, 1)
    assert site.connections == 0
    fresh.gate.admit(build_lease())
    assert (await (await page.context.new_page()).goto(site.url())).ok
    assert await fresh.close()


@pytest.mark.parametrize(
    "other",
    [
        {"device": DeviceProfile(locale="ja-JP")},
        {"viewport": {"width": 400, "height": 300}},
        {"route": RouteRules(name="other")},
        {"route": RouteRules(deny=("example.com",))},
        {"diagnostics": ["console"]},
        {"session": {}},
    ],
)
async def test_it_serves_no_other_profile_or_route_and_no_identity(ahead, site, other):
    plain = {"url": site.url(), "route": RouteRules()}
    ahead.prepare_for(build_spec(site, **plain))
    assert (ahead.take(build_spec(site, **plain | other)), len(ahead)) == (None, 1)


async def test_none_is_made_for_an_identity(ahead, site):
    ahead.prepare_for(build_spec(site, url=site.url(), session={}))
    assert len(ahead) == 0


async def test_none_is_made_while_the_worker_is_out_of_descriptors(ahead, site, monkeypatch):
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    ahead.prepare_for(build_spec(site, url=site.url()))
    assert len(ahead) == 0


async def test_jobs_that_all_differ_make_few_and_replace_only_the_stale(chromium, ahead, site, monkeypatch):
    orders = [build_spec(site, url=site.url(), device=DeviceProfile(width=400 + more)) for more in range(6)]
    for order in orders:
        ahead.prepare_for(order)
    assert len(chromium.gates) == MAX_CONTEXTS
    monkeypatch.setattr(ahead_module, "STALE_S", 0)
    ahead.prepare_for(orders[-1])
    assert (ahead.take(orders[0]), len(ahead)) == (None, MAX_CONTEXTS)
    assert await ahead.take(orders[-1]).close()


async def test_one_whose_renderer_has_died_fails_no_job(chromium, ahead, site):
    order = build_spec(site, url=site.add("/", "<p>"), steps=[evaluate("1 + 1")])
    (page,) = (await made(chromium, ahead, order)).pages
    async with page.expect_event("crash"):
        for process in psutil.Process(chromium.processes[-1].pid).children(recursive=True):
            if process.status() != psutil.STATUS_ZOMBIE and "--type=renderer" in " ".join(process.cmdline()):
                process.kill()
    assert result(await run_attempt(chromium, order, build_lease(), ahead)) == {"value": 2}

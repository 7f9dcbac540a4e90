"""The pool of contexts that are opened in advance."""

import asyncio
import errno
import socket
from unittest.mock import Mock

import psutil
import pytest

from apps.browser.execution import context_pool as pool_module
from apps.browser.execution.attempt import run_attempt
from apps.browser.execution.context_pool import MAX_CONTEXTS, ContextPool
from apps.browser.execution.job_context import ContextKey, JobContext
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import build_lease, build_spec, evaluate, eventually, output, result


@pytest.fixture
async def pool(chromium):
    pool = ContextPool(chromium, on_stuck=pytest.fail)
    yield pool
    pool.clear()
    await eventually(lambda: not chromium.gates)
    assert await chromium.list_context_ids() == set()


async def made(chromium, pool, spec):
    pool.prepare_for(spec)
    await eventually(lambda: any(context.pages for context in chromium.browser.contexts))
    (context,) = chromium.browser.contexts
    return context


async def test_a_job_uses_it_up_and_gets_the_same_pixels(chromium, pool, site):
    spec = build_spec(site, url=site.add("/", "<h1>Same</h1>"), output="screenshot")
    without = output(await run_attempt(chromium, spec, build_lease()))
    context, asked = await made(chromium, pool, spec), []
    context.on("request", lambda request: asked.append(request.url))
    assert output(await run_attempt(chromium, spec, build_lease(), pool)) == without
    assert (asked, len(pool), await chromium.list_context_ids()) == ([site.url()], 0, set())


@pytest.mark.parametrize(("running_jobs", "opened_early"), [(1, 1), (2, 0)])
async def test_a_job_opens_one_context_and_does_so_early_only_if_it_runs_alone(
    chromium, pool, site, monkeypatch, running_jobs, opened_early
):
    monkeypatch.setattr(pool_module, "NEXT_CONTEXT_AFTER_S", 0)
    monkeypatch.setattr(chromium, "jobs", running_jobs)
    with pool.preparing_next(build_spec(site, url=site.url())):
        later_timer = asyncio.Event()
        asyncio.get_running_loop().call_later(0.001, later_timer.set)
        await later_timer.wait()
        assert len(pool) == opened_early
    assert len(pool) == 1


async def test_warming_up_leaves_the_page_blank(chromium, site):
    job_context = JobContext(chromium, ContextKey.for_attempt(build_spec(site, url=site.url())))
    frame = (await job_context.wait_until_open()).pages[0].main_frame
    await frame.evaluate("() => new MutationObserver(() => touched = true).observe(document.body, {childList: true})")
    job_context.warm_up()
    await job_context.wait_until_open()
    assert await frame.evaluate("() => [window.touched, document.body.innerHTML]") == [True, ""]
    assert await job_context.close()


async def test_nothing_of_one_job_is_in_the_next_one_s(chromium, pool, site):
    script = "[[document.cookie, localStorage.a], document.cookie = localStorage.a = 'a=1'][0]"
    spec = build_spec(site, url=site.add("/", "<p>"), steps=[evaluate(script)])
    for _ in range(3):
        assert result(await run_attempt(chromium, spec, build_lease(), pool)) == {"value": ["", None]}
        pool.prepare_for(spec)


async def test_its_gate_is_closed_until_it_is_leased(chromium, site):
    job_context = JobContext(chromium, ContextKey.for_attempt(build_spec(site, url=site.add("/", "Reached"))))
    context = await job_context.wait_until_open()
    assert "errorText" in await context.pages[0].session.send("Page.navigate", {"url": site.url()})
    with socket.create_connection(("127.0.0.1", int(job_context.gate.proxy_url.rpartition(":")[2]))) as knock:
        knock.sendall(b"\x05\x01\x00")
        with pytest.raises(ConnectionResetError):
            await asyncio.to_thread(knock.recv, 1)
    assert site.connections == 0
    job_context.gate.admit(build_lease())
    assert "errorText" not in await (await context.new_page()).session.send("Page.navigate", {"url": site.url()})
    assert await job_context.close()


@pytest.mark.parametrize(
    "other",
    [
        {"device": DeviceProfile(locale="ja-JP")},
        {"viewport": {"width": 400, "height": 300}},
        {"route": RouteRules(name="other")},
        {"route": RouteRules(deny=("example.com",))},
        {"diagnostics": ["console"]},
        {"session": {}},
        {"steps": [evaluate("1")]},
    ],
)
async def test_it_serves_no_other_profile_or_route_and_no_identity(pool, site, other):
    plain = {"url": site.url(), "route": RouteRules()}
    pool.prepare_for(build_spec(site, **plain))
    assert (pool.take(build_spec(site, **plain | other)), len(pool)) == (None, 1)


async def test_none_is_made_for_an_identity(pool, site):
    pool.prepare_for(build_spec(site, url=site.url(), session={}))
    assert len(pool) == 0


async def test_none_is_made_while_the_worker_is_out_of_descriptors(pool, site, monkeypatch):
    monkeypatch.setattr(socket, "create_server", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    pool.prepare_for(build_spec(site, url=site.url()))
    assert len(pool) == 0


async def test_jobs_that_all_differ_make_few_and_replace_only_the_stale(chromium, pool, site, monkeypatch):
    specs = [build_spec(site, url=site.url(), device=DeviceProfile(width=400 + more)) for more in range(6)]
    for spec in specs:
        pool.prepare_for(spec)
    assert len(chromium.gates) == MAX_CONTEXTS
    monkeypatch.setattr(pool_module, "STALE_S", 0)
    pool.prepare_for(specs[-1])
    assert (pool.take(specs[0]), len(pool)) == (None, MAX_CONTEXTS)
    assert await pool.take(specs[-1]).close()


async def test_playwright_is_attached_in_advance_but_may_exit_meanwhile(chromium, pool, site):
    spec = build_spec(site, url=site.add("/", "<p>"), steps=[evaluate("1 + 1")])
    await made(chromium, pool, spec)
    await (job_context := pool.take(spec)).wait_until_open()
    assert (len(job_context.playwright.context.pages), job_context.is_broken) == (1, False)
    await chromium.driver.stop_unless_in_use()
    assert (chromium.driver.process, job_context.is_broken) == (None, True)
    assert await job_context.close()


async def test_one_whose_renderer_has_died_fails_no_job(chromium, pool, site):
    spec = build_spec(site, url=site.add("/", "<p>"), steps=[evaluate("1 + 1")])
    context = await made(chromium, pool, spec)
    await context.pages[0].main_frame.evaluate("() => 0")
    for process in psutil.Process(chromium.process.pid).children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE and "--type=renderer" in " ".join(process.cmdline()):
            process.kill()
    await eventually(lambda: context.crashed_target_ids)
    assert result(await run_attempt(chromium, spec, build_lease(), pool)) == {"value": 2}

"""Playwright's driver runs only while jobs need it, and its loss fails only those jobs."""

import asyncio
import gc
import logging
import os
import re
import resource
import signal
import threading

import psutil
import pytest

from apps.browser.chromium import playwright_driver
from apps.browser.chromium.launch import Chromium
from apps.browser.failures import PLAYWRIGHT_LOST
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.jobspec.attempt import HtmlBundle
from apps.jobspec.login import Login
from tests.apps.browser.support import (
    GREEN,
    build_spec,
    cause,
    evaluate,
    eventually,
    never,
    output,
    png,
    result,
    run_spec,
    start_driver,
)
from tests.support.servers.shop import PASSWORD, Shop
from tests.support.servers.sites import Reply

LOST = ("infrastructure", "browser_lost")
STEPS = [evaluate("1")]
UNAVOIDABLE = re.compile(r"^Future exception was never retrieved.*(reading from the driver|Cannot launch Node)", re.S)
"""When its driver dies or cannot be executed, Playwright sets an error on a private future that nothing awaits."""

killed_or_frozen = pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])


@pytest.fixture(autouse=True)
async def _stop_driver_and_check_log(chromium, monkeypatch, caplog):
    monkeypatch.setattr(playwright_driver, "CHECK_INTERVAL_S", 0.05)
    monkeypatch.setattr(playwright_driver, "STOP_S", 0.5)
    yield
    await chromium.driver.stop()
    assert find_drivers(chromium) == []
    gc.collect()  # asyncio logs an exception that was never retrieved when its future is collected
    logged = [*caplog.get_records("call"), *caplog.records]
    errors = [record.getMessage() for record in logged if record.name == "asyncio" and record.levelno >= logging.ERROR]
    assert [error for error in errors if not UNAVOIDABLE.match(error)] == []


@pytest.fixture
def drivers(chromium, monkeypatch):
    """Each value that `driver.process` takes, as the worker learns of it."""
    seen = []
    monkeypatch.setattr(chromium.driver, "on_change", lambda: seen.append(chromium.driver.process))
    return seen


@pytest.fixture
def fake_node(tmp_path, monkeypatch):
    """Return a function that puts a shell script in the place of Node.js."""

    def fake_node(script):
        path = tmp_path / "node"
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PLAYWRIGHT_NODEJS_PATH", str(path))

    return fake_node


def find_drivers(chromium):
    """Return the drivers that run in this browser's folder, whether or not it knows of them."""
    children = {child.pid for child in psutil.Process().children()}
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if process.pid in children
        and "run-driver" in (process.info["cmdline"] or ())
        and str(chromium.folder) in (process.info["environ"] or {}).values()
    ]


def held_page(site, path, page="<h1>Done</h1>"):
    """Return the URL of a page that responds once the returned event is set."""
    release = threading.Event()
    return site.add(path, lambda _: page if release.wait(200) else None), release


@pytest.mark.parametrize(
    "fields",
    [
        {"output": "screenshot"},
        {"output": {"type": "screenshot", "full_page": True}},
        {"output": "pdf"},
        {"wait_for": {"ms": 10}},
        {"wait_for": {"script": "document.title == 'Here'"}},
        {"wait_for": {"url": "/page"}},
        {"headers": {"X-Key": "1"}, "block": ["image"]},
        {"url": None, "bundle": HtmlBundle(b"<img src=logo.png>", {"logo.png": png(GREEN)})},
        {"diagnostics": ["console", "failed_requests"]},
        {"session": {"cookies": [{"name": "a", "value": "1", "domain": "127.0.0.1", "path": "/", "expires": -1}]}},
    ],
    ids=lambda fields: "-".join(fields),
)
async def test_a_capture_without_selectors_starts_no_driver(job, chromium, site, drivers, fields):
    url = site.add("/page", "<title>Here</title><img src=/logo.png><script>console.log(localStorage.a = 1)</script>")
    assert output(await job(**{"url": url, "output": "content", **fields}))
    assert (drivers, find_drivers(chromium), chromium.processes) == ([], [], [chromium.process])


async def test_it_starts_once_stays_while_used_exits_when_idle_and_starts_again(
    job, chromium, site, drivers, monkeypatch
):
    environment = dict(os.environ)
    url, release = held_page(site, "/held")
    held = asyncio.create_task(job(url=url, steps=STEPS))
    outcomes = await asyncio.gather(job("hi", steps=STEPS), job("hi", steps=STEPS))
    assert [result(outcome) for outcome in outcomes] == [{"value": 1}] * 2
    (first,) = drivers
    assert [process.pid for process in find_drivers(chromium)] == [first.pid]
    assert chromium.processes == [first, chromium.process]
    assert dict(os.environ) == environment

    pings, ping = [], playwright_driver.ping
    with monkeypatch.context() as patch:
        patch.setattr(playwright_driver, "IDLE_S", 0)
        patch.setattr(playwright_driver, "ping", lambda playwright: pings.append(playwright) or ping(playwright))
        await eventually(lambda: len(pings) >= 3)
        release.set()
        assert result(await held) == {"value": 1}
        await eventually(lambda: drivers == [first, None])
    assert (first.status(), chromium.processes) == (None, [chromium.process])

    assert (await start_driver(chromium, site)).pid != first.pid


async def test_a_driver_that_is_killed_while_idle_costs_no_job(job, chromium, site, drivers, monkeypatch):
    (await start_driver(chromium, site)).kill()
    await eventually(lambda: drivers[-1] is None)

    monkeypatch.setattr(playwright_driver, "CHECK_INTERVAL_S", 600)  # so that the next job is the first to notice
    (await start_driver(chromium, site)).kill()
    await eventually(lambda: not drivers[-1].status())
    assert result(await job("hi", steps=STEPS)) == {"value": 1}


async def test_a_driver_that_freezes_while_idle_costs_one_job_however_short_its_timeout(
    job, chromium, site, drivers, monkeypatch
):
    """The job has ended before the second ping, and must not leave the frozen driver to the next one."""
    (await start_driver(chromium, site)).suspend()
    with monkeypatch.context() as patch:
        patch.setattr(playwright_driver, "PING_S", 3)
        assert cause(await job("hi", steps=STEPS, timeout_s=2.5)) == LOST
        await eventually(lambda: drivers[-1] is None)
    assert result(await job("hi", steps=STEPS)) == {"value": 1}


@killed_or_frozen
async def test_a_driver_that_is_lost_in_mid_job_fails_only_the_jobs_that_use_it(job, chromium, site, harm, monkeypatch):
    url, release = held_page(site, "/direct")
    direct = asyncio.create_task(job(url=url, output="content"))
    with_steps = asyncio.create_task(job("hi", steps=[evaluate("fetch('/started').then(() => new Promise(() => {}))")]))
    await eventually(lambda: site.visits_to("/direct") and site.visits_to("/started"))
    driver = chromium.driver.process
    with monkeypatch.context() as patch:
        patch.setattr(playwright_driver, "PING_S", 0.3)
        driver.kill(harm)
        lost = await with_steps
        await eventually(lambda: not driver.status())
    assert cause(lost) == LOST
    assert lost.playwright_lost  # by which the worker knows to keep its browser

    assert result(await job("hi", steps=STEPS)) == {"value": 1}
    release.set()
    assert b"Done" in output(await direct)


@killed_or_frozen
async def test_a_driver_that_is_lost_while_starting_fails_its_job(job, chromium, drivers, fake_node, harm, monkeypatch):
    fake_node(f"kill -{int(harm)} $$")
    environment = dict(os.environ)
    with monkeypatch.context() as patch:
        patch.setattr(playwright_driver, "START_S", 1)
        assert cause(await job("hi", steps=STEPS)) == LOST
    assert dict(os.environ) == environment
    monkeypatch.delenv("PLAYWRIGHT_NODEJS_PATH")
    assert result(await job("hi", steps=STEPS)) == {"value": 1}
    assert [process.pid for process in find_drivers(chromium)] == [drivers[-1].pid]


async def test_a_driver_is_reported_before_it_has_answered(job, chromium, drivers, fake_node):
    """If the worker dies now, the agent must know of the frozen process to kill it."""
    fake_node("kill -STOP $$")
    environment = dict(os.environ)
    waiting = asyncio.create_task(job("hi", steps=STEPS))
    await eventually(lambda: drivers and drivers[0].status() == psutil.STATUS_STOPPED)
    assert dict(os.environ) == environment
    assert b"hi" in output(await job("hi", output="content"))
    drivers[0].kill()
    assert cause(await waiting) == LOST


async def test_a_job_that_times_out_while_the_driver_starts_does_not_blame_the_browser(job, fake_node, monkeypatch):
    fake_node("kill -STOP $$")
    monkeypatch.setattr("apps.browser.execution.attempt.PING_S", 1)
    outcome = await job("hi", steps=STEPS, timeout_s=5)
    assert (cause(outcome), outcome.playwright_lost) == (LOST, True)


@pytest.mark.parametrize("missing", ["Node.js", "launcher"])
async def test_a_driver_that_cannot_start_fails_its_job_as_infrastructure(job, missing, tmp_path, monkeypatch, caplog):
    if missing == "launcher":
        monkeypatch.setattr(playwright_driver, "_NODE_LAUNCHER", tmp_path / "absent")
    else:
        monkeypatch.setenv("PLAYWRIGHT_NODEJS_PATH", str(tmp_path / "absent"))
    assert (await job("hi", steps=STEPS)).failure == PLAYWRIGHT_LOST
    assert "Playwright's driver did not start" in caplog.text
    assert b"hi" in output(await job("hi", output="content"))


@pytest.mark.parametrize("turns", [1, 2, 5, 20])
async def test_a_stop_early_in_the_start_leaves_no_process_and_no_job_waiting(chromium, turns):
    getting = asyncio.create_task(chromium.driver.get())
    for _ in range(turns):
        await asyncio.sleep(0)
    await chromium.driver.stop()
    await asyncio.wait([getting], timeout=30)
    assert getting.exception().failure == PLAYWRIGHT_LOST
    assert find_drivers(chromium) == []


async def test_an_identitys_session_is_saved_when_its_driver_is_killed(job, chromium, site):
    page = "<script>localStorage.token = sessionStorage.token = 'new'; fetch('/started')</script>"
    rotating = Reply(page, headers={"Set-Cookie": "token=new; HttpOnly"})
    running = asyncio.create_task(job(rotating, session={}, steps=[{"do": "wait_for", "selector": "#never"}]))
    await eventually(lambda: site.visits_to("/started"))
    chromium.driver.process.kill()
    lost = await running
    assert (cause(lost), lost.session_uncertain) == (LOST, False)

    after = await job("hi", session=lost.session, steps=[evaluate("[localStorage.token, sessionStorage.token]")])
    assert result(after) == {"value": ["new", "new"]}
    assert site.visits_to("/")[-1].headers["Cookie"] == "token=new"


@killed_or_frozen
@pytest.mark.parametrize(
    ("path", "signs"),
    [
        ("/account", {"logged_out": "#password"}),
        ("/session", {"logged_out": "#password"}),
        ("/session", {"logged_in": "#out"}),
    ],
    ids=["checking the page", "submitting, with logged_out", "submitting, with logged_in"],
)
async def test_a_login_job_that_loses_its_driver_neither_succeeds_nor_is_rejected(
    job, chromium, site, path, signs, harm, monkeypatch
):
    shop = Shop(site)
    site.add("/account", shop.private("<a id=out>Sign out</a>", "<input id=password>"))
    respond = site.pages[path]

    def harm_and_respond(visit):
        monkeypatch.setattr(playwright_driver, "PING_S", 0.3)
        chromium.driver.process.kill(harm)
        return respond(visit)

    site.add(path, harm_and_respond)
    outcome = await job(
        url=site.url("/account"),
        output="content",
        login=Login.model_validate(shop.login(**signs)),
        session={},
        secrets={"password": PASSWORD},
        is_session_in_doubt=path == "/session",
    )
    assert (cause(outcome), outcome.login_failed) == (LOST, False)
    assert shop.tries == (path == "/session")


@pytest.mark.parametrize("state", ["in use", "frozen", "frozen while starting"])
async def test_closing_the_browser_leaves_no_process(chromium_path, folder, site, fake_node, state):
    if state == "frozen while starting":
        fake_node("kill -STOP $$")
    own = await Chromium.launch(chromium_path, folder / "group")
    try:
        running = asyncio.create_task(run_spec(own, build_spec(site, url=site.add("/", never), steps=STEPS)))
        await eventually(lambda: find_drivers(own) if state == "frozen while starting" else site.visits)
        driver = ProcessRef.of(find_drivers(own)[0].pid)
        family = processes.get_process_tree([driver, own.process])
        if state == "frozen":
            driver.kill(signal.SIGSTOP)
    finally:
        await own.close()
    assert [ref for ref in family if ref.status()] == []
    assert cause(await running)[0] == "infrastructure"


async def test_a_worker_with_no_free_descriptor_still_has_its_driver(chromium):
    with chromium.driver.in_use():
        playwright = await chromium.driver.get()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        is_running = chromium.driver.is_running(playwright)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert is_running

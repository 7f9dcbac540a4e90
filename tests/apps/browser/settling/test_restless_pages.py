"""Pages that never rest are captured without a warning, and what never ends is named in one."""

import pytest

from apps.browser.page import tab
from apps.browser.settling import rules, waiter
from tests.apps.browser.settling.support import after, app, shown
from tests.apps.browser.support import GREEN, cause, evaluate, never, output, picture, script_reply, warned
from tests.support.servers.sites import Reply


@pytest.mark.parametrize(
    "script",
    [
        "setInterval(() => get('/api'), 100)",
        "let n = 0; setInterval(() => get(`/api?n=${n++}`).then(() => b.title = n), 500)",
        "(function poll() { get(`/api?t=${Date.now()}`).then(() => setTimeout(poll, 300)) })()",
        "setInterval(() => get(`/api?r=${crypto.randomUUID()}`), 40)",
        "(async () => { for (;;) await sleep(200), get(`/api?r=${Math.random().toString(36)}`) })()",
        "fetch('/held', {method: 'POST', keepalive: true})",
        "b.textContent = 'Coming soon...'; setInterval(() => get('/api'), 500)",
        "(async () => { for (;;) await get('/api') })()",
        "setInterval(() => b.textContent = new Date().toISOString(), 50)",
        "(function tick() { b.textContent = new Date(); setTimeout(tick, 1000 - Date.now() % 1000) })()",
        "(function spin(time) { b.style.rotate = `${time}deg`; requestAnimationFrame(spin) })()",
        "setInterval(() => show('Next slide'), 30000)",
        "new EventSource('/events').onmessage = event => b.textContent = event.data",
        "fetch('/no-store')",
        "new Worker('/clock.js').onmessage = event => b.textContent = event.data",
        "new Worker('/clock.js').terminate()",
        "setTimeout(() => location = '/logout', 30000)",
        "setTimeout(() => location.reload(), 1000)",
    ],
)
async def test_a_page_that_never_rests_is_captured_without_a_warning(job, site, monkeypatch, script):
    def events(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        while not site.closing.wait(0.1):
            visit.handler.wfile.write(b"data: tick\n\n")

    monkeypatch.setattr(waiter, "MAX_WAIT_S", 3600)  # so the bound cannot be what ends the wait
    monkeypatch.setattr(waiter, "SHARE_OF_TIME_LEFT", 100)
    site.pages |= {
        "/api": after(site, 0.05, "Data"),
        "/events": events,
        "/held": never,
        "/no-store": Reply("x" * 1_000_000, headers={"Cache-Control": "no-store"}),
        "/clock.js": script_reply("setInterval(() => postMessage(Date.now()), 100)"),
    }
    page = app(f"const b = document.body.appendChild(document.createElement('p')); get('/api').then(show); {script}")
    outcome = await job(page, output="screenshot", timeout_s=25)
    assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (GREEN, [])


@pytest.mark.parametrize(
    "script, awaited",
    [
        ("get('/held?key=k3y')", "the request for {site}held"),
        ("get('/held-body')", "the request for {site}held-body"),
        ("import('/held')", "the request for {site}held"),
        ("new Worker('/spin.js')", "the request for {site}spin.js, a worker"),
    ],
)
async def test_what_never_ends_is_named(job, site, monkeypatch, script, awaited):
    def held_body(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nCache-Control: no-store\r\nContent-Length: 9\r\n\r\nhalf")
        site.closing.wait()

    monkeypatch.setattr(waiter, "MAX_WAIT_S", 3)
    site.pages |= {"/held": never, "/held-body": held_body, "/spin.js": script_reply("for (;;);")}
    outcome = await job(app(script), output="content")
    assert shown(outcome) == "Waiting"
    expected = f"The page had not settled. It was still waiting for {awaited.format(site=site.url())}."
    assert warned(outcome, "not_settled") == [expected]


@pytest.mark.parametrize(
    "script, awaited",
    [
        ("setInterval(() => get('/api'), 200)", 'content to replace "Loading…"'),
        ("setInterval(() => a.append(document.createElement('hr')), 30)", "a script that keeps adding content"),
    ],
)
async def test_a_page_that_shows_that_it_is_unfinished_is_a_warning(job, site, monkeypatch, script, awaited):
    monkeypatch.setattr(rules, "PLACEHOLDER_S", 1.5)
    monkeypatch.setattr(rules, "GROWTH_S", 1.5)
    site.add("/api", "")
    (message,) = warned(await job(app(script, "Loading…"), output="content"), "not_settled")
    assert message.endswith(f"{awaited}.")


async def test_the_wait_ends_before_the_job_s_or_the_step_s_timeout(job, site):
    site.add("/held", never)
    assert warned(outcome := await job(app("get('/held')"), output="screenshot", timeout_s=8), "not_settled")
    assert output(outcome)
    outcome = await job(app("get('/held')"), steps=[{"do": "screenshot", "timeout_s": 6}])
    assert (outcome.failure, len(warned(outcome, "not_settled"))) == (None, 1)


async def test_an_unsettled_page_may_fail_the_job(job, site, monkeypatch):
    monkeypatch.setattr(waiter, "MAX_WAIT_S", 0.5)
    site.add("/held", never)
    outcome = await job(app("get('/held')"), output="pdf", fail_on=["not_settled"])
    assert cause(outcome) == ("application", "not_settled")
    assert site.url("/held") in outcome.failure.message


async def test_steps_that_capture_nothing_do_not_wait(job, site):
    site.add("/held", never)
    assert (await job(app("get('/held')"), steps=[evaluate("1")])).warnings == []


@pytest.mark.parametrize("script", ["", "onclick = () => 0; setTimeout(() => location = '/logout', 60000)"])
async def test_a_finished_page_is_captured_without_any_wait(job, monkeypatch, script):
    monkeypatch.setattr(waiter.SettleWaiter, "wait", lambda *_: pytest.fail("It waited."))
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 3_600_000)
    assert picture(await job(app(f"show('Data'); {script}"), output="screenshot")).getpixel((99, 99)) == GREEN

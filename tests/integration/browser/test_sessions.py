"""An identity's storage and secrets."""

import asyncio
import json

import pytest

from apps.browser import sessions
from apps.browser.destinations import RouteRules
from apps.browser.outcome import ErrorKind, Failure
from tests.integration.browser.support import (
    cause,
    click,
    evaluate,
    eventually,
    order_for,
    output,
    pdf,
    permit_for,
    result,
    run_order,
    warned,
)
from tests.support.sites import Reply

DATABASE = """const ask = request => new Promise(done => request.onsuccess = () => done(request.result));
  const opening = indexedDB.open("login");
  opening.onupgradeneeded = () => opening.result.createObjectStore("tokens");
  const tokens = (await ask(opening)).transaction("tokens", "readwrite").objectStore("tokens");"""
WRITE = f"""async token => {{
  document.cookie = "token=" + token; localStorage.token = sessionStorage.token = token;
  {DATABASE} tokens.put(token, "token");
  await new Promise(done => tokens.transaction.oncomplete = done);
}}"""
READ = f"""async () => {{
  {DATABASE}
  return [document.cookie, localStorage.token, sessionStorage.token, await ask(tokens.get("token"))];
}}"""
SECRET = "p@ss w/ö\"rd<&'\\9"


def rotating(site, page="hi"):
    """Hands out the next token on each visit."""
    return lambda visit: Reply(page, headers={"Set-Cookie": f"token={len(site.visits_to('/'))}; HttpOnly"})


def tokens(session):
    return [cookie["value"] for cookie in session["cookies"]]


async def test_every_kind_of_storage_survives_to_the_next_job(job, site, other_site):
    route = RouteRules(allow_private=(site.address, other_site.address))
    away = {"do": "goto", "url": other_site.add("/", "elsewhere")}
    first = await job("hi", session={}, route=route, steps=[evaluate(WRITE, arg="1"), away])
    unrelated = await job(session=json.loads(json.dumps(first.session)), route=route, steps=[away])
    last = await job(
        "<script>early = sessionStorage.token</script>",
        session=unrelated.session,
        steps=[evaluate(READ), evaluate("early", "early")],
    )
    assert result(last) == {"value": ["token=1", "1", "1", "1"], "early": "1"}
    assert (last.session_uncertain, last.warnings) == (False, [])
    assert [visit.path for visit in site.visits] == ["/", "/"]


async def test_what_a_page_removes_stays_removed(job, site):
    first = await job("hi", session={}, steps=[evaluate("sessionStorage.token = localStorage.token = 1")])
    steps = [
        evaluate("sessionStorage.clear(), localStorage.clear()", "cleared"),
        {"do": "goto", "url": site.url()},
        evaluate("sessionStorage.length"),
    ]
    second = await job("hi", session=first.session, steps=steps)
    assert (result(second)["value"], second.session) == (0, {"cookies": [], "origins": []})


async def test_a_rotated_token_is_saved_after_a_failure_a_timeout_and_a_stop(job, site, chromium):
    failed = await job(rotating(site), session={}, steps=[evaluate("null.x")])
    timed_out = await job(rotating(site), session=failed.session, steps=[click("#none")], timeout_s=5)
    site.add("/ready", "")
    steps = [evaluate("fetch('/ready').then(() => new Promise(() => {}))")]
    permit, order = permit_for(), order_for(site, url=site.url(), session=timed_out.session, steps=steps)
    running = asyncio.create_task(run_order(chromium, order, permit))
    await eventually(lambda: site.visits_to("/ready"))
    permit.stop(Failure(ErrorKind.APPLICATION, "cancelled", "Cancelled."))
    stopped = await running
    assert [it.failure.code for it in (failed, timed_out, stopped)] == ["script_error", "timeout", "cancelled"]
    assert [visit.headers["Cookie"] for visit in site.visits_to("/")] == [None, "token=1", "token=2"]
    assert (tokens(stopped.session), stopped.session_uncertain) == (["3"], False)


async def test_a_spinning_page_keeps_fresh_cookies_over_the_last_good_storage(job, site, monkeypatch):
    good = await job(rotating(site), session={}, steps=[evaluate("localStorage.token = 'good'")])
    monkeypatch.setattr(sessions, "SAVE_S", 3)
    spun = await job(rotating(site), session=good.session, steps=[evaluate("for (;;);", timeout_s=0.5)])
    assert "endless loop" in spun.failure.message
    assert (tokens(spun.session), spun.session["origins"]) == (["2"], good.session["origins"])
    assert spun.session_uncertain
    assert warned(spun, "session_not_saved")


async def test_a_service_worker_does_not_hold_up_saving(job, site):
    worker = "onactivate = it => it.waitUntil(clients.claim()); onfetch = it => it.respondWith(new Promise(() => {}))"
    site.add("/worker.js", Reply(worker, content_type="text/javascript"))
    steps = [
        evaluate(WRITE, arg="1"),
        {"do": "evaluate", "script": "navigator.serviceWorker.register('/worker.js')"},
        {"do": "wait_for", "script": "navigator.serviceWorker.controller"},
    ]
    outcome = await job("hi", session={}, steps=steps)
    (origin,) = outcome.session["origins"]
    assert origin["localStorage"] == origin["sessionStorage"] == [{"name": "token", "value": "1"}]
    assert not outcome.session_uncertain


async def test_a_session_that_the_browser_refuses_is_not_replaced(job):
    outcome = await job("hi", session={"cookies": [{"name": "a", "value": "1"}]})
    assert (cause(outcome), outcome.session, outcome.session_uncertain) == (
        ("application", "context_refused"),
        None,
        False,
    )


async def test_a_secret_reaches_the_site_and_nothing_that_the_job_gives_back(job, site):
    page = """<input oninput="shown.textContent = shown.title = value; alert(value);
    new Image().src = '/' + encodeURIComponent(value)">
    <p id=shown></p><a download href="data:,x" onclick="download = 'x' + encodeURIComponent(shown.title)">save</a>"""
    every_form = """const typed = shown.title;
      ({[typed]: [typed, JSON.stringify(typed), encodeURI(typed),
                  String(new URLSearchParams({typed})), shown.outerHTML]})"""
    fill = {"do": "fill", "selector": "input", "secret": "password"}
    steps = [fill, evaluate(every_form), {"do": "download", "selector": "a"}]
    outcome = await job(page, secrets={"password": SECRET}, steps=steps, output="content")
    assert result(outcome)["value"] == {
        "[secret]": [
            "[secret]",
            '"[secret]"',
            "[secret]",
            "typed=[secret]",
            '<p id="shown" title="[secret]">[secret]</p>',
        ]
    }
    assert b'title="[secret]">[secret]<' in output(outcome)
    assert outcome.captures[0].name.startswith("x[secret]")
    assert warned(outcome, "dialog") == ["The page's alert was dismissed: [secret]"]
    assert "p%40ss" in site.visits[-1].target
    assert "40ss" not in repr(outcome)
    thrown = await job(page, secrets={"password": SECRET}, steps=[fill, evaluate("throw Error(shown.title)")])
    assert thrown.failure.message == "Step 2 (evaluate): [secret]"


@pytest.mark.parametrize(
    "last_step", [{"do": "screenshot"}, {"do": "screenshot", "full_page": True}, evaluate("null.x")]
)
async def test_pictures_are_the_same_whatever_the_secret(job, last_step):
    page = """<style>input{caret-color:transparent}</style><p id=shown></p>
    <input oninput="shown.textContent = 'Hello ' + value;
    replaceWith(Object.assign(document.createElement('input'), {value}))">"""
    steps = [{"do": "fill", "selector": "input", "secret": "key"}, last_step]
    one, other = [await job(page, secrets={"key": secret}, steps=steps) for secret in ("first-1", "WWWWWWW")]
    assert one.captures[0].data == other.captures[0].data


async def test_a_pdf_holds_no_secret(job):
    steps = [{"do": "fill", "selector": "input", "secret": "key"}]
    outcome = await job("<p>Key</p><input>", secrets={"key": "hunter2"}, steps=steps, output="pdf")
    assert pdf(outcome).pages[0].extract_text().replace("•", "").strip() == "Key"


async def test_an_unknown_secret_fails_before_the_first_page(job, site):
    outcome = await job("hi", secrets={"a": "1"}, steps=[{"do": "fill", "selector": "input", "secret": "pin"}])
    assert (cause(outcome), site.visits) == (("application", "unknown_secret"), [])
    assert "`pin`" in outcome.failure.message

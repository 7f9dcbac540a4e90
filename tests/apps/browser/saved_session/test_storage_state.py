"""Loading and saving an identity's session."""

import asyncio
import json

import pytest

from apps.browser.saved_session import storage_state
from apps.core.failures import ErrorKind, Failure
from apps.egress.route_rules import RouteRules
from apps.identities.importers import parse_session
from tests.apps.browser.support import (
    build_lease,
    build_spec,
    cause,
    click,
    evaluate,
    eventually,
    result,
    run_spec,
    warned,
)
from tests.support.servers.sites import Reply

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


def rotating(site, page="hi"):
    """Serve a page that issues the next token on each visit."""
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
    lease, spec = build_lease(), build_spec(site, url=site.url(), session=timed_out.session, steps=steps)
    running = asyncio.create_task(run_spec(chromium, spec, lease))
    await eventually(lambda: site.visits_to("/ready"))
    lease.stop(Failure(ErrorKind.APPLICATION, "cancelled", "Cancelled."))
    stopped = await running
    assert [outcome.failure.code for outcome in (failed, timed_out, stopped)] == [
        "script_error",
        "timeout",
        "cancelled",
    ]
    assert [visit.headers["Cookie"] for visit in site.visits_to("/")] == [None, "token=1", "token=2"]
    assert (tokens(stopped.session), stopped.session_uncertain) == (["3"], False)


async def test_a_spinning_page_keeps_fresh_cookies_over_the_last_good_storage(job, site, monkeypatch):
    good = await job(rotating(site), session={}, steps=[evaluate("localStorage.token = 'good'")])
    monkeypatch.setattr(storage_state, "SAVE_S", 3)
    spun = await job(rotating(site), session=good.session, steps=[evaluate("for (;;);", timeout_s=0.5)])
    assert "endless loop" in spun.failure.message
    assert (tokens(spun.session), spun.session["origins"]) == (["2"], good.session["origins"])
    assert spun.session_uncertain
    assert warned(spun, "session_not_saved")


async def test_a_service_worker_does_not_hold_up_saving(job, site):
    worker = """onactivate = event => event.waitUntil(clients.claim());
      onfetch = event => event.respondWith(new Promise(() => {}))"""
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


@pytest.mark.parametrize(
    "session",
    [
        {"cookies": [{"name": "a", "value": "1"}]},
        {"origins": [{"origin": "no origin", "localStorage": [{"name": "a", "value": "1"}]}]},
    ],
)
async def test_a_session_that_the_browser_refuses_is_not_replaced(job, session):
    outcome = await job("hi", session=session)
    assert (cause(outcome), outcome.session, outcome.session_uncertain) == (
        ("application", "context_refused"),
        None,
        False,
    )


@pytest.mark.parametrize("opener", ["<a href=/other target=_blank>x</a>", "<a onclick=window.open('/other')>x</a>"])
async def test_a_popup_neither_wipes_nor_rolls_back_the_first_tabs_storage(job, site, other_site, opener):
    site.add("/other", "popup")
    steps = [
        evaluate("sessionStorage.token = 'old'", "first"),
        click("a", popup=True),
        evaluate("opener && (opener.sessionStorage.token = 'new')"),
        {"do": "goto", "url": other_site.add("/", "elsewhere")},
        evaluate("sessionStorage.token = 'own'", "last"),
    ]
    route = RouteRules(allow_private=(site.address, other_site.address))
    outcome = await job(opener, session={}, route=route, steps=steps)
    saved = {origin["origin"]: origin["sessionStorage"][0]["value"] for origin in outcome.session["origins"]}
    assert saved == {site.url(""): result(outcome)["value"] or "old", other_site.url(""): "own"}


async def test_a_login_in_a_frame_of_another_site_survives(job, site, other_site):
    other_site.add("/", "framed")
    address = f"localhost:{other_site.server_port}"
    page, route = f"<iframe src='http://{address}/'></iframe>", RouteRules(allow_private=(site.address, address))
    first = await job(page, session={}, route=route, steps=[evaluate(WRITE, arg="1", frame="iframe")])
    second = await job(page, session=first.session, route=route, steps=[evaluate(READ, frame="iframe")])
    assert result(second)["value"][1:] == ["1", "1", "1"]


def put(**values):
    return evaluate(
        f"""async () => {{
      const key = extractable => crypto.subtle.generateKey({{name: "HMAC", hash: "SHA-256"}}, extractable, ["sign"]);
      const values = {{{", ".join(f"{name}: {value}" for name, value in values.items())}}};
      {DATABASE}
      for (const name in values) tokens.put(values[name], name);
      await new Promise(done => tokens.transaction.oncomplete = done);
    }}""",
        "put",
    )


async def test_blobs_files_and_extractable_keys_survive_two_jobs_and_an_import(job):
    read = evaluate(f"""async () => {{
      {DATABASE}
      const [blob, {{files, key, at}}] = await ask(tokens.getAll()), file = files.get("a");
      const signature = new Uint8Array(await crypto.subtle.sign("HMAC", key, new Uint8Array(1)));
      return [blob.type, await blob.text(), file.name, file.lastModified, await file.text(), at, signature];
    }}""")
    nested = (
        "{files: new Map([['a', new File(['é'], 'a.txt', {lastModified: 7})]]), key: await key(true), at: new Date}"
    )
    first = await job("hi", session={}, steps=[put(blob="new Blob(['abc'], {type: 'a/b'})", nested=nested), read])
    second = await job("hi", session=parse_session(json.dumps(first.session).encode()).state, steps=[read])
    third = await job("hi", session=second.session, steps=[read])
    assert result(first)["value"][:5] == ["a/b", "abc", "a.txt", 7, "é"]
    assert result(first)["value"] == result(second)["value"] == result(third)["value"]
    assert not any(outcome.session_uncertain or outcome.warnings for outcome in (first, second, third))


async def test_a_key_that_cannot_be_exported_is_left_out_with_a_warning(job):
    outcome = await job("hi", session={}, steps=[put(locked="{key: await key(false)}", plain="1")])
    assert outcome.session["origins"][0]["indexedDB"][0]["stores"][0]["records"] == [{"key": "plain", "value": 1}]
    assert outcome.session_uncertain
    assert "CryptoKey" in warned(outcome, "session_not_saved")[0]

"""Nothing that a job stores reaches the next job in the same context."""

import asyncio
import json

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from apps.browser.execution.job_context import JobContext
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import BLUE, click, evaluate, image_reply, output, result, script_reply
from tests.support.servers.sites import Reply

# How to write each store, and an expression that is true if it holds something.
STORES = {
    "cookie": ("document.cookie = 'a=1; SameSite=None; Secure'", "document.cookie"),
    "partitioned cookie": ("document.cookie = 'b=1; SameSite=None; Secure; Partitioned'", "document.cookie"),
    "HttpOnly cookie": ("await fetch('/set-cookie')", "await (await fetch('/cookie')).text()"),
    "localStorage": ("localStorage.a = Math.random()", "localStorage.length"),
    "sessionStorage": ("sessionStorage.a = Math.random()", "sessionStorage.length"),
    "IndexedDB": (
        "await new Promise(done => indexedDB.open('a').onsuccess = done)",
        "(await indexedDB.databases()).length",
    ),
    "Cache Storage": ("await (await caches.open('a')).put('/a', new Response('1'))", "(await caches.keys()).length"),
    "private file system": (
        "await (await navigator.storage.getDirectory()).getFileHandle('a', {create: true})",
        "!(await (await navigator.storage.getDirectory()).keys().next()).done",
    ),
    "storage bucket": ("await navigator.storageBuckets.open('a')", "(await navigator.storageBuckets.keys()).length"),
    "service worker": (
        "await navigator.serviceWorker.register('/worker.js'); await navigator.serviceWorker.ready",
        "(await navigator.serviceWorker.getRegistrations()).length",
    ),
    "shared worker": (
        "await new Promise(done => new SharedWorker('/worker.js').port.onmessage = done)",
        "(await navigator.locks.query()).held.length",
    ),
    "dedicated worker": (
        "await new Promise(done => new Worker('/worker.js').onmessage = done)",
        "(await indexedDB.databases()).length",
    ),
    "window.name": ("window.name = 'a'", "window.name"),
    "history": ("history.pushState(1, '', '#' + history.length)", "history.length > 2 || history.state"),
}
# It holds a lock, and keeps writing to IndexedDB for as long as it runs.
WORKER = """
  navigator.locks.request("a", {mode: "shared"}, () => new Promise(() => {}));
  setInterval(() => indexedDB.open("worker").onsuccess = event => event.target.result.close(), 5);
  self.postMessage?.(1);
  self.onconnect = event => event.ports[0].postMessage(1);
"""
PLACES = ("page", "frame", "frame of another site", "removed frame", "earlier page", "popup")
# A script that writes as late as it can. A promise goes on even when scripts have been disabled.
KEEP_WRITING = """
  const write = () => { localStorage.late = sessionStorage.late = window.name = document.cookie = "late=1"; };
  addEventListener("pagehide", write);
  addEventListener("beforeunload", event => event.preventDefault());
  (async () => { for (;;) { await navigator.storage.estimate(); write(); } })();
"""
READ_STORES = ", ".join(f"({read}) && {json.dumps(name)}" for name, (_, read) in STORES.items())


@pytest.fixture
def other_origin(site):
    site.add("/worker.js", Reply(WORKER, content_type="text/javascript"))
    site.add("/set-cookie", Reply(headers={"Set-Cookie": "c=1; HttpOnly; SameSite=None; Secure"}))
    site.add("/cookie", lambda visit: visit.headers.get("Cookie", ""))
    site.add("/empty", '<button onclick="window.open(document.body.dataset.url)">Open</button>')
    return f"http://localhost:{site.server_port}"


def build_writing_steps(site, other_origin, place, stores, keeps_writing):
    script = "\n".join(f"{STORES[name][0]};" for name in stores) + (KEEP_WRITING if keeps_writing else "")
    write = {"do": "evaluate", "script": f"async () => {{ {script} }}"}
    url = f"{site.url('') if place == 'frame' else other_origin}/empty"
    add_frame = f"""() => new Promise(done => document.body.append(
        Object.assign(document.createElement("iframe"), {{src: "{url}", onload: () => done()}})))"""
    in_frame = [{"do": "evaluate", "script": add_frame}, write | {"frame": "iframe"}]
    return {
        "page": [write],
        "removed frame": [*in_frame, evaluate("document.querySelector('iframe').remove()")],
        "earlier page": [{"do": "goto", "url": url}, write, {"do": "goto", "url": site.url("/empty")}],
        "popup": [evaluate(f"document.body.dataset.url = '{url}'"), click("button", popup=True), write],
    }.get(place, in_frame)


async def find_stores_in_use(warm_job, site, other_origin, in_frame):
    """Return whether the job was warm, and the stores that hold something in each origin."""
    read = f"async () => [{READ_STORES}].filter(Boolean)"
    add_frame = build_writing_steps(site, other_origin, "frame of another site", (), False)[0]
    read_in_frame = [add_frame, evaluate(read, "other", frame="iframe")]
    read_in_page = [
        {"do": "goto", "url": f"{other_origin}/empty"},
        evaluate(f"{read}.filter(name => name != 'history')", "other"),
    ]
    steps = [evaluate(read, "own"), *(read_in_frame if in_frame else read_in_page)]
    outcome = await warm_job(url=site.url("/empty"), steps=steps)
    return outcome.is_warm, result(outcome)


async def test_the_check_finds_every_store_that_has_been_written(warm_job, site, other_origin):
    steps = [*build_writing_steps(site, other_origin, "page", STORES, False), evaluate(f"async () => [{READ_STORES}]")]
    assert result(await warm_job(url=site.url("/empty"), steps=steps)) == {"value": list(STORES)}


async def test_no_store_carries_over(warm_job, chromium, site, other_origin):
    frames_have_storage = chromium.browser.is_headless_shell  # the full build blocks a cross-site frame's storage

    async def check(place, stores, keeps_writing):
        origin = other_origin if frames_have_storage or "frame" not in place else site.url("")
        steps = build_writing_steps(site, origin, place, stores, keeps_writing)
        result(await warm_job(url=site.url("/empty"), steps=steps))
        found = await find_stores_in_use(warm_job, site, other_origin, frames_have_storage)
        assert found == (True, {"own": [], "other": []})

    @settings(max_examples=10, phases=[Phase.explicit, Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.sampled_from(PLACES), st.lists(st.sampled_from(list(STORES)), min_size=1, unique=True), st.booleans())
    def run(place, stores, keeps_writing):
        asyncio.run_coroutine_threadsafe(check(place, stores, keeps_writing), loop).result()

    for place in PLACES:
        run = example(place, list(STORES), True)(run)
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(run)


async def test_a_warm_picture_equals_a_fresh_one_after_a_job_that_changed_the_page_s_settings(warm_job, job, site):
    page = """<style>a:hover, a:visited, :focus { color: red } @media print { body { background: red } }</style>
      <a href=/ style="display: block; height: 3000px">A link</a><script>document.body.prepend(
        new Date(0).toLocaleString(), navigator.language, history.length, document.referrer, scrollY, innerWidth,
        document.hasFocus(), navigator.userActivation.hasBeenActive, performance.getEntries()[0].type)</script>"""
    device = DeviceProfile(locale="de-DE", timezone="Asia/Tokyo", color_scheme="dark")
    fresh = output(await job(page, device=device, output="screenshot"))
    steps = [{"do": "hover", "selector": "a"}, {"do": "press", "key": "Tab"}, {"do": "scroll", "y": 500}, {"do": "pdf"}]
    transparent = {"type": "screenshot", "omit_background": True, "full_page": True}
    result(await warm_job(page, device=device, steps=steps, media="print", block=["script"], output=transparent))
    for _ in range(2):
        warm = await warm_job(page, device=device, output="screenshot")
        assert (warm.is_warm, output(warm) == fresh) == (True, True)


@pytest.mark.parametrize(
    "earlier",
    [
        {"output": "pdf"},
        {"output": "screenshot", "media": "print", "block": ["script", "image"]},
        {"output": "screenshot", "javascript": False},
        {"output": {"type": "screenshot", "omit_background": True, "full_page": True}},
    ],
    ids=["pdf", "media and block", "no scripts", "transparent"],
)
async def test_a_warm_picture_equals_a_fresh_one_after_a_capture_with_other_options(warm_job, job, site, earlier):
    site.add("/logo.png", image_reply(BLUE))
    site.add("/app.js", script_reply("document.body.prepend(innerWidth, history.length, document.hasFocus())"))
    page = """<style>@media print { body { background: red } } @media (prefers-color-scheme: dark) { p { color: red } }
      </style><p style="height: 3000px">Text <img src=/logo.png></p><script src=/app.js></script>"""
    device = DeviceProfile(color_scheme="dark")
    fresh = output(await job(page, device=device, output="screenshot"))
    output(await warm_job(page, device=device, **earlier))
    warm = await warm_job(page, device=device, output="screenshot")
    assert (warm.is_warm, output(warm) == fresh) == (True, True)


async def test_the_cdp_session_is_kept_between_captures_and_replaced_around_steps(warm_job, monkeypatch):
    sessions, watch = [], JobContext.watch_for_reuse

    def record_session(self, context):
        sessions.append(context.pages[0].session)
        watch(self, context)

    monkeypatch.setattr(JobContext, "watch_for_reuse", record_session)
    for fields in ({"output": "screenshot"}, {"output": "pdf"}, {"output": "content"}, {"steps": [evaluate("1")]}):
        result(await warm_job("<p>Page", **fields))
    assert (await warm_job("<p>Page", output="screenshot")).is_warm
    assert [sessions.index(session) for session in sessions] == [0, 0, 0, 3, 4]


async def change_the_context(page, params):
    await page.context.grant_permissions(["notifications", "clipboard-read"])
    await page.context.add_init_script("window.injected = true")
    await page.context.set_extra_http_headers({"X-Left": "1"})
    await page.context.add_cookies([{"name": "left", "value": "1", "url": params["url"]}])
    await page.set_viewport_size({"width": 300, "height": 300})
    await page.evaluate(f"setInterval(() => fetch('{params['url']}tick', {{mode: 'no-cors'}}), 10)")
    await page.context.set_offline(True)


async def test_what_a_function_sets_on_the_context_does_not_carry_over(warm_job, site):
    read = """async () => [
      (await navigator.permissions.query({name: "clipboard-read"})).state, window.injected ?? false, document.cookie,
      innerWidth, outerWidth, navigator.onLine]"""
    fresh = result(await warm_job("<p>Page", steps=[evaluate(read)]))
    result(await warm_job(function=f"{__name__}:change_the_context", params={"url": site.url()}))
    site.visits.clear()
    outcome = await warm_job("<p>Page", steps=[evaluate(read)])
    assert (outcome.is_warm, result(outcome)) == (True, fresh)
    assert [(visit.path, visit.headers["X-Left"]) for visit in site.visits if "favicon" not in visit.path] == [
        ("/", None)
    ]


async def test_a_job_without_a_page_does_not_get_the_last_site_s_origin(warm_job, site):
    page = Reply("<p>Page", headers={"Content-Security-Policy": "script-src 'none'"})
    result(await warm_job(page, output="content"))
    outcome = await warm_job(steps=[evaluate("[origin, location.href, history.length]")])
    assert (outcome.is_warm, result(outcome)) == (True, {"value": ["null", "about:blank", 1]})


@pytest.mark.parametrize(
    "script",
    [
        "const request = new XMLHttpRequest(); request.open('GET', '/private', false, 'ada', 'secret'); request.send()",
        "location = `http://ada:secret@${location.host}/private`",
        "const timer = setInterval(() => fetch('/wait'), 10); "
        "new WebSocket(`ws://ada:secret@${location.host}/private`).onclose = () => clearInterval(timer)",
    ],
)
async def test_a_context_that_may_have_cached_a_page_s_own_credentials_is_not_reused(warm_job, site, script):
    challenge = Reply("No", 401, headers={"WWW-Authenticate": "Basic realm=site"})
    site.add("/private", lambda visit: "<p>Yes" if visit.headers["Authorization"] else challenge)
    result(await warm_job(f"<script>{script}</script>", output="content"))
    assert site.visits_to("/private")[-1].headers["Authorization"]
    outcome = await warm_job("<p>Page", output="content")
    assert (outcome.is_warm, site.visits_to("/")[-1].headers["Authorization"]) == (False, None)


async def test_an_identity_s_session_is_restored_and_saved_in_a_warm_context(warm_job):
    count = "[localStorage, sessionStorage].map(store => store.count = +(store.count ?? 0) + 1)"
    session = {}
    for expected in (1, 2, 3):
        outcome = await warm_job("<p>Page", session=session, steps=[evaluate(count)])
        assert (outcome.is_warm, result(outcome)) == (expected > 1, {"value": [expected, expected]})
        session = outcome.session
    forgotten = await warm_job("<p>Page", session={}, steps=[evaluate(count)])
    assert (forgotten.is_warm, result(forgotten)) == (True, {"value": [1, 1]})


async def test_a_frame_without_storage_does_not_cost_the_page_its_renderer(warm_job, pool, other_origin):
    page_ids = set()
    for attribute in ("", "sandbox", ""):
        output(await warm_job(f"<iframe {attribute} src={other_origin}/empty></iframe>", output="content"))
        (idle,) = pool.warm._idle
        page_ids.add((await idle.job_context.wait_until_open()).pages[0].id)
    assert len(page_ids) == 1


async def test_a_sandboxed_frame_does_not_hide_what_its_origin_stored_earlier(warm_job, site, other_origin):
    url, page = f"{other_origin}/empty", site.add("/", f"<iframe sandbox src={other_origin}/empty></iframe>")
    result(await warm_job(url=url, steps=[evaluate("sessionStorage.a = 1"), {"do": "goto", "url": page}]))
    outcome = await warm_job(url=url, steps=[evaluate("sessionStorage.length")])
    assert (outcome.is_warm, result(outcome)) == (True, {"value": 0})

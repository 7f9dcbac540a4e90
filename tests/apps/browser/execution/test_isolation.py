"""What a job can reach, and what it shares with its neighbours, in both builds of Chromium."""

import asyncio
import socket

import pytest

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import (
    RED,
    cause,
    click,
    evaluate,
    image_reply,
    open_page,
    output,
    redirect,
    result,
    warned,
)
from tests.support.servers.http_auth import AUTH, authorizations, protected, with_credentials
from tests.support.servers.sites import Reply

REACH = """async ({other, stun}) => {
  const ended = (target, ...events) => new Promise(done => events.forEach(type => target.addEventListener(type, done)));
  const add = (tag, src) =>
    ended(document.body.appendChild(Object.assign(document.createElement(tag), {src})), "load", "error");
  const turn = {urls: `turn:${other}?transport=tcp`, username: "u", credential: "p"};
  const peer = new RTCPeerConnection({iceServers: [{urls: `stun:${stun}`}, turn]});
  peer.createDataChannel("");
  await peer.setLocalDescription();
  const source = `fetch("http://${other}/worker").finally(() => postMessage(1))`;
  const worker = new Worker(URL.createObjectURL(new Blob([source])));
  await Promise.allSettled([
    add("img", `http://${other}/image`), add("iframe", `http://${other}/frame`), add("img", "/away"),
    fetch(`http://${other}/fetch?key=k3y`), ended(new WebSocket(`ws://${other}/`), "open", "error"),
    ended(worker, "message"),
    new Promise(done => {
      setInterval(() => peer.iceGatheringState === "complete" && done(), 20);
      setTimeout(done, 3000);
    }),
  ]);
}"""
DEVICE = "[navigator.language, Intl.DateTimeFormat().resolvedOptions().timeZone, (1234.5).toLocaleString()]"


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


def page_visits(site):
    """Leave out the icon, which only the full build requests."""
    return [visit for visit in site.visits if visit.path != "/favicon.ico"]


async def test_a_page_cannot_reach_what_its_route_does_not_allow(job, site, other_site):
    site.add("/away", redirect(other_site.url("/redirected")))
    with socket.socket(type=socket.SOCK_DGRAM) as stun:
        stun.bind(("127.0.0.1", 0))
        stun.setblocking(False)
        arg = {"other": other_site.address, "stun": f"127.0.0.1:{stun.getsockname()[1]}"}
        outcome = await job("<body>", steps=[evaluate(REACH, arg=arg)])
        with pytest.raises(BlockingIOError):
            stun.recv(1)
    assert (outcome.failure, other_site.connections) == (None, 0)
    assert outcome.traffic.denied >= 6
    assert [other_site.address in warning.message for warning in outcome.warnings] == [True]


async def test_a_denied_page_fails_the_job_and_a_denied_image_only_when_asked(job, other_site):
    redirected = await job(redirect(other_site.url()), output="screenshot")
    assert cause(redirected) == ("policy", "destination_denied")
    assert "loadline allow" in redirected.failure.message
    clicked = await job(f"<a href={other_site.url()}>go</a>", steps=[click("a")])
    assert (*cause(clicked), clicked.failure.step) == ("policy", "destination_denied", 1)
    page = f"<img src={other_site.url()}>"
    assert warned(await job(page, output="screenshot"), "denied")
    assert cause(await job(page, output="screenshot", fail_on=["denied"])) == ("policy", "destination_denied")
    assert other_site.connections == 0


async def test_a_context_without_a_gate_reaches_nothing(chromium, site):
    page = await open_page(chromium)
    response = await page.session.send("Page.navigate", {"url": site.add("/", "hi")})
    assert response["errorText"] == "net::ERR_PROXY_CONNECTION_FAILED"
    await page.close()
    assert site.connections == 0


async def test_headers_are_sent_with_a_url_that_has_credentials(job, site, other_site):
    site.add("/page", f"<img src=/own.png><img src={other_site.url(f'/x@{site.address}/other.png')}>")
    route = RouteRules(allow_private=(site.address, other_site.address))
    await job(url=f"http://name:word@{site.address}/page", headers={"X-Key": "k3y"}, route=route, output="content")
    assert {(visit.path, visit.headers["X-Key"]) for visit in page_visits(site)} == {
        ("/page", "k3y"),
        ("/own.png", "k3y"),
    }
    assert [visit.headers["X-Key"] for visit in other_site.visits] == [None]


async def test_headers_go_only_to_the_origins_that_the_job_names(job, site, other_site):
    site.pages |= {"/own.png": image_reply(RED), "/away": redirect(other_site.url("/hop")), "/in": redirect("/page")}
    site.add("/page", f"<img src=/own.png><img src=/away><img src={other_site.url('/direct')}><a href=/away>go</a>")
    other_site.pages |= {"/hop": "there", "/direct": image_reply(RED)}
    route = RouteRules(allow_private=(site.address, other_site.address))
    headers = {"X-Key": "k3y", "Authorization": "Bearer t", "user-agent": "Ours", "Cookie": "a=1; b=2=3"}
    assert (await job(url=site.url("/in"), headers=headers, route=route, steps=[click("a")])).failure is None
    assert {visit.path for visit in page_visits(site)} == {"/in", "/page", "/own.png", "/away"}
    for visit in page_visits(site):
        assert {name: visit.headers[name] for name in headers} == headers
    assert sorted(visit.path for visit in page_visits(other_site)) == ["/direct", "/hop", "/hop"]
    for visit in other_site.visits:
        assert (visit.headers["X-Key"], visit.headers["Authorization"]) == (None, None)


@pytest.mark.parametrize("is_in_url", [False, True])
async def test_no_other_origin_gets_the_credentials(job, site, other_site, is_in_url):
    theirs = other_site.add("/theirs", protected("theirs"))
    lookalike = other_site.add(f"/x@{site.address}/a", protected("theirs"))
    site.add("/away", protected(redirect(theirs)))
    parts = "".join(f"<img src={url}><iframe src={url}></iframe>" for url in (theirs, lookalike, "/away"))
    url = site.add("/", protected(f"<a href=/away>go</a>{parts}"))
    fields = {"url": with_credentials(url)} if is_in_url else {"url": url, "auth": AUTH}
    route = RouteRules(allow_private=(site.address, other_site.address))
    outcome = await job(**fields, route=route, steps=[click("a")])
    assert (*cause(outcome), outcome.failure.step) == ("application", "http_error", 1)
    assert (len(other_site.visits) >= 4, authorizations(other_site)) == (True, [])


async def test_blocked_types_are_not_asked_for(job, site):
    site.add("/a.css", Reply("", content_type="text/css"))
    page = "<img src=/a.png><link rel=stylesheet href=/a.css><script src=/a.js></script>"
    outcome = await job(
        page, block=["image", "script"], headers={"X-A": "1"}, output="screenshot", fail_on=["resource_failed"]
    )
    assert output(outcome)
    assert [(visit.path, visit.headers["X-A"]) for visit in page_visits(site)] == [("/", "1"), ("/a.css", "1")]


@pytest.mark.parametrize(
    ("blocked", "expected", "sent"),
    [
        (["xhr"], ["fetched", "failed"], {"OPTIONS /fetch", "GET /fetch", "OPTIONS /xhr"}),
        (["fetch"], ["failed", "loaded"], {"OPTIONS /fetch", "OPTIONS /xhr", "GET /xhr"}),
        (["xhr", "fetch"], ["failed", "failed"], set()),
    ],
)
async def test_xhr_and_fetch_are_blocked_apart_even_with_a_preflight(job, site, other_site, blocked, expected, sent):
    cors = {"Access-Control-Allow-Origin": "*", "Access-Control-Allow-Headers": "*"}
    other_site.pages |= {path: Reply("", headers=cors) for path in ("/fetch", "/xhr")}
    script = """async base => [
      await fetch(base + "fetch", {headers: {"X-A": "1"}}).then(() => "fetched", () => "failed"),
      await new Promise(done => {
        const request = new XMLHttpRequest();
        request.onload = () => done("loaded"), request.onerror = () => done("failed");
        request.open("GET", base + "xhr"), request.setRequestHeader("X-A", "1"), request.send();
      }),
    ]"""
    route = RouteRules(allow_private=(site.address, other_site.address))
    outcome = await job("hi", block=blocked, route=route, steps=[evaluate(script, arg=other_site.url())])
    assert result(outcome)["value"] == expected
    assert {f"{visit.method} {visit.path}" for visit in other_site.visits} == sent


async def test_cookies_storage_and_cache_never_cross_contexts(job, site):
    site.add("/cached", Reply("kept", headers={"Cache-Control": "max-age=3600"}))
    look_then_leave = """async () => {
      const found = [document.cookie, localStorage.length, sessionStorage.length,
                     (await indexedDB.databases()).length, (await caches.keys()).length];
      document.cookie = "a=1; max-age=3600"; localStorage.a = sessionStorage.a = 1;
      await new Promise(done => indexedDB.open("a").onsuccess = done); await caches.open("a");
      for (const _ of [1, 2]) await (await fetch("/cached")).text();
      return found;
    }"""
    steps = [evaluate(look_then_leave)]
    outcomes = [*await asyncio.gather(job("hi", steps=steps), job("hi", steps=steps)), await job("hi", steps=steps)]
    assert [result(outcome)["value"] for outcome in outcomes] == [["", 0, 0, 0, 0]] * 3
    assert len(site.visits_to("/cached")) == 3


async def test_tokyo_and_berlin_at_once(job, site):
    site.add("/worker.js", Reply(f"postMessage({DEVICE})", content_type="text/javascript"))
    site.add("/both", lambda visit: "yes" if len(site.visits_to("/")) >= 2 else "no")
    site.add("/popup", "popup")
    steps = [
        {"do": "wait_for", "script": "both"},
        evaluate(DEVICE, "page"),
        evaluate("new Promise(done => new Worker('/worker.js').onmessage = event => done(event.data))", "worker"),
        click("a", popup=True),
        evaluate(DEVICE, "popup"),
    ]
    page = """<a href=/popup target=_blank>open</a>
    <script>both = false; setInterval(async () => both = await (await fetch('/both')).text() == 'yes', 50)</script>"""
    tokyo, berlin = await asyncio.gather(
        job(page, steps=steps, device=DeviceProfile(locale="ja-JP", timezone="Asia/Tokyo")),
        job(page, steps=steps, device=DeviceProfile(locale="de-DE", timezone="Europe/Berlin")),
    )
    assert list(result(tokyo).values()) == [["ja-JP", "Asia/Tokyo", "1,234.5"]] * 3
    assert list(result(berlin).values()) == [["de-DE", "Europe/Berlin", "1.234,5"]] * 3


async def test_the_rest_of_the_profile_is_applied(job):
    device = DeviceProfile(
        width=800, height=600, scale=2, color_scheme="dark", user_agent="Ours", latitude=0, longitude=13.4
    )
    script = """async () => {
      const {coords} = await new Promise((done, fail) => navigator.geolocation.getCurrentPosition(done, fail));
      const dark = matchMedia("(prefers-color-scheme: dark)").matches;
      return [innerWidth, devicePixelRatio, dark, navigator.userAgent, coords.latitude, coords.longitude];
    }"""
    assert result(await job("hi", device=device, steps=[evaluate(script)]))["value"] == [800, 2, True, "Ours", 0, 13.4]
    own = await job("hi", device=device, viewport={"width": 300, "height": 200}, scale=1, steps=[evaluate(script)])
    assert result(own)["value"][:2] == [300, 1]
    assert cause(await job("hi", device=DeviceProfile(timezone="Mars/Olympus"))) == ("application", "context_refused")

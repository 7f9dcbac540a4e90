"""A job's `auth`, `origins` and URL credentials, against sites that ask for HTTP authentication."""

import base64
import io
import zipfile

import pytest

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.support import (
    GREEN,
    cause,
    click,
    evaluate,
    image_reply,
    output,
    picture,
    result,
    script_reply,
    warned,
)
from tests.support.factories.recordings import export, navigate
from tests.support.servers.http_auth import (
    AUTH,
    CHALLENGES,
    PASSWORD,
    TOKEN,
    USER,
    authorizations,
    protected,
    with_credentials,
)
from tests.support.servers.sites import Reply

CORS = {"Access-Control-Allow-Origin": "*"}
FETCH = "url => fetch(url).then(response => response.text())"
SHOWS_DATA = "<p>Loading</p><script>fetch('/api/data').then(r => r.text()).then(t => document.title = t)</script>"


@pytest.fixture
def job(job, site, other_site):
    """Allow both sites, under both of their names. `localhost` is another site than 127.0.0.1."""
    addresses = [f"{host}:{one.server_port}" for host in ("127.0.0.1", "localhost") for one in (site, other_site)]
    return lambda *page, **fields: job(*page, route=RouteRules(allow_private=tuple(addresses)), **fields)


def cross_site(url):
    return url.replace("127.0.0.1", "localhost")


@pytest.mark.parametrize("scheme", ["basic", "digest"])
async def test_a_capture_is_of_the_protected_page(job, scheme):
    assert b"Orders" in output(await job(protected("Orders", scheme), auth=AUTH, output="content"))


@pytest.mark.parametrize("user", ["frame", "fetch", "worker", "shared", "service", "popup", "link", "download"])
async def test_every_part_of_a_job_is_authenticated(job, site, user):
    """The first page is open to all, so that Chromium has no cached credentials."""
    url = cross_site(site.add("/in/data", protected("data", "digest")))
    site.add("/worker.js", script_reply("fetch('/in/data').then(r => r.text()).then(t => postMessage(t))"))
    answer = "fetch('/in/data').then(r => r.text()).then(t => e.ports[0].postMessage(t))"
    site.add("/shared.js", script_reply(f"onconnect = onmessage = e => {answer}"))
    message = "new Promise(got => (%s).onmessage = event => got(event.data))"
    to_service_worker = """await navigator.serviceWorker.register('/shared.js'); const ends = new MessageChannel();
    (await navigator.serviceWorker.ready).active.postMessage(0, [ends.port2]); return """
    read = {"do": "extract", "selector": "body", "as": "value"}
    steps = {
        "frame": [evaluate(f"document.body.innerHTML = '<iframe src={url}>'", "_"),
                  {"do": "expect", "frame": "iframe", "text": "data", "timeout_s": 60}, read | {"frame": "iframe"}],
        "fetch": [evaluate(FETCH, arg="/in/data")],
        "worker": [evaluate(message % "new Worker('/worker.js')")],
        "shared": [evaluate(message % "new SharedWorker('/shared.js').port")],
        "service": [evaluate(to_service_worker + message % "ends.port1")],
        "popup": [click("#popup", popup=True), {"do": "wait_for", "text": "data"}, read],
        "link": [{"do": "download", "selector": "#file"}],
        "download": [{"do": "download", "url": site.url("/in/data")}],
    }[user]  # fmt: skip
    page = "<a id=popup href=/in/data target=_blank>open</a> <a id=file href=/in/data download>save</a>"
    outcome = await job(page, auth=AUTH, origins=[cross_site(site.url(""))], steps=steps)
    assert (result(outcome).get("value") or outcome.captures[0].data.decode()) == "data"


@pytest.mark.parametrize("scheme", ["basic", "digest"])
async def test_a_wrong_password_is_tried_once(job, site, scheme):
    url, wrong = site.add("/", protected("Orders", scheme)), AUTH | {"password": "wrong"}
    for fields in (
        {"url": url, "auth": wrong, "output": "screenshot"},
        {"url": with_credentials(url, password="wrong"), "output": "screenshot"},
        {"steps": [{"do": "download", "url": url}], "auth": wrong},
    ):
        site.visits.clear()
        outcome = await job(**fields)
        assert (*cause(outcome), outcome.failure.status) == ("application", "http_error", 401)
        assert len([visit for visit in site.visits_to("/") if visit.headers["Authorization"]]) == 1


async def test_a_proxys_challenge_is_not_answered(job, site):
    challenge = Reply("Who are you?", 407, headers={"Proxy-Authenticate": CHALLENGES["basic"]})
    assert (await job(challenge, auth=AUTH, output="content")).failure
    assert [
        (visit.headers["Authorization"], visit.headers["Proxy-Authorization"]) for visit in site.visits_to("/")
    ] == [(None, None)]


@pytest.mark.parametrize("opener", ["url", "goto", "recording"])
async def test_a_page_whose_url_has_credentials_can_fetch(job, site, opener):
    site.add("/api/data", protected("42"))
    url = with_credentials(site.add("/app/", protected(SHOWS_DATA)))
    has_data = "document.title === '42'"
    fields = {
        "url": {"url": url, "wait_for": {"script": has_data}},
        "goto": {"steps": [{"do": "goto", "url": url}, {"do": "wait_for", "script": has_data}]},
        "recording": {"recording": export(navigate(url), {"type": "waitForExpression", "expression": has_data})},
    }[opener]
    assert b"<title>42" in output(await job(**fields, output="content"))


async def test_each_url_is_opened_with_its_own_credentials(job, site):
    def greet(visit):
        if not (given := visit.headers["Authorization"]):
            return protected("")(visit)
        return f"{base64.b64decode(given.split()[1]).decode()} {visit.headers['X-Key']}"

    url = site.add("/", greet)
    steps = [
        *(evaluate(FETCH, "first", arg="/"), {"do": "goto", "url": with_credentials(url, "bob", "") + "?again#top"}),
        *(evaluate("document.body.innerText", "second"), evaluate(FETCH, "fetched", arg="/")),
        {"do": "download", "url": with_credentials(url, "eve", "3")},
    ]
    outcome = await job(url=url, auth={"username": "ada", "password": "1"}, headers={"X-Key": "k"}, steps=steps)
    assert result(outcome) == {"first": "ada:1 k", "second": "bob: k", "fetched": "bob: k"}
    assert outcome.captures[0].data == b"eve:3 k"


@pytest.mark.parametrize("scheme", [*CHALLENGES, "headers"])
async def test_a_submitted_document_shows_an_image_of_a_listed_origin(job, site, scheme):
    url = site.add("/logo.png", protected(image_reply(GREEN), scheme.replace("headers", "basic")))
    fields = {"headers": {"Authorization": f"Basic {TOKEN}"}} if scheme == "headers" else {"auth": AUTH}
    bundle = HtmlBundle(f"<body style=margin:0><img src={url}?v=1>".encode())
    outcome = await job(bundle=bundle, origins=[site.url("")], output="screenshot", **fields)
    assert (picture(outcome).getpixel((4, 4)), outcome.warnings) == (GREEN, [])


async def test_a_wrong_password_for_an_image_is_tried_once(job, site):
    bundle = HtmlBundle(f"<img src={site.add('/logo.png', protected(image_reply(GREEN)))}>".encode())
    outcome = await job(bundle=bundle, origins=[site.url("")], auth=AUTH | {"password": "wrong"}, output="screenshot")
    assert ("401" in warned(outcome, "resource_failed")[0], len(authorizations(site))) == (True, 1)


@pytest.mark.parametrize("scheme", ["basic", "digest", "headers"])
async def test_a_page_fetches_from_a_listed_api(job, other_site, scheme):
    url = cross_site(other_site.add("/data", protected(Reply("42", headers=CORS), scheme.replace("headers", "basic"))))
    fields = {"headers": {"Authorization": f"Basic {TOKEN}"}} if scheme == "headers" else {"auth": AUTH}
    post = "url => fetch(url, {method: 'POST', body: 'sent'}).then(response => response.text())"
    steps = [evaluate(FETCH, "got", arg=url), evaluate(post, "posted", arg=url)]
    outcome = await job("<body>", origins=[url.removesuffix("/data")], steps=steps, **fields)
    assert (result(outcome), other_site.visits[-1].body) == ({"got": "42", "posted": "42"}, b"sent")


async def test_a_request_that_needs_a_cors_preflight_is_authenticated(job, site, other_site):
    cors = {"Access-Control-Allow-Origin": site.url(""), "Access-Control-Allow-Headers": "Content-Type"}
    answer = protected(Reply("42", headers=cors), "digest")
    url = other_site.add("/data", lambda visit: Reply(headers=cors) if visit.method == "OPTIONS" else answer(visit))
    post = "url => fetch(url, {method: 'POST', headers: {'Content-Type': 'text/json'}}).then(answer => answer.text())"
    outcome = await job("<body>", auth=AUTH, origins=[other_site.url("")], steps=[evaluate(post, arg=url)])
    assert result(outcome) == {"value": "42"}


async def test_a_secret_serves_as_the_password_and_is_hidden(job):
    def echo(visit):
        return protected(f"You sent {visit.headers['Authorization']}")(visit)

    auth = {"username": USER, "secret": "web"}
    outcome = await job(echo, auth=auth, session={}, secrets={"web": PASSWORD}, output="content")
    assert b"You sent Basic [secret]" in output(outcome)
    assert cause(await job(echo, auth=auth, session={}, output="content")) == ("application", "unknown_secret")


async def test_the_password_is_hidden_in_errors_and_in_the_console_log(job):
    steps = [evaluate("text => { console.log(text); throw Error(text); }", arg=f"{PASSWORD} {TOKEN}")]
    outcome = await job("<body>", auth=AUTH, steps=steps, diagnostics=["console"])
    assert outcome.failure.message.endswith("[secret] [secret]")
    assert b"[secret] [secret]" in next(capture.data for capture in outcome.captures if capture.is_diagnostic)


@pytest.mark.parametrize("scheme", ["basic", "digest"])
async def test_a_trace_lacks_the_password(job, site, other_site, scheme):
    image = cross_site(other_site.add("/logo.png", protected(image_reply(GREEN), scheme)))
    site.add("/own.png", protected(image_reply(GREEN), scheme))
    page, origins = protected(f"<img src={image}><img src=/own.png>", scheme), [image.removesuffix("/logo.png")]
    outcome = await job(page, auth=AUTH, origins=origins, diagnostics=["trace"], output="screenshot")
    with zipfile.ZipFile(io.BytesIO(outcome.captures[-1].data)) as trace:
        text = b"".join(trace.read(name) for name in trace.namelist())
    assert f'"{scheme.title()} ***"'.encode() in text
    assert [hidden for hidden in (TOKEN, PASSWORD, "cnonce") if hidden.encode() in text] == []

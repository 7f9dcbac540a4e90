"""Sites under a private certificate authority, in a real Chromium."""

import asyncio
import hashlib
import os
import threading

import pytest
from websockets.asyncio.server import serve

from apps.browser.execution.attempt import run_attempt
from apps.browser.execution.context_pool import ContextPool
from apps.egress.route_rules import RouteRules
from apps.jobspec.artifact_files import open_content
from tests.apps.browser.support import (
    GREEN,
    build_lease,
    build_spec,
    click,
    coloured,
    eventually,
    image_reply,
    output,
    picture,
    result,
    script_reply,
    warned,
)
from tests.apps.egress.tls.support import (
    HTML,
    fetch_with_node,
    in_both_builds,
    permanent_failure,
    run_script,
    trusted_by_browser,
)
from tests.support.servers.proxies import HttpsProxy, InspectingProxy
from tests.support.servers.sites import Reply
from tests.support.servers.tls import EXPIRED, NOT_YET_VALID, HttpsSite, make_ca, make_self_signed, server_context

SETTING = "`trusted_cas` of route 'corp'"


@in_both_builds
async def test_a_page_and_all_that_it_loads_are_trusted(job, ca, site):
    async def greet(socket):
        await socket.send(f"hello {await socket.recv()}")

    with HttpsSite(ca.issue_server()) as secure, HttpsSite(ca.issue_server("other.localhost")) as other:
        elsewhere = f"https://other.localhost:{other.server_port}"
        other.add("/frame", "<script>parent.postMessage('frame', '*')</script>")
        other.add("/image", image_reply(GREEN))
        secure.add("/data", "data")
        secure.add("/worker.js", script_reply("fetch('/data').then(r => r.text()).then(postMessage)"))
        secure.add("/service.js", script_reply("oninstall = event => event.waitUntil(fetch('/data'))"))
        page = f"""<script>framed = new Promise(done => onmessage = event => done(event.data))</script>
            <iframe src="{elsewhere}/frame"></iframe><img src="{elsewhere}/image">"""
        async with serve(greet, "127.0.0.1", 0, ssl=server_context(ca.issue_server())) as sockets:
            script = f"""async () => {{
              const message = source => new Promise((done, fail) => {{
                source.onmessage = event => done(event.data);
                source.onerror = fail;
              }});
              const socket = new WebSocket("wss://127.0.0.1:{sockets.sockets[0].getsockname()[1]}");
              socket.onopen = () => socket.send("socket");
              const greeting = await message(socket);
              await navigator.serviceWorker.register("/service.js");
              await navigator.serviceWorker.ready;
              return [await framed, document.images[0].naturalWidth, await message(new Worker("/worker.js")), greeting];
            }}"""
            assert await run_script(job, secure.add("/", page), script) == ["frame", 8, "data", "hello socket"]
        assert picture(await job(site.add("/", coloured(GREEN)), output="screenshot")).getpixel((5, 5)) == GREEN


async def test_large_downloads_uploads_and_requests_of_functions_arrive_whole(job, ca):
    data = os.urandom(12_000_000)
    with HttpsSite(ca.issue_server()) as secure:
        secure.add("/file", Reply(data, content_type="application/octet-stream"))
        url = secure.add("/", "<a href=/file>file</a>")
        outcome = await job(url, steps=[{"do": "download", "selector": "a"}])
        assert [open_content(capture.data).read() for capture in outcome.captures] == [data]

        secure.add("/digest", lambda visit: hashlib.sha256(visit.body).hexdigest())
        script = """async () => {
          const body = await (await fetch("/file")).blob();
          return (await fetch("/digest", {method: "POST", body})).text();
        }"""
        assert await run_script(job, url, script) == hashlib.sha256(data).hexdigest()

        function = {"function": f"{fetch_with_node.__module__}:fetch_with_node", "params": {"url": url}}
        assert result(await job(**function)) == {"value": "<a href=/file>file</a>"}
        assert (await job(trusted_cas="", **function)).failure.code == "function_failed"


async def test_any_listed_certificate_is_an_authority(job, ca):
    issuing, alone, namesake = ca.issue_ca(), make_self_signed(), make_self_signed()
    for certificate, sends_intermediates, trusted in [
        (alone, True, namesake.pem + alone.pem),
        (issuing.issue_server(), True, ca.pem),
        (issuing.issue_server(), True, issuing.pem),
        (issuing.issue_server(), False, ca.pem + issuing.pem),
    ]:
        with HttpsSite(certificate, sends_intermediates=sends_intermediates) as secure:
            assert b"inside" in output(await job(secure.add("/", "inside"), trusted_cas=trusted, **HTML))


@pytest.mark.parametrize(
    ("issue", "issuer", "reason"),
    [
        (
            lambda ca: ca.issue_server("wiki.test"),
            "Example Root CA",
            "does not match the host (it is valid for wiki.test)",
        ),
        (lambda ca: ca.issue_server(days=EXPIRED), "Example Root CA", "it expired on 20"),
        (lambda ca: ca.issue_server(days=NOT_YET_VALID), "Example Root CA", "it is not valid before 20"),
        (lambda ca: ca.issue_ca(days=EXPIRED).issue_server(), "Example Issuing CA", "of its chain, has expired"),
        (lambda _: make_ca("Stranger").issue_server(), "Stranger", "unknown authority"),
        (lambda _: make_ca().issue_server(), "Example Root CA", "unknown authority"),
        (lambda _: make_self_signed(), "127.0.0.1", "self-signed"),
    ],
)
async def test_a_bad_certificate_is_refused_with_its_issuer_the_reason_and_the_setting(job, ca, issue, issuer, reason):
    with HttpsSite(issue(ca)) as secure:
        message = permanent_failure(await job(secure.add("/", "inside"), **HTML), "bad_certificate")
        assert f"“CN={issuer}”" in message and reason in message and SETTING in message
        assert not secure.visits


async def test_the_issuer_is_named_on_a_route_without_trusted_cas_however_the_site_is_reached(job, ca, site):
    with HttpsSite(ca.issue_server()) as secure:
        links = site.add("/", f"<a id=here href={secure.url()}>a</a> <a id=new href={secure.url()} target=_blank>b</a>")
        for url, work in [
            (secure.url(), HTML),
            (links, {"steps": [click("#here")], **HTML}),
            (links, {"steps": [{"do": "download", "url": secure.url()}]}),
            (links, {"steps": [{"do": "download", "selector": "#new"}]}),
        ]:
            message = permanent_failure(await job(url, trusted_cas="", **work), "bad_certificate")
            assert "“CN=Example Root CA”" in message and "unknown authority" in message and SETTING in message
        outcome = await job(site.add("/", f"<img src={secure.url()}>"), trusted_cas="", **HTML)
        assert SETTING in warned(outcome, "resource_failed")[0]


@in_both_builds
async def test_a_job_on_another_route_does_not_trust_the_site_at_the_same_time(job, ca):
    may_answer = threading.Event()
    with HttpsSite(ca.issue_server()) as secure:
        trusting = asyncio.create_task(job(secure.add("/slow", lambda _: may_answer.wait() and "inside"), **HTML))
        try:
            await eventually(lambda: secure.visits)
            for trusted in ("", make_ca("Another CA").pem):
                permanent_failure(await job(secure.add("/", "inside"), trusted_cas=trusted, **HTML), "bad_certificate")
        finally:
            may_answer.set()
        assert b"inside" in output(await trusting)


async def test_a_context_made_ahead_is_not_used_after_the_route_has_lost_its_authority(chromium, ca, site):
    with HttpsSite(ca.issue_server()) as secure:
        before, after = (
            build_spec(site, route=RouteRules(allow_private=("localhost",), trusted_cas=pem), url=secure.url(), **HTML)
            for pem in (ca.pem, "")
        )
        pool = ContextPool(chromium, lambda: None)
        pool.prepare_for(before)
        permanent_failure(await run_attempt(chromium, after, build_lease(), pool), "bad_certificate")
        assert await pool.take(before).close()


async def test_a_site_that_the_browser_trusts_is_passed_through(job, chromium):
    with HttpsSite(trusted_by_browser(chromium)) as public:
        assert b"outside" in output(await job(public.add("/", "outside"), **HTML))


async def test_a_proxy_that_inspects_tls_and_an_https_proxy_are_trusted(job, ca, site):
    with InspectingProxy(ca.issue_server()) as proxy:
        url = site.add("/", "inspected").replace("http:", "https:")
        assert b"inspected" in output(await job(url, proxy=proxy.url(), **HTML))
        message = permanent_failure(await job(url, proxy=proxy.url(), trusted_cas="", **HTML), "bad_certificate")
        assert "“CN=Example Root CA”" in message
    with HttpsProxy(ca.issue_server(), login=("user", "secret")) as proxy, HttpsSite(ca.issue_server()) as secure:
        assert b"inside" in output(await job(secure.add("/", "inside"), proxy=proxy.url(), **HTML))
        message = permanent_failure(await job(site.url(), proxy=proxy.url(), trusted_cas="", **HTML), "bad_certificate")
        assert message.startswith("The proxy https://127.0.0.1:") and SETTING in message and "secret" not in message

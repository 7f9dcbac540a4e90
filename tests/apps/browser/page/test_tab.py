"""Pages that redirect, fail, hang or misbehave."""

import asyncio
import socket

import pytest

from apps.core.failures import ErrorKind, Failure
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import (
    GREEN,
    RED,
    build_lease,
    build_spec,
    cause,
    click,
    coloured,
    evaluate,
    eventually,
    never,
    output,
    picture,
    redirect,
    result,
    run_spec,
    self_signed_site,
    start_driver,
    warned,
)
from tests.support.servers.sites import Reply


async def test_a_url_becomes_a_png(job):
    outcome = await job(coloured(GREEN), output="screenshot")
    assert picture(outcome).getcolors() == [(1280 * 720, GREEN)]
    assert [(capture.name, capture.content_type) for capture in outcome.captures] == [("screenshot.png", "image/png")]
    assert all(outcome.timings_ms[phase] > 0 for phase in ("context", "navigation", "work", "close"))
    assert (outcome.warnings, outcome.acted, outcome.session) == ([], False, None)
    assert outcome.traffic.connected >= 1


@pytest.mark.parametrize(
    "leaving",
    [
        "<script>location.replace('/next')</script>",
        "<script>onload = () => location.replace('/next')</script>",
        *(
            f"<script>onload = () => setTimeout(() => location.replace('/next'), {ms})</script>"
            for ms in (0, 15, 30, 60)
        ),
        "<meta http-equiv=refresh content='0;url=/next'>",
        "<meta http-equiv=refresh content='1;url=/next'>",
    ],
)
async def test_the_capture_is_of_the_page_that_it_settles_on(job, site, leaving):
    site.add("/next", "<meta http-equiv=refresh content='0;url=/last'>")
    site.add("/last", coloured(GREEN))
    outcome = await job(coloured(RED, leaving), output="screenshot")
    assert (picture(outcome).getpixel((9, 9)), outcome.warnings) == (GREEN, [])


@pytest.mark.parametrize(
    "staying",
    [
        "<meta http-equiv=refresh content='1'>",
        "<meta http-equiv=refresh content='600;url=/gone'>",
        "<script>onload = () => location = '/empty'</script>",
        "<script>onload = () => location = 'mailto:a@example.test'</script>",
        "<script>setInterval(() => history.replaceState(0, '', '#' + Math.random()), 20)</script>",
        "<script>setInterval(() => location.hash = Math.random(), 20)</script>",
        "<script>setInterval(() => fetch('/empty'), 200); fetch('/held')</script>",
        "<script>setTimeout = requestAnimationFrame = Promise = undefined</script>",
    ],
)
async def test_a_page_that_stays_busy_is_captured(job, site, staying):
    site.pages |= {"/empty": Reply(status=204), "/held": never}
    outcome = await job(coloured(GREEN, staying), output="screenshot", timeout_s=30)
    assert picture(outcome).getpixel((9, 9)) == GREEN


@pytest.mark.parametrize("stopping", ["stop()", "location = '/empty'"])
async def test_a_page_that_stops_its_own_loading_is_a_warning(job, site, stopping):
    site.add("/empty", Reply(status=204))
    assert warned(await job(f"top<script>{stopping}</script>rest", output="screenshot"), "page_truncated")


async def test_a_javascript_link_may_replace_the_document(job):
    steps = [click("a"), {"do": "expect", "text": "new"}]
    assert b"<body>new<" in output(await job("""<a href="javascript:'new'">old</a>""", steps=steps, output="content"))


async def test_a_page_that_may_not_run_scripts_is_captured(job):
    page = Reply(
        coloured(GREEN, "<p style='height:2000px'><script></script>"), headers={"Content-Security-Policy": "sandbox"}
    )
    assert picture(await job(page, output={"type": "screenshot", "full_page": True})).getpixel((9, 1900)) == GREEN


@pytest.mark.parametrize("reply", [Reply("gone", 404), Reply("", 404), Reply("broken", 500), Reply("", 503)])
async def test_an_error_status_fails_the_job_unless_accepted(job, reply):
    outcome = await job(reply, output="screenshot")
    assert (*cause(outcome), outcome.failure.status) == ("application", "http_error", reply.status)
    assert [capture.name for capture in outcome.captures] == ["failure.png"]
    assert output(await job(reply, output="screenshot", accept_status=[reply.status]))


async def test_an_error_page_is_found_however_it_is_reached(job):
    by_script = await job(
        "<script>onload = () => setTimeout(() => location = '/gone?key=k3y', 20)</script>", output="pdf"
    )
    assert cause(by_script) == ("application", "http_error")
    assert "/gone answered 404" in by_script.failure.message

    by_click = await job("<a href=/gone>go</a>", steps=[click("a"), evaluate("1")])
    assert (by_click.failure.status, by_click.failure.step, by_click.result) == (404, 1, {})


async def test_an_error_page_that_redirects_is_passed_through(job, site):
    site.add("/app", coloured(GREEN))
    outcome = await job(Reply("<script>location.replace('/app')</script>", 404), output="screenshot")
    assert picture(outcome).getpixel((9, 9)) == GREEN


async def test_each_network_fault_has_its_own_code(job, site):
    def cut_short(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 9999\r\n\r\n<p>half")

    loop = await job(redirect("/"), output="screenshot")
    assert (*cause(loop), loop.failure.permanent) == ("network", "redirect_loop", True)
    assert cause(await job(lambda visit: None, output="screenshot")) == ("network", "connection_reset")
    assert cause(await job(cut_short, output="screenshot")) == ("network", "connection_reset")
    assert cause(await job(redirect("file:///nothing"), output="content")) == ("network", "bad_redirect")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        outcome = await job(url=f"http://{address}/", route=RouteRules(allow_private=(address,)), output="screenshot")
    assert cause(outcome) == ("network", "connection_refused")


async def test_a_bad_certificate_is_permanent(job, tmp_path):
    with self_signed_site(tmp_path) as secure:
        route = RouteRules(allow_private=(secure.address,))
        outcome = await job(url=f"https://{secure.address}/", route=route, output="screenshot")
    assert (*cause(outcome), outcome.failure.permanent) == ("network", "bad_certificate", True)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (Reply(b"%PDF-1.4", content_type="application/pdf"), "not_a_page"),
        (Reply("a,b", headers={"Content-Disposition": "attachment; filename=a.csv"}), "not_a_page"),
        (Reply(status=204), "no_content"),
    ],
)
async def test_a_url_that_is_no_page(job, reply, code):
    assert cause(await job(reply, output="screenshot")) == ("application", code)


async def test_a_spinning_page_times_out_and_its_neighbour_succeeds(job, site):
    spinning, neighbour = await asyncio.gather(
        job("<script>onload = () => setTimeout(() => { for (;;); }, 50)</script>", output="screenshot", timeout_s=6),
        job(url=site.add("/fine", coloured(GREEN)), output="screenshot"),
    )
    assert cause(spinning) == ("timeout", "timeout")
    assert picture(neighbour).getpixel((9, 9)) == GREEN


async def test_a_timeout_names_what_held_the_load_event(job, site):
    site.add("/slow.png", never)
    page = coloured(GREEN, "<img src='/slow.png?token=t0ken'>")
    outcome = await job(page, output="screenshot", timeout_s=5)
    assert cause(outcome) == ("timeout", "timeout")
    assert outcome.failure.message.endswith(f"still loading {site.url('/slow.png')}.")
    assert output(await job(page, output="screenshot", wait_until="domcontentloaded"))


async def test_networkidle_waits_for_a_late_answer(job, site):
    site.add("/d", "late")
    late = (
        "<script>onload = () => setTimeout(async () => document.title = await (await fetch('/d')).text(), 99)</script>"
    )
    assert result(await job(late, wait_until="networkidle", steps=[evaluate("document.title")])) == {"value": "late"}


async def test_networkidle_needs_each_frame_to_have_been_quiet_once(job, site):
    site.pages |= {"/held": never, "/frame": "<script>onmessage = () => fetch('/held')</script>"}
    steps = [
        {"do": "goto", "url": site.url(), "wait_until": "networkidle"},
        evaluate("frames[0].postMessage(1); fetch('/held'); 1"),
        {"do": "goto", "url": site.url("/#next"), "wait_until": "networkidle"},
    ]
    assert result(await job("<iframe src=/frame></iframe>", steps=steps, timeout_s=30)) == {"value": 1}


async def test_a_network_that_is_never_idle_is_named(job, site):
    site.pages |= {"/held": never, "/frame": "<script>fetch('/held')</script>"}
    outcome = await job("<iframe src=/frame></iframe>", wait_until="networkidle", output="content", timeout_s=5)
    assert outcome.failure.message.endswith(f"The network was never idle. It was waiting for {site.url('/held')}.")


async def test_a_missing_icon_is_no_failed_resource(job):
    assert output(await job("<img src=/favicon.ico>", output="screenshot", fail_on=["resource_failed"]))


@pytest.mark.parametrize("laid_out", ["<script>document.body.offsetWidth</script>", ""])
async def test_a_font_that_never_answers_is_replaced(job, site, laid_out):
    site.add("/font.woff2", never)
    page = "<style>@font-face{font-family:x;src:url(/font.woff2)}body{font:200px x,serif}</style>HHH" + laid_out
    outcome = await job(page, output="screenshot")
    assert picture(outcome, "L").getextrema() == (0, 255)
    assert "/font.woff2 did not arrive" in warned(outcome, "resource_failed")[0]


async def test_a_page_that_eats_memory_crashes_alone(job):
    glutton = "<script>const kept = []; for (;;) kept.push(new Array(4e6).fill(0.5))</script>"
    assert cause(await job(glutton, output="screenshot")) == ("application", "page_crashed")
    assert output(await job("fine", output="screenshot"))


async def test_dialogs_are_answered_by_rule(job, site):
    page = "<script>alert(1); said = [confirm('sure?'), prompt('name?', 'Ada')]; onbeforeunload = () => 1</script>x"
    steps = [evaluate("said"), click("body"), {"do": "goto", "url": site.add("/next", "next")}]
    dismissed = await job(page, steps=steps, output="content")
    assert result(dismissed) == {"value": [False, None]}
    assert b"next" in output(dismissed)
    assert "The page's confirm was dismissed: sure?" in warned(dismissed, "dialog")
    assert result(await job(page, steps=steps, dialogs="accept")) == {"value": [True, "Ada"]}


async def test_windows_stop_at_the_page_limit(job):
    opening = "<script>for (let i = 0; i < {}; i++) open('about:blank')</script>".format
    outcome = await job(opening(20), output="screenshot")
    assert cause(outcome) == ("policy", "limit_exceeded")
    assert "`pages` is 10" in outcome.failure.message
    assert output(await job(opening(2), output="screenshot", limits=JobLimits(pages=3)))


@pytest.mark.parametrize("fail_on", [[], ["console_error"]])
async def test_a_flood_of_logs_leaves_the_driver_small(job, chromium, site, fail_on):
    driver = await start_driver(chromium, site)
    before = driver.memory_info().rss
    flood = "<script>n = 0; setInterval(() => console.log(String(n++).padEnd(1e6, 'x')), 5)</script>"
    assert output(
        await job(flood, steps=[{"do": "wait_for", "script": "n > 250"}], output="screenshot", fail_on=fail_on)
    )
    assert driver.memory_info().rss - before < 100 * MB


async def test_failed_resources_are_bounded_warnings_or_failures(job, site):
    page = "".join(f"<img src='/gone-{number}.png?key=k3y'>" for number in range(40))
    outcome = await job(page, output="screenshot")
    assert output(outcome)
    *named, more = warned(outcome, "resource_failed")
    assert (len(named), more) == (10, "There were more of these.")
    assert all(message.endswith(".png answered 404 Not Found.") for message in named)
    assert cause(await job(page, output="screenshot", fail_on=["resource_failed"])) == (
        "application",
        "resource_failed",
    )


@pytest.mark.parametrize(
    "script", ["console.error('b00m')", "throw new Error('b00m')", "Promise.reject(Error('b00m'))"]
)
async def test_console_errors_matter_only_when_asked(job, script):
    page = f"<script>{script}</script>"
    assert (await job(page, output="screenshot")).warnings == []
    outcome = await job(page, output="screenshot", fail_on=["console_error"])
    assert cause(outcome) == ("application", "console_error")
    assert "b00m" in outcome.failure.message


async def test_a_stopped_job_ends_with_the_reason(chromium, site):
    lease, reason = build_lease(), Failure(ErrorKind.APPLICATION, "cancelled", "Cancelled.")
    spec = build_spec(site, url=site.add("/", never), output="screenshot", timeout_s=3600)
    running = asyncio.create_task(run_spec(chromium, spec, lease))
    await eventually(lambda: site.visits)
    lease.stop(reason)
    outcome = await running
    assert (outcome.failure, outcome.closed, chromium.browser.contexts) == (reason, True, [])


async def test_a_lapsed_lease_reaches_no_site_and_leaves_no_context(chromium, site):
    outcome = await run_spec(chromium, build_spec(site, url=site.add("/", "hi"), output="pdf"), build_lease(0))
    assert (outcome.failure.code, outcome.closed) == ("lease_lapsed", True)
    assert (site.connections, chromium.browser.contexts) == (0, [])

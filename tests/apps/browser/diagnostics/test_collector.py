"""The console, failed requests and a trace, for jobs that ask."""

import json
import os
import zipfile

import pytest

from apps.browser.diagnostics import collector, traces
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.jobspec.artifact_files import open_content
from tests.apps.browser.support import GREEN, cause, click, coloured, never, output, picture, script_reply, warned
from tests.support.servers.sites import Reply

ALL = ["console", "failed_requests", "trace"]
NAMES = {"console.json", "failed-requests.json", "trace.zip"}


def kept(outcome):
    return {capture.name: capture.data for capture in outcome.captures if capture.is_diagnostic}


def entries(outcome, name, *fields):
    return [tuple(entry.get(field) for field in fields) for entry in json.loads(kept(outcome)[name])]


def trace(outcome):
    archive = zipfile.ZipFile(open_content(kept(outcome)["trace.zip"]))
    return {name: archive.read(name) for name in archive.namelist()}


def events(outcome):
    return [json.loads(line) for line in trace(outcome)["trace.trace"].splitlines()]


async def test_nothing_is_kept_unless_asked(job):
    assert kept(await job("<script>console.error(1)</script><img src=/gone>", output="screenshot")) == {}


async def test_the_console_has_what_pages_and_workers_say_and_where(job, site):
    site.add("/worker.js", script_reply("console.info('from a worker'); postMessage(1)"))
    page = """<script>console.log("one", 2, {three: 3});
    console.assert(true, "holds"); console.warn("x".repeat(1e6));
    done = false; new Worker("/worker.js").onmessage = () => setTimeout(() => done = true, 100);
    throw Error("b00m")</script>"""
    outcome = await job(page, wait_for={"script": "done"}, output="content", diagnostics=["console"])
    first, long, thrown, worker = entries(outcome, "console.json", "level", "text", "url", "line")
    assert first == ("log", "one 2 {three: 3}", site.url(), 1)
    assert long == ("warning", "x" * collector.MAX_TEXT_CHARACTERS + "…", site.url(), 2)
    assert (thrown[0], thrown[1].partition("\n")[0]) == ("uncaught", "Error: b00m")
    assert worker == ("info", "from a worker", site.url("/worker.js"), 1)
    assert (list(kept(outcome)), outcome.warnings) == (["console.json"], [])


@pytest.mark.parametrize("length", [1, 1500])
async def test_a_long_console_is_cut_with_a_warning(job, length):
    page = f"<script>for (let n = 0; n < 5000; n++) console.log('x'.repeat({length}))</script>"
    outcome = await job(page, output="content", diagnostics=["console"])
    count = len(entries(outcome, "console.json"))
    assert 500 < count <= collector.MAX_LOG_ENTRIES
    assert len(kept(outcome)["console.json"]) <= collector.MAX_LOG_BYTES
    assert warned(outcome, "diagnostics_cut") == [f"console.json has only the first {count} entries."]


async def test_each_failed_request_is_listed_with_its_cause(job, site, other_site):
    site.pages |= {"/held": never, "/fine": "fine", "/reset": lambda visit: None}
    urls = ["/fine", "/gone?key=k3y", "/reset", other_site.url("/denied")]
    page = f"""<img src=/blocked><script>done = false; fetch("/held");
    Promise.allSettled({urls}.map(url => fetch(url).then(response => response.text())))
      .then(() => done = true)</script>"""
    outcome = await job(page, wait_for={"script": "done"}, block=["image"], output="content", diagnostics=ALL[1:2])
    assert set(entries(outcome, "failed-requests.json", "url", "code", "status")) == {
        (site.url("/blocked"), "blocked", None),
        (site.url("/gone"), "http_error", 404),
        (site.url("/reset"), "connection_reset", None),
        (other_site.url("/denied"), "destination_denied", None),
        (site.url("/held"), "unanswered", None),
    }


async def test_no_secret_or_credential_is_kept(job, site):
    page = f"""<input oninput="console.log(value); fetch('/' + encodeURIComponent(value)).then(() => done = true)">
    <script>done = false; console.log("http://ada:passw0rd@{site.address}/a?token=t0ken")</script>"""
    steps = [{"do": "fill", "selector": "input", "secret": "pin"}, {"do": "wait_for", "script": "done"}]
    outcome = await job(page, steps=steps, session={}, secrets={"pin": "hunter 2&more"}, diagnostics=ALL[:2])
    assert entries(outcome, "console.json", "text")[:2] == [(site.url("/a"),), ("[secret]",)]
    assert entries(outcome, "failed-requests.json", "url") == [(site.url("/[secret]"),)]
    assert b"hunter" not in b"".join(kept(outcome).values())


async def test_a_job_with_an_identity_has_no_trace(job, site):
    outcome = await job("hi", session={}, output="screenshot", diagnostics=["trace"])
    assert (*cause(outcome), outcome.failure.permanent) == ("policy", "trace_refused", True)
    assert (outcome.captures, site.visits) == ([], [])


async def test_a_trace_has_the_actions_and_the_page_and_leaves_no_file(job, site, chromium):
    url = site.add("/", coloured(GREEN, "<p style='height:3000px'><button>Order</button>"))
    steps = [click("button"), {"do": "download", "url": site.add("/file", "mine"), "name": "trace.zip"}]
    outcome = await job(
        url=url.replace("//", "//ada:passw0rd@"),
        steps=steps,
        output={"type": "screenshot", "full_page": True},
        diagnostics=ALL,
    )
    assert picture(outcome).getpixel((9, 2900)) == GREEN
    assert {capture.name for capture in outcome.captures} == {"screenshot.png", "trace-2.zip", *NAMES}
    assert any(event.get("method") == "click" for event in events(outcome))
    assert any("Order" in str(event["snapshot"]) for event in events(outcome) if event["type"] == "frame-snapshot")
    assert not [name for name, data in trace(outcome).items() if b"passw0rd" in data or b"runner.py" in data]
    assert not [path for path in chromium.folder.rglob("*") if "trace" in path.name]


async def test_a_large_trace_is_cut_and_costs_the_job_none_of_its_room(job, site, monkeypatch):
    monkeypatch.setattr(traces, "MAX_TRACE_MB", 3)
    site.add("/noise", lambda visit: Reply(os.urandom(MB), content_type="application/octet-stream"))
    fetching = "async () => { for (let n = 0; n < 8; n++) await (await fetch('/noise')).arrayBuffer() }"
    steps = [{"do": "evaluate", "script": fetching}, {"do": "wait_for", "ms": 500}]
    outcome = await job("hi", steps=steps, output="content", diagnostics=["trace"], limits=JobLimits(artifacts_mb=1))
    assert output(outcome)
    assert events(outcome)
    assert MB < len(kept(outcome)["trace.zip"]) < 3 * MB
    assert warned(outcome, "diagnostics_cut") == ["trace.zip reached its limit of 3 MB, and lacks the rest."]


@pytest.mark.parametrize(
    ("ending", "status", "code"),
    [
        ("", 500, "http_error"),
        ("setTimeout(() => { for (;;); })", 200, "timeout"),
        ("setTimeout(() => { for (const kept = []; ;) kept.push(new Array(4e6).fill(0.5)) })", 200, "page_crashed"),
    ],
)
async def test_a_job_that_fails_has_them_all(job, ending, status, code):
    page = Reply(f"<script>console.log('last words'); {ending}</script>", status)
    timeout_s = 6 if code == "timeout" else 90
    outcome = await job(page, wait_for="#never", output="screenshot", diagnostics=ALL, timeout_s=timeout_s)
    assert (cause(outcome)[1], set(kept(outcome))) == (code, NAMES)
    assert ("last words",) in entries(outcome, "console.json", "text")
    assert any(event.get("text") == "last words" for event in events(outcome))

"""Every kind of hard page, shuffled among ordinary jobs, at the limit, in shared browsers."""

import contextlib
import io
import random
import socket
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pytest
from PIL import Image
from pypdf import PdfReader

from tests.apps.browser.capture.test_iframes import OBSERVED, SPIN, gap
from tests.apps.browser.capture.test_screenshots_and_pdfs import FULL_PAGE, NARROW, band, bands
from tests.apps.browser.support import (
    BLOBS,
    BLUE,
    BUFFERS,
    GREEN,
    RED,
    coloured,
    evaluate,
    hoarder,
    image_reply,
    never,
    redirect,
    script_reply,
    self_signed_site,
)
from tests.e2e.support import approve
from tests.faults import leftovers
from tests.support.servers.sites import Reply
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

PER_HOST, PER_GROUP, ORDINARY = 6, 3, 30
POLICY = """
routes:
  - {name: default, allow_private: %s}
profiles:
  - {name: tokyo, locale: ja-JP, timezone: Asia/Tokyo, approved: [{class: default, region: local, release: "%s"}]}
  - {name: berlin, locale: de-DE, timezone: Europe/Berlin, approved: [{class: default, region: local, release: "%s"}]}
classes:
  - {name: default, timeout_s: 110, limits: {artifacts_mb: 20}}
"""
FEED = """<div id=feed style="height:2000px"></div><script>onscroll = () => {
  if (scrollY + innerHeight > feed.offsetHeight - 50) feed.style.height = feed.offsetHeight + 1000 + "px";
}</script>"""
FLOOD = "let n = 0; setInterval(() => console.log(String(n++).padEnd(1e6, 'x')), 10)"
SEEN = "[navigator.language, Intl.DateTimeFormat().resolvedOptions().timeZone]"


@dataclass
class Case:
    job: dict
    error: str | None = None
    """Its kind and code."""
    warning: str | None = None
    shows: object = None
    """A function of the output's bytes, or of the result if there is no output."""
    status: int | None = None
    names: str = ""
    """The limit, in the error's message."""


def pixel(x, y, colour):
    return lambda data: Image.open(io.BytesIO(data)).getpixel((x, y))[:3] == pytest.approx(colour, abs=3)


def has_bands(count):
    def shows(data):
        image = Image.open(io.BytesIO(data)).convert("RGB")
        # JPEG blurs the rows where two bands meet.
        edge, tolerance = (0, 0) if data.startswith(b"\x89PNG") else (16, 2)
        strips = (image.crop((0, n * 1000 + edge, image.width, (n + 1) * 1000 - edge)) for n in range(count))
        return image.height == count * 1000 and all(
            extreme == pytest.approx(band(n), abs=tolerance)
            for n, strip in enumerate(strips)
            for extreme in zip(*strip.getextrema(), strict=True)
        )

    return shows


def is_red_a5_landscape(data):
    page = PdfReader(io.BytesIO(data)).pages[0]
    size = float(page.mediabox.width), float(page.mediabox.height)
    return size == pytest.approx((595, 420), abs=1.5) and b"1 0 0 rg" in page.get_contents().get_data()


def has_real_glyphs(data):
    text = PdfReader(io.BytesIO(data)).pages[0].extract_text()
    return all(character in text for character in "あع🧠")


def endless(visit):
    visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Disposition: attachment\r\n\r\n")
    while not visit.handler.server.closing.wait(0.02):
        visit.handler.wfile.write(bytes(1 << 20))


def hard_cases(site, deaf, secure):
    def at(page, **fields):
        return {"url": site.add(f"/page-{len(site.pages)}", page), "repeatable": True, **fields}

    def script(source, more=""):
        return coloured(GREEN, f"{more}<script>{source}</script>")

    site.pages |= {"/green": coloured(GREEN), "/held": never, "/red.png": image_reply(RED), "/loop": redirect("/loop")}
    site.pages |= {"/flood.js": script_reply(FLOOD)}
    green, crashed, whole = pixel(9, 9, GREEN), "application page_crashed", {"output": FULL_PAGE, "viewport": NARROW}
    until_done, leaving = {"wait_for": {"script": "done"}}, "onload = () => setTimeout(() => location.replace('/green')"
    foreign = f"<iframe style='border:0' src=//localhost:{site.server_port}/green></iframe>"
    font = "<style>@font-face{font-family:x;src:url(/held)}body{font:99px x,serif}</style><p>HHH"
    lazy = "<img loading=lazy src=/red.png style='display:block' width=99 height=99>"
    paper = "<style>@page{size:A5 landscape}</style>"
    attachment = Reply("a,b", headers={"Content-Disposition": 'attachment; filename="../../a.csv"'})
    return {
        "spins": Case(at(SPIN, wait_for={"ms": 200}, timeout_s=8), "timeout timeout"),
        "never settles": Case(at("hi", steps=[evaluate("new Promise(() => {})")], timeout_s=8), "timeout timeout"),
        "fills its heap": Case(at(script("for (const kept = []; ;) kept.push(new Array(4e6).fill(0.5))")), crashed),
        "hoards buffers": Case(at(hoarder(BUFFERS), **until_done), crashed),
        "hoards blobs": Case(at(hoarder(BLOBS), **until_done), crashed),
        **{
            f"leaves after {ms} ms": Case(at(coloured(RED, f"<script>{leaving}, {ms})</script>")), shows=green)
            for ms in (0, 30, 60)
        },
        "refreshes": Case(at(coloured(RED, "<meta http-equiv=refresh content='1;url=/green'>")), shows=green),
        "asks": Case(at(script("alert(1); confirm(2); prompt(3); onbeforeunload = () => 1")), None, "dialog", green),
        "opens windows": Case(
            at(script("for (let n = 0; n < 20; n++) open()")), "policy limit_exceeded", names="`pages`"
        ),
        "logs": Case(at(script(f"{FLOOD}; new Worker('/flood.js')"), wait_for={"ms": 1500}), shows=green),
        "polls": Case(
            at(script("setInterval(() => fetch('/green'), 200); fetch('/held')")), None, "not_settled", green
        ),
        "lacks its font": Case(at(coloured(GREEN, font)), None, "resource_failed", green),
        "is tall": Case(at(bands(80_000), **whole), shows=has_bands(80)),
        "is a tall JPEG": Case(
            at(bands(20_000), output={**FULL_PAGE, "format": "jpeg"}, viewport=NARROW), shows=has_bands(20)
        ),
        "is too tall": Case(
            at(bands(80_000), output={**FULL_PAGE, "format": "jpeg"}), "application too_large_for_jpeg", names="65500"
        ),
        "is lazy": Case(at(coloured(BLUE, gap(11_000) + lazy), **whole), shows=pixel(9, 11_050, RED)),
        "observes": Case(at(coloured(BLUE, gap(11_000) + OBSERVED), **whole), shows=pixel(9, 11_050, RED)),
        "embeds": Case(at(coloured(BLUE, gap(3000) + foreign), **whole), shows=pixel(9, 3050, GREEN)),
        "is endless": Case(at(coloured(GREEN, FEED), **whole), None, "page_truncated", green),
        "has its paper": Case(at(coloured(RED, paper), output="pdf"), shows=is_red_a5_landscape),
        "has three scripts": Case(at("<p>あ<p>ع<p>🧠", output="pdf"), shows=has_real_glyphs),
        "is gone": Case(at(Reply("gone", 404)), "application http_error", status=404),
        "is broken": Case(at(Reply("broken", 500)), "application http_error", status=500),
        "may be gone": Case(at(Reply(coloured(GREEN), 404), accept_status=[404]), shows=green),
        "is refused": Case({"url": f"http://{deaf}/"}, "network connection_refused"),
        "is not trusted": Case({"url": f"https://{secure}/"}, "network bad_certificate"),
        "loops": Case({"url": site.url("/loop")}, "network redirect_loop"),
        "is a PDF": Case(at(Reply(b"%PDF-1.4", content_type="application/pdf")), "application not_a_page"),
        "is an attachment": Case(at(attachment), "application not_a_page"),
        "is empty": Case(at(Reply(status=204)), "application no_content"),
        "is downloaded": Case({"steps": [{"do": "download", "url": at(attachment)["url"]}]}, shows=b"a,b".__eq__),
        "never ends": Case(
            {"steps": [{"do": "download", "url": at(endless)["url"]}]},
            "policy limit_exceeded",
            names="`artifacts_mb` is 20",
        ),
    }


def profile_cases(site):
    """They fill the host and wait for each other. Neither profile's jobs fill whole groups, so one group has both."""
    profiles = ["berlin"] * (PER_GROUP - 1) + ["tokyo"] * (PER_HOST - PER_GROUP + 1)
    own = {"tokyo": ["ja-JP", "Asia/Tokyo"], "berlin": ["de-DE", "Europe/Berlin"]}
    site.add("/seen.js", script_reply(f"postMessage({SEEN})"))
    site.add("/arrived", lambda _: str(len(site.visits_to("/profile"))))
    all_here = {"script": f"async () => await (await fetch('/arrived')).text() >= {PER_HOST}"}
    asking = "new Promise(done => new Worker('/seen.js').onmessage = event => done(event.data))"
    steps = [evaluate(SEEN, "page"), evaluate(asking, "worker"), evaluate(f"open().eval(`{SEEN}`)", "popup")]
    job = {"url": site.add("/profile", "hi"), "wait_for": all_here, "steps": steps, "repeatable": True}
    return {
        f"{name} {n}": Case(
            job | {"profile": name}, shows=lambda result, name=name: list(result.values()) == [own[name]] * 3
        )
        for n, name in enumerate(profiles)
    }


def have_met(first, second):
    began = max(datetime.fromisoformat(attempt["started_at"]) for attempt in (first, second))
    ended = min(datetime.fromisoformat(attempt["finished_at"]) for attempt in (first, second))
    return first["group"] == second["group"] and began < ended


def ordinary_cases(site):
    """Each has a colour of its own, so that none can pass with another's picture."""
    return {
        f"ordinary {n}": Case(
            {"url": site.add(f"/ordinary-{n}", coloured(band(n * 2)))}, shows=pixel(9, 9, band(n * 2))
        )
        for n in range(ORDINARY)
    }


def faults(api, name, case, job):
    error = job["error"] and f"{job['error']['kind']} {job['error']['code']}"
    if error != case.error:
        yield f"ended with {job['error'] or job['state']}"
    codes = [attempt["error_code"] for attempt in job["attempts"]]
    if error and error != "network connection_refused" and codes.count(job["error"]["code"]) > 1:
        yield f"was tried again: {codes}"
    if (case.error == "application page_crashed" or name.startswith("ordinary")) and len(codes) != 1:
        yield f"did not have one attempt: {codes}"
    if error and (job["error"]["status"] != case.status or case.names not in job["error"]["message"]):
        yield f"lacks its status or its limit: {job['error']}"
    if not error and {warning["code"] for warning in job["warnings"]} != {case.warning} - {None}:
        yield f"has the warnings {job['warnings']}"
    if any("/" in artifact["name"] for artifact in job["artifacts"]):
        yield "has a path for an artifact's name"
    if case.shows and not error:
        made = [api.get(f"jobs/{job['id']}/artifacts/{artifact['name']}").content for artifact in job["artifacts"]]
        if not case.shows(made[0] if made else job["result"]):
            yield "shows the wrong thing"


@pytest.fixture(scope="module")
def system():
    with System() as running:
        yield running


def allow(system, *addresses):
    [(release,)] = system.sql("SELECT name FROM policies_release")
    system.cli("apply", "-", input=POLICY % (list(addresses), release, release))


def test_each_hard_page_has_its_outcome_and_every_ordinary_job_succeeds(system, site, tmp_path):
    with contextlib.ExitStack() as stack:
        secure, deaf = stack.enter_context(self_signed_site(tmp_path)), stack.enter_context(socket.socket())
        deaf.bind(("127.0.0.1", 0))
        refusing = f"127.0.0.1:{deaf.getsockname()[1]}"
        allow(system, site.address, f"localhost:{site.server_port}", refusing, secure.address)
        approve(system, "default", PER_HOST, PER_GROUP)
        cases = list((hard_cases(site, refusing, secure.address) | ordinary_cases(site)).items())
        random.Random(7).shuffle(cases)
        cases = [*profile_cases(site).items(), *cases]
        accepted = [system.api.post("jobs", json=case.job) for _, case in cases]
        assert [response.text for response in accepted if response.status_code != 202] == []
        wait = {"Prefer": f"wait={PATIENCE_S - 10}"}
        jobs = [system.api.get(f"jobs/{response.json()['id']}", headers=wait).json() for response in accepted]

    problems = [
        (name, list(faults(system.api, name, case, job))) for (name, case), job in zip(cases, jobs, strict=True)
    ]
    assert {name: wrong for name, wrong in problems if wrong} == {}
    tokyo, berlin = (
        [job["attempts"][-1] for (_, case), job in zip(cases, jobs, strict=True) if case.job.get("profile") == name]
        for name in ("tokyo", "berlin")
    )
    assert any(have_met(first, second) for first in tokyo for second in berlin)
    at_once = """SELECT max(count) FROM (SELECT count(*)
        FROM jobs_lease a JOIN jobs_attempt began ON began.id = a.attempt_id,
        jobs_lease b JOIN jobs_attempt other ON other.id = b.attempt_id
        WHERE began.started_at >= other.started_at AND began.started_at < b.ended_at AND {} GROUP BY a.id) counts"""
    assert system.sql(at_once.format("true")) == [(PER_HOST,)]
    assert system.sql(at_once.format("a.group_id = b.group_id")) == [(PER_GROUP,)]
    until(lambda: system.api.get("leases?live=true").json()["results"] == [], PATIENCE_S)
    assert system.sql("SELECT reason FROM fleet_group WHERE reason IN ('browser_lost', 'context_stuck')") == []
    until(lambda: not system.sql("SELECT id FROM jobs_attempt WHERE has_stray_files"), PATIENCE_S)
    stored = {str(path.relative_to(system.database.artifacts)) for path in system.database.artifacts.glob("*/*")}
    assert list(leftovers.in_storage(system, stored)) == []
    assert list(leftovers.of_closed_groups(system)) == []
    for (folder,) in system.sql("SELECT folder FROM fleet_group WHERE state = 'active'"):
        assert list(Path(folder, "downloads").iterdir()) == []

"""Which pages skip the wait for a late redirect. The wait is made long, so that a missed redirect shows."""

import pytest

from apps.browser.page import tab
from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.support import click, output, script_reply
from tests.support.servers.sites import Reply

GO = "location.replace('/next')"
BOUND = "location.replace.bind(location, '/next')"


@pytest.mark.parametrize(
    "html",
    [
        "<h1>Plain</h1>",
        "<h1>Plain</h1><script>document.title = 6 * 7</script>",
        "Plain<script>onresize = () => 0; clearTimeout(setTimeout(() => 0)); setTimeout(() => 0, 4e6)</script>",
        "<h1>Plain</h1><script src=/small.js></script><link rel=stylesheet href='data:text/css,p{}'>",
    ],
)
async def test_a_page_whose_scripts_cannot_run_again_is_not_waited_for(job, site, monkeypatch, html):
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 3_600_000)
    site.add("/small.js", script_reply("document.querySelector('h1').append('!')"))
    assert b"Plain" in output(await job(html, output="content", wait_until="load"))


async def test_nor_is_a_submitted_document(job, monkeypatch):
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 3_600_000)
    assert b"Plain" in output(
        await job(bundle=HtmlBundle(b"<h1>Plain</h1>"), output="content", wait_until="load", timeout_s=20)
    )


async def test_nor_is_a_page_that_a_step_leads_to(job, site, monkeypatch):
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 3_600_000)
    site.add("/next", "<h1>Plain</h1>")
    assert b"Plain" in output(
        await job("<a href=/next>go</a>", steps=[click("a")], output="content", wait_until="load", timeout_s=20)
    )


async def test_a_page_is_not_judged_by_a_request_that_gave_no_document(job, site, monkeypatch):
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 3000)
    site.pages |= {"/empty": Reply(status=204), "/next": "Arrived"}
    page = f"<script>onload = () => {{ location = '/empty'; scheduler.postTask({BOUND}, {{delay: 1500}}) }}</script>"
    assert b"Arrived" in output(await job(page, output="content", wait_until="load"))


LATE = [
    f'setTimeout("{GO}", 400)',
    f"window['set' + 'Timeout'](`{GO}`, 400)",
    f"scheduler.postTask({BOUND}, {{delay: 400}})",
    f"AbortSignal.timeout(400).onabort = {{go() {{ {GO} }}}}.go",
    f"(async () => {{ await fetch('/slow'); {GO} }})()",
    f"requestAnimationFrame({{go(at) {{ at > 400 ? {GO} : requestAnimationFrame(arguments.callee) }}}}.go)",
    f"app = {{go() {{ performance.now() > 900 ? {GO} : requestIdleCallback(app.go) }}}}; requestIdleCallback(app.go)",
]


@pytest.mark.parametrize(
    "html",
    [
        *(f"<script>{script}</script>" for script in LATE),
        "<script src=/late.js></script>",
        f"<script>new Worker('/spin.js'); scheduler.postTask({BOUND}, {{delay: 400}})</script>",
        f"<script>setTimeout(`{GO}`, 400); document.currentScript.remove()</script>",
        f"<script>scheduler.postTask({BOUND}, {{delay: 400}}); document.currentScript.remove()</script>",
        f'<script src="data:,scheduler.postTask({BOUND}, {{delay: 400}})"></script>',
        f'<body onload="scheduler.postTask({BOUND}, {{delay: 400}})">',
        f'<iframe srcdoc="<script>setTimeout(`top.{GO}`, 400)</script>"></iframe>',
    ],
)
async def test_any_other_is(job, site, monkeypatch, html):
    monkeypatch.setattr(tab, "REDIRECT_WAIT_MS", 2000)
    site.add("/late.js", script_reply(LATE[2]))
    site.add("/spin.js", script_reply("for (;;);"))
    site.add("/slow", lambda visit: site.closing.wait(0.4) or "")
    site.add("/next", "Arrived")
    assert b"Arrived" in output(await job(html, output="content", wait_until="load"))

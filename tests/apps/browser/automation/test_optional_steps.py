"""Steps that are skipped if their element does not appear."""

import pytest

from apps.core.errors import Invalid
from apps.jobspec.login import Login
from apps.jobspec.validation import validate_model
from apps.jobspec.work import Work
from tests.apps.browser.support import cause, click, evaluate, output, result
from tests.support.factories.recordings import export, navigate, on
from tests.support.servers.shop import PASSWORD, Shop

BRIEFLY = {"optional": True, "timeout_s": 0.1}
PATIENTLY = {"optional": True, "timeout_s": 60}
LATE_BANNER = """<button id=accept hidden onclick="this.outerHTML = '<p>Accepted'">Accept</button>
<script>setTimeout(() => accept.hidden = false, 500)</script>"""
DISMISSED_BANNERS = """<button id=hidden hidden>A</button>
<button id=faded style="opacity:0;pointer-events:none">B</button>
<div style="position:fixed;bottom:0;transform:translateY(100%)"><button id=moved>C</button></div>
<iframe id=closed hidden srcdoc="<button>D</button>"></iframe><iframe id=empty></iframe><meta name=kind content=shop>"""


def extract(selector, name, **more):
    return {"do": "extract", "selector": selector, "as": name, **more}


async def test_steps_whose_element_is_absent_or_hidden_are_skipped_and_have_not_acted(job):
    steps = [
        *(click(selector) for selector in ("#absent", "#hidden", "#faded", "#moved")),
        *(click("button", frame=frame) for frame in ("#absent", "#closed", "#empty")),
        {"do": "fill", "selector": "#absent", "value": "a"},
        {"do": "wait_for", "text": "Absent"},
        {"do": "expect", "selector": "#absent", "text": "a"},
        {"do": "screenshot", "selector": "#absent"},
        {"do": "download", "selector": "#absent"},
        evaluate("1", "script", frame="#absent"),
        extract("#absent", "absent"),
    ]
    there = extract("meta", "kind", attribute="content", optional=True)
    outcome = await job(DISMISSED_BANNERS, steps=[*(step | BRIEFLY for step in steps), there])
    assert result(outcome) == {"script": None, "absent": None, "kind": "shop"}
    assert (outcome.acted, outcome.captures, outcome.warnings) == (False, [], [])


@pytest.mark.parametrize("frame", [{}, {"frame": "iframe"}])
async def test_an_element_that_appears_late_is_used(job, site, frame):
    page = f"<iframe src={site.add('/banner', LATE_BANNER)}></iframe>" if frame else LATE_BANNER
    outcome = await job(page, steps=[click("#accept", **PATIENTLY, **frame), extract("p", "text", **frame)])
    assert (result(outcome), outcome.acted) == ({"text": "Accepted"}, True)


async def test_the_wait_leaves_the_job_time_to_finish(job, monkeypatch):
    monkeypatch.setattr("apps.browser.automation.optional_steps.RESERVED_S", 3600)
    assert b"Shop" in output(await job("Shop", steps=[click("#a", **PATIENTLY)], output="content", timeout_s=12))


@pytest.mark.parametrize(
    ("step", "code"),
    [
        (click("p"), "step_failed"),
        (click("p >>> ["), "step_failed"),
        (click("p", frame="button"), "step_failed"),
        (click("button"), "step_timeout"),
        ({"do": "expect", "selector": "button", "text": "Pay"}, "expectation_failed"),
    ],
)
async def test_other_failures_still_fail_the_job(job, step, code):
    timeout_s = 60 if code == "step_failed" else 1
    outcome = await job("<p>1<p>2<button disabled>Wait</button>", steps=[step | PATIENTLY | {"timeout_s": timeout_s}])
    assert (cause(outcome)[1], outcome.failure.step) == (code, 1)


async def test_a_recorded_step_can_be_optional(job, site):
    skipped = [on("click", selector, optional=True, timeout=100) for selector in ("#absent", "#moved")]
    skipped.append(on("click", "button", optional=True, timeout=100, target="https://consent.example/"))
    opening = navigate(site.add("/", DISMISSED_BANNERS + LATE_BANNER))
    outcome = await job(recording=export(opening, *skipped))
    assert (outcome.failure, outcome.acted) == (None, False)
    accept = on("click", "aria/Accept", optional=True, timeout=60_000)
    assert b"<p>Accepted</p>" in output(await job(recording=export(opening, accept), output="content"))


async def test_a_skipped_click_neither_submits_a_login_nor_keeps_a_job_from_logging_in(job, site):
    shop, banner = Shop(site), click("#accept", **BRIEFLY)
    login = shop.login(logged_out="#password")
    own = {
        "session": {},
        "secrets": {"password": PASSWORD},
        "login": Login.model_validate(login | {"steps": [banner, *login["steps"]]}),
    }
    site.add("/open", "<p>Welcome")
    steps = [banner, {"do": "goto", "url": site.url("/account")}, extract("h1", "heading")]
    outcome = await job(url=site.url("/open"), steps=steps, **own)
    assert (result(outcome), outcome.logged_in, shop.tries) == ({"heading": "Your account"}, True, 1)


@pytest.mark.parametrize(
    "step",
    [
        {"do": "goto", "url": "https://a.example"},
        {"do": "pdf"},
        {"do": "screenshot"},
        {"do": "wait_for", "ms": 1},
        {"do": "expect", "text": "Paid"},
        {"do": "press", "key": "Enter"},
        evaluate("1"),
        navigate("https://a.example"),
        on("waitForElement", "p"),
    ],
)
def test_a_step_without_an_element_cannot_be_optional(step):
    steps = [step | {"optional": True}]
    with pytest.raises(Invalid, match="`optional`"):
        validate_model(Work, {"steps": steps} if "do" in step else {"recording": export(*steps)})

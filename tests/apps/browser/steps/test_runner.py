"""Each kind of step, run on a real page."""

import pytest

from apps.core.job_limits import JobLimits
from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.support import (
    RED,
    cause,
    click,
    evaluate,
    eventually,
    image_reply,
    output,
    png,
    redirect,
    result,
    warned,
)
from tests.support.servers.sites import Reply

FORM = """<title>Order</title><form action=/sent><input name=who><select name=size>
<option value=s>Small<option value=l>Large
</select><input type=checkbox name=gift></form><button disabled>No</button><p hidden>Hidden</p>
<span onmouseover="this.textContent='over'">out</span><ul><li id=a>One<li>Two</ul><div style="height:3000px"></div>"""


def attachment(name, body="a,b"):
    return Reply(body, content_type="text/csv", headers={"Content-Disposition": f'attachment; filename="{name}"'})


async def test_a_form_is_filled_and_sent(job, site):
    site.add("/sent", "<h1>Thanks</h1>")
    outcome = await job(
        FORM,
        steps=[
            {"do": "hover", "selector": "span"},
            {"do": "extract", "selector": "span", "as": "hovered"},
            {"do": "extract", "selector": "li", "all": True, "as": "items"},
            {"do": "extract", "selector": "li", "all": True, "attribute": "id", "as": "ids"},
            {"do": "fill", "selector": "[name=who]", "value": "Zoë '\"<"},
            {"do": "extract", "selector": "input", "property": "value", "as": "who"},
            {"do": "select", "selector": "select", "label": "Large"},
            click("[name=gift]"),
            {"do": "expect", "selector": "[name=gift]", "state": "checked", "title": "Order"},
            {"do": "expect", "selector": "li", "count": 2, "text": "Two"},
            {"do": "scroll", "to": "bottom"},
            evaluate("scrollY > 2000", "scrolled"),
            {"do": "press", "selector": "[name=who]", "key": "Enter"},
            {"do": "wait_for", "url": "/sent?*size=l*"},
            {"do": "expect", "text": "Thanks"},
            {"do": "screenshot", "name": "done"},
            {"do": "screenshot", "name": "done.png"},
            {"do": "pdf"},
        ],
    )
    assert result(outcome) == {
        "hovered": "over",
        "items": ["One", "Two"],
        "ids": ["a", None],
        "who": "Zoë '\"<",
        "scrolled": True,
    }
    assert site.visits_to("/sent")[0].target == "/sent?who=Zo%C3%AB+%27%22%3C&size=l&gift=on"
    assert [capture.name for capture in outcome.captures] == ["done.png", "done-2.png", "step-18.pdf"]
    assert outcome.acted


@pytest.mark.parametrize(
    ("step", "code", "words"),
    [
        (click("#none", timeout_s=1), "step_timeout", "waiting for `#none`. Nothing matches it."),
        (click("button", timeout_s=1), "step_timeout", "It is disabled."),
        (click("p", timeout_s=1), "step_timeout", "It is not visible."),
        (click("li"), "step_failed", "matches 2 elements"),
        (click("li[["), "step_failed", "li[["),
        (click("a", frame="ul"), "step_failed", "`ul` is not a frame"),
        ({"do": "press", "key": "Entr"}, "step_failed", 'Unknown key: "Entr"'),
        ({"do": "expect", "selector": "#a", "text": "Six", "timeout_s": 2}, "expectation_failed", 'it shows "One"'),
        ({"do": "wait_for", "text": "Hidden", "timeout_s": 1}, "step_timeout", '"Hidden" to be visible'),
        (evaluate("null.x"), "script_error", "TypeError: Cannot read properties of null"),
        (evaluate("a = {}; a.a = [a]; a"), "result_invalid", "refers to itself"),
        (evaluate("document.body"), "result_invalid", "holds an element"),
        (evaluate("a = []; for (i = 0; i < 1e5; i++) a = [a]; a"), "limit_exceeded", "`json_depth` is 64"),
        (evaluate("'é'.repeat(3e6)"), "limit_exceeded", "`result_mb` is 5"),
        (evaluate("new Array(1e9)"), "limit_exceeded", "`result_mb` is 5"),
    ],
)
async def test_a_failed_step_gives_its_number_its_cause_and_a_picture(job, step, code, words):
    outcome = await job(FORM, steps=[{"do": "scroll", "y": 1}, step, evaluate("1", "later")], output="pdf")
    failure = outcome.failure
    assert (failure.code, failure.step, outcome.result) == (code, 2, {})
    assert failure.message.startswith(f"Step 2 ({step['do']}): ")
    assert words in failure.message
    assert not any(noise in failure.message for noise in ("Call log", "Locator.", "Frame.", "UtilityScript"))
    assert [capture.name for capture in outcome.captures] == ["failure.png"]


async def test_a_late_element_and_the_text_of_an_svg_are_read(job):
    page = (
        "<svg><text y=20>Sum</text></svg><script>setTimeout(() => document.body.innerHTML += '<p>Late', 400)</script>"
    )
    steps = [{"do": "expect", "selector": "text", "text": "Sum"}, {"do": "extract", "selector": "p", "as": "late"}]
    assert result(await job(page, steps=steps)) == {"late": "Late"}


async def test_a_step_that_waits_out_the_jobs_time_is_named(job):
    outcome = await job("hi", steps=[evaluate("new Promise(() => {})")], timeout_s=5)
    assert (*cause(outcome), outcome.failure.step, outcome.acted) == ("timeout", "timeout", 1, True)
    assert "more than 5 s. It was waiting for the script to finish." in outcome.failure.message


async def test_a_job_has_not_acted_before_its_first_acting_step(job):
    outcome = await job(FORM, steps=[{"do": "expect", "title": "Other", "timeout_s": 0.2}, click("span")])
    assert (outcome.failure.step, outcome.acted) == (1, False)


async def test_too_many_steps_are_refused_before_any(job, site):
    outcome = await job(FORM, steps=[click("span")] * 3, limits=JobLimits(steps=2))
    assert (cause(outcome), site.visits) == (("policy", "limit_exceeded"), [])


async def test_values_are_strict_json(job):
    scripts = {
        "[NaN, -Infinity, undefined, () => 1, new Date(NaN)]": [None] * 5,
        "undefined": None,
        "{at: new Date(0), no: undefined}": {"at": "1970-01-01T00:00:00.000Z", "no": None},
        "2n ** 70n": "1180591620717411303424",
        "[new Map([['a', new Set([1])]]), new Uint8Array([7])]": [{"a": [1]}, [7]],
        "shared = {a: 1}; [shared, shared]": [{"a": 1}, {"a": 1}],
        "'a\\0b\\ud800😀'": "a\0b\ufffd😀",
        "async function (arg) { return arg.n + 1 } ": 2,
        "function two() { return 2 }\nif (true) { two() }": 2,
        "await Promise.resolve(3)": 3,
        "const n = await arg.n; return n + 3": 4,
        "async ({n}) => n // a comment": 1,
        "/* first */ (function () { return 5 });": 5,
        "window.print = () => { window.called = true }": None,
        "window.print": None,
        "const f = () => { window.called = true }; f": None,
        "'called' in window": False,
    }
    steps = [evaluate(script, str(at), arg={"n": 1}) for at, script in enumerate(scripts)]
    strict_page = Reply(
        "hi", headers={"Content-Security-Policy": "default-src 'none'; require-trusted-types-for 'script'"}
    )
    assert list(result(await job(strict_page, steps=steps)).values()) == list(scripts.values())


async def test_an_argument_arrives_whole_although_it_is_sent_in_parts(job):
    step = evaluate("({text}) => [text.length, text.replaceAll('é😀', '')]", arg={"text": "é😀" * 200_000 + "end"})
    assert result(await job("hi", steps=[step])) == {"value": [600_003, "end"]}


async def test_the_next_step_runs_on_the_page_that_a_script_leads_to(job, site):
    site.add("/next", lambda visit: site.closing.wait(0.3) or "<title>Next</title>")
    steps = [{"do": "evaluate", "script": "location = '/next'"}, evaluate("document.title")]
    assert result(await job("<title>First</title>", steps=steps)) == {"value": "Next"}


async def test_each_script_runs_once_in_the_current_document_and_as_a_user_gesture(job, site):
    strict = site.add(
        "/strict", Reply("<title>Strict</title>", headers={"Content-Security-Policy": "default-src 'none'"})
    )
    state = "[document.title, window.runs = (window.runs ?? 0) + 1, navigator.userActivation.isActive]"
    steps = [
        evaluate(state, "first"),
        evaluate(state, "second"),
        click("a"),
        {"do": "expect", "title": "Written"},
        evaluate(state, "written"),
        {"do": "goto", "url": strict},
        evaluate(state, "strict"),
    ]
    outcome = await job("""<title>One</title><a href="javascript:'<title>Written</title>'">Write</a>""", steps=steps)
    assert result(outcome) == {
        "first": ["One", 1, True],
        "second": ["One", 2, True],
        "written": ["Written", 1, True],
        "strict": ["Strict", 1, True],
    }


async def test_the_job_waits_for_its_condition(job):
    page = "<p hidden></p><script>setTimeout(() => document.body.innerHTML += '<p>ready</p>', 400)</script>"
    assert b'<p hidden=""></p><script>' in output(await job(page, wait_for="p", output="content"))
    assert result(await job(page, wait_for="p", steps=[evaluate("document.body.innerText")])) == {"value": "ready"}


@pytest.mark.parametrize("script", ["async () => false", "fetch('/gone').then(response => response.ok)", "await 0"])
async def test_a_script_that_promises_something_false_is_waited_for(job, script):
    outcome = await job("hi", steps=[{"do": "wait_for", "script": script, "timeout_s": 1}])
    assert cause(outcome) == ("timeout", "step_timeout")


@pytest.mark.parametrize(
    "script",
    [
        "window.ready",
        "async () => window.ready",
        "await window.ready",
        "location.pathname == '/next' ? window.ready : new Promise(() => {})",
    ],
)
async def test_a_script_is_waited_for_under_a_strict_policy_and_across_a_navigation(job, site, script):
    strict = {"Content-Security-Policy": "script-src 'unsafe-inline'"}
    site.add("/next", Reply("<script>ready = () => false</script>", headers=strict))
    page = Reply("<script>setTimeout(() => location = '/next', 500)</script>", headers=strict)
    assert result(await job(page, wait_for={"script": script}, steps=[evaluate("location.pathname")])) == {
        "value": "/next"
    }


async def test_a_condition_that_throws_fails_the_job(job):
    assert cause(await job("hi", wait_for={"script": "navigator.none()"})) == ("application", "wait_failed")


@pytest.mark.parametrize("how", ["download", "target=_blank", "download target=_blank"])
@pytest.mark.parametrize("body", ["", "gone"])
async def test_a_link_to_a_file_that_is_gone_gives_the_status(job, site, how, body):
    site.add("/gone", Reply(body, 404))
    outcome = await job(f"<a href=/gone {how}>a</a>", steps=[{"do": "download", "selector": "a"}], timeout_s=20)
    assert (*cause(outcome), outcome.failure.status) == ("application", "http_error", 404)


async def test_a_link_that_names_its_file_is_fetched_once_as_the_page_would(job, site):
    site.pages |= {"/plain": Reply("a,b", content_type="text/plain"), "/named": attachment("site.csv")}
    page = """<a id=a href=/plain download="café.csv">a</a><a id=b href=/named download=link.csv>b</a>
    <p onclick="Object.assign(document.createElement('a'), {href: window.URL.createObjectURL(
    new Blob(['a,b'])),
    download: 'blob.csv'}).click()">c</p>"""
    steps = [{"do": "download", "selector": selector} for selector in ("#a", "#b", "p")]
    outcome = await job(page, steps=steps, headers={"X-Key": "1"})
    assert [(capture.name, capture.data) for capture in outcome.captures] == [
        (name, b"a,b") for name in ("café.csv", "site.csv", "blob.csv")
    ]
    (visit,) = site.visits_to("/plain")
    assert (visit.headers["Referer"], visit.headers["X-Key"]) == (site.url(), "1")


@pytest.mark.parametrize("how", ["download", "", "target=_blank"])
async def test_an_asset_can_be_downloaded(job, how):
    html, steps = f"<a href=a.csv {how}>a</a>".encode(), [{"do": "download", "selector": "a"}]
    outcome = await job(bundle=HtmlBundle(html, {"a.csv": b"a,b"}), steps=steps, timeout_s=20)
    assert (outcome.failure, [(capture.name, capture.data) for capture in outcome.captures]) == (
        None,
        [("a.csv", b"a,b")],
    )
    assert cause(await job(bundle=HtmlBundle(html), steps=steps)) == ("application", "asset_missing")


async def test_steps_reach_into_frames(job, site):
    site.pages |= {"/outer": "<iframe src=/inner></iframe>", "/inner": "<button onclick='this.append(1)'>n</button>"}
    frame = ["#outer", "iframe"]
    steps = [click("button", frame=frame), {"do": "extract", "selector": "button", "frame": frame, "as": "text"}]
    assert result(await job("<iframe id=outer src=/outer></iframe>", steps=steps)) == {"text": "n1"}


async def test_a_job_goes_on_in_a_window_until_it_closes(job, site):
    site.add("/login", "<title>Login</title><button onclick='window.close()'>Done</button>")
    steps = [
        click("#login", popup=True),
        evaluate("document.title", "in"),
        click("button"),
        {"do": "expect", "title": "Shop"},
    ]
    page = """<title>Shop</title><a id=login onclick="window.open('/login')">in</a>
    <a id=gone href=/gone target=_blank>x</a>"""
    assert result(await job(page, steps=steps)) == {"in": "Login"}
    assert (await job(page, steps=[click("#gone", popup=True)])).failure.status == 404


async def test_downloads_become_artifacts_with_safe_names(job, site):
    site.pages |= {"/file": attachment("../../up.csv"), "/moved": redirect("/a.png"), "/a.png": image_reply(RED)}
    page = "<title>Files</title><a id=a href=/file>a</a><a id=b href=/file target=_blank>b</a>"
    steps = [
        {"do": "download", "selector": "#a"},
        {"do": "download", "selector": "#b", "name": "b.csv"},
        {"do": "download", "url": site.url("/moved")},
        {"do": "download", "url": site.add("/page.html", "<p>kept")},
        evaluate("document.title"),
    ]
    outcome = await job(page, steps=steps)
    assert result(outcome) == {"value": "Files"}
    first, *others = outcome.captures
    assert (first.data, "/" in first.name, first.name.endswith("up.csv")) == (b"a,b", False, True)
    assert [(capture.name, capture.content_type, capture.data) for capture in others] == [
        ("b.csv", "text/csv", b"a,b"),
        ("a.png", "image/png", png(RED)),
        ("page.html", "text/html", b"<p>kept"),
    ]


async def test_a_download_that_fails_says_how(job, site):
    def broken(visit):
        visit.handler.wfile.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: application/zip\r\nContent-Length: 99999\r\n\r\nPK"
        )

    assert (await job(steps=[{"do": "download", "url": site.url("/gone")}])).failure.status == 404
    assert (await job("<a href=/gone>a</a>", steps=[{"do": "download", "selector": "a"}])).failure.status == 404
    outcome = await job(steps=[{"do": "download", "url": site.add("/broken", broken)}])
    assert cause(outcome) == ("network", "download_failed")


async def test_an_endless_download_stops_at_the_limit_and_leaves_no_file(job, site, chromium):
    def endless(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: application/zip\r\n\r\n")
        while not site.closing.wait(0.005):
            visit.handler.wfile.write(bytes(100_000))

    outcome = await job(
        steps=[{"do": "download", "url": site.add("/endless", endless)}], limits=JobLimits(artifacts_mb=2)
    )
    assert "`artifacts_mb` is 2" in outcome.failure.message
    unasked = await job("<a href=/endless>a</a>", steps=[click("a"), {"do": "wait_for", "ms": 500}])
    assert warned(unasked, "download_ignored")
    await eventually(lambda: not list((chromium.folder / "downloads").iterdir()))


async def test_a_script_that_is_cut_short_by_a_navigation_says_so(job, site):
    script = f"new Promise(() => location.assign('{site.add('/next', 'Next')}'))"
    outcome = await job("First", steps=[evaluate(script)])
    assert cause(outcome) == ("application", "script_error")
    assert "because of a navigation" in outcome.failure.message

"""Jobs with `javascript: false`: no script of a page runs, and all that Loadline does in the page still works."""

import io

import pytest
from PIL import Image

from apps.egress.route_rules import RouteRules
from apps.jobspec.login import Login
from tests.apps.browser.support import (
    BLUE,
    GREEN,
    RED,
    WHITE,
    cause,
    click,
    coloured,
    evaluate,
    output,
    pdf,
    picture,
    result,
    script_reply,
)
from tests.support.servers.sites import Reply

EVENTS = ("load", "scroll", "beforeprint", "pagehide", "resize", "click", "pointerdown")


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture
def other(site):
    """The same server as another site."""
    return f"http://localhost:{site.server_port}"


@pytest.fixture
def run(job, site):
    site.add("/ran.js", script_reply("new Image().src = document.currentScript.src.replace('.js', '')"))
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    return lambda page, javascript=False, **fields: job(page, javascript=javascript, route=route, **fields)


def telltale(name, more=""):
    """Return a page that requests `/ran` from each kind of script, and `/noscript` if scripts are off."""
    report = f"new Image().src='/ran?{name}'"
    handlers = " ".join(f'on{event}="{report}"' for event in EVENTS)
    return f"""<!doctype html><body {handlers}><script>{report}</script><script src=/ran.js?{name}></script>
    <noscript><p>Scripts are off in {name}</p><img src=/noscript?{name}></noscript>{more}<p style=height:2000px>"""


def reports(site, path):
    return {visit.target.partition("?")[2] for visit in site.visits_to(path)}


@pytest.mark.parametrize("javascript", [False, True])
async def test_no_script_runs_in_any_frame_popup_or_later_page(run, site, other, javascript):
    site.add("/frame", telltale("frame", f"<iframe src={site.url('/inner')}></iframe>"))
    site.add("/inner", telltale("inner"))
    site.add("/second", telltale("second", f"<a href={site.url('/popup')} target=_blank rel=opener>Open</a>"))
    site.add("/popup", telltale("popup", f"<a href={other}/last>Last</a>"))
    site.add("/last", telltale("last"))
    first = telltale("first", f"<a href={other}/second>Next</a><iframe src={other}/frame></iframe>")
    steps = [{"do": "pdf"}, click("text=Next"), click("text=Open", popup=True), click("text=Last"), {"do": "pdf"}]
    full_page = {"type": "screenshot", "full_page": True}
    output(await run(first, javascript, steps=steps, output=full_page, session={}))
    everywhere = {"first", "frame", "inner", "second", "popup", "last"}
    assert (reports(site, "/ran"), reports(site, "/noscript")) == (
        (everywhere, set()) if javascript else (set(), everywhere)
    )


@pytest.mark.parametrize("link", ["/second", "{other}/second"], ids=["the page's site", "the frame's site"])
async def test_no_script_runs_in_frames_or_after_a_refresh_without_playwright(run, site, other, link):
    site.add("/inner", telltale("inner"))
    frames = f"<iframe src={other}/frame></iframe><iframe sandbox=allow-scripts src={site.url('/sandboxed')}></iframe>"
    site.add("/frame", telltale("frame", f"<iframe src={site.url('/inner')}></iframe>"))
    site.add("/sandboxed", telltale("sandboxed"))
    site.add("/second", telltale("second"))
    refresh = f"<noscript><meta http-equiv=refresh content='1;url={link.format(other=other)}'></noscript>"
    assert b"<p>Scripts are off in second" in output(await run(telltale("first", frames + refresh), output="content"))
    assert not reports(site, "/ran")
    assert reports(site, "/noscript") == {"first", "frame", "inner", "sandboxed", "second"}


async def test_captures_show_noscript_and_leave_out_hidden_elements_and_secrets(run, site):
    page = telltale("page", "<p id=ad>Advertisement</p><noscript><p>The key is hunter2hunter2</p></noscript>")
    options = {"hide": ["#ad"], "secrets": {"key": "hunter2hunter2"}}
    html = output(await run(page, output="content", **options)).decode()
    printed = pdf(await run(page, output="pdf", **options)).pages[0].extract_text()
    for text in (html, printed):
        assert "Scripts are off" in text and "The key is" in text
        assert "Advertisement" not in text and "hunter2" not in text
    assert not reports(site, "/ran")


async def test_a_pdf_is_fitted_to_its_paper_and_has_its_footer(run):
    page = "<!doctype html><p style='width:1100px;text-align:right'>Far right"
    outcome = await run(page, output={"type": "pdf", "footer_template": "Page <span class=pageNumber></span>"})
    text = pdf(outcome).pages[0].extract_text()
    assert "Far right" in text and "Page 1" in text
    assert not outcome.warnings


async def test_a_full_page_has_its_lazy_image_and_the_visible_part_of_a_distant_frame(run, site, other):
    site.add("/frame", coloured(GREEN))
    Image.new("RGB", (8, 8), BLUE).save(image := io.BytesIO(), "png")
    site.add("/lazy.png", Reply(image.getvalue(), content_type="image/png"))
    page = f"""{coloured(WHITE)}<div style=height:4000px></div>
    <div style='height:100px;overflow:hidden'><iframe src={other}/frame style='border:0;height:200px'></iframe></div>
    <div style='height:100px;background:rgb{RED}'></div><img src=/lazy.png loading=lazy width=100 height=100>"""
    shot = picture(await run(page, output={"type": "screenshot", "full_page": True}))
    assert [shot.getpixel((50, y)) for y in (4050, 4150, 4250)] == [GREEN, RED, BLUE]


async def test_steps_fill_and_submit_a_form_in_another_site_s_frame(run, site, other):
    site.add("/form", "<form action=/sent><input name=q><select name=s><option>a<option>b</select><button>Go</button>")
    site.add("/sent", "<p>Thanks")
    inside = {"frame": "iframe"}
    steps = [
        {"do": "fill", "selector": "input", "value": "crate", **inside},
        {"do": "select", "selector": "select", "value": "b", **inside},
        click("button", **inside),
        {"do": "extract", "selector": "p", "as": "text", **inside},
    ]
    assert result(await run(f"<iframe src={other}/form></iframe>", steps=steps)) == {"text": "Thanks"}
    assert reports(site, "/sent") == {"q=crate&s=b"}


async def test_the_job_s_own_scripts_run_with_timers_and_animation_frames(run):
    script = """const seen = [];
    clearTimeout(setTimeout(() => seen.push("cleared")));
    await new Promise(done => setTimeout(value => done(seen.push(value)), 20, "timer"));
    await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
    await new Promise(done => { const id = setInterval(() => seen.push("tick") > 2 && done(clearInterval(id)), 5) });
    return seen"""
    outcome = await run("<title>Ready</title>", wait_for={"script": "document.title"}, steps=[evaluate(script)])
    assert result(outcome) == {"value": ["timer", "tick", "tick"]}


async def test_a_recording_replays(run, site):
    site.add("/sent", "<p>Thanks")
    url = site.add("/form", telltale("form", "<form action=/sent><input name=q><button>Go</button></form>"))
    steps = [
        {"type": "navigate", "url": url},
        {"type": "change", "selectors": [["input"]], "value": "crate"},
        {"type": "click", "selectors": [["aria/Go"]], "offsetX": 5, "offsetY": 5},
        {"type": "waitForElement", "selectors": [["text/Thanks"]]},
    ]
    result(await run(None, recording={"title": "Search", "steps": steps}))
    assert (reports(site, "/sent"), reports(site, "/ran")) == ({"q=crate"}, set())


async def test_a_link_s_download_has_the_job_s_headers(run, site):
    site.add("/report.csv", Reply("a,b", content_type="text/csv"))
    steps = [{"do": "download", "selector": "a"}]
    outcome = await run("<a href=/report.csv download>Save</a>", steps=steps, headers={"X-Team": "audit"})
    assert [capture.data for capture in outcome.captures] == [b"a,b"]
    assert [visit.headers["X-Team"] for visit in site.visits_to("/report.csv")] == ["audit"]


async def test_a_link_s_download_fails_with_its_http_status(run):
    outcome = await run("<a href=/missing.csv download>Save</a>", steps=[{"do": "download", "selector": "a"}])
    assert (cause(outcome), outcome.failure.status) == (("application", "http_error"), 404)


async def test_a_saved_session_keeps_its_storage(run):
    write = """<script>localStorage.token = "a"; const request = indexedDB.open("app");
    request.onupgradeneeded = () => request.result.createObjectStore("keys").put("b", "id");
    request.onsuccess = () => window.done = true</script>"""
    saved = (await run(write, True, session={}, wait_for={"script": "window.done"})).session
    assert saved["origins"][0]["indexedDB"][0]["stores"][0]["records"] == [{"key": "id", "value": "b"}]
    outcome = await run("<script>localStorage.clear()</script>", session=saved, output="content")
    assert (outcome.session, outcome.warnings) == (saved, [])


@pytest.mark.parametrize("check", [False, True], ids=["no check_url", "check_url"])
async def test_a_class_s_login_runs_with_scripts_and_the_job_s_page_without(run, site, check):
    form = "<button onclick=\"document.cookie = 'in=1'; location = '/home'\">Log in</button>"
    site.add("/home", "<body><script>if (document.cookie) document.write('<p id=me>Me</p>')</script>")
    steps = [click("button")]
    signs = {"logged_in": "#me", "check_url": site.url("/home")} if check else {"logged_out": "button"}
    login = Login.model_validate({"url": site.add("/login", form), "steps": steps, **signs})
    outcome = await run(
        lambda visit: telltale("report") if visit.headers["Cookie"] else form,
        login=login,
        session={},
        is_session_in_doubt=check,
        output="content",
    )
    assert b"Scripts are off in report" in output(outcome)
    assert outcome.logged_in
    assert (reports(site, "/ran"), reports(site, "/noscript")) == (set(), {"report"})


async def test_an_application_s_empty_shell_is_captured_without_a_warning(run, site):
    site.add("/app.js", script_reply(""))
    page = """<!doctype html><link rel=preload as=script href=/app.js><link rel=modulepreload href=/app.js?module>
    <script type=module src=/app.js?module></script><p aria-busy=true>Loading…"""
    outcome = await run(page, output="screenshot", fail_on=["console_error"])
    assert (picture(outcome).size, outcome.warnings) == ((1280, 720), [])


async def test_a_pdf_has_a_frame_whose_width_depends_on_the_paper(run, site, other):
    site.add("/frame", coloured(GREEN))
    outcome = await run(f"<!doctype html><iframe width=100% src={other}/frame></iframe>", output="pdf")
    assert (len(pdf(outcome).pages), outcome.warnings) == (1, [])

"""Content that scrolls, or is wider than the paper, is captured in full or causes a warning."""

import re

import pytest

from tests.apps.browser.support import cause, evaluate, pdf, result, warned

ROWS = "<table>" + "".join(f"<tr><td>Row {number}<td>Sum" for number in range(200)) + "</table>"
WIDE = "<table style='width:{}px'><tr><td>LEFT<td style='text-align:end'>TOTAL</table>".format
LOCKED = "<!doctype html><style>html,body{height:100%;margin:0;overflow:hidden}</style>"
DASHBOARD = LOCKED + f"<main style='height:100vh;overflow:auto'>{ROWS}</main>"


def text(outcome):
    return " ".join(page.extract_text() for page in pdf(outcome).pages)


@pytest.mark.parametrize(
    "page",
    [
        DASHBOARD,
        LOCKED + f"<body style=overflow:auto>{ROWS}",
        LOCKED + ROWS,
        LOCKED + "<body style='display:flex;flex-direction:column'><h1>Top</h1><div style='flex:1 1 0px;display:flex;"
        f"min-height:0'><nav>Menu</nav><main style='flex:1;overflow:auto'>{ROWS}</main></div><footer>End</footer>",
        LOCKED
        + f"<p style=position:fixed>A</p><main style='position:fixed;inset:60px 0 0;overflow:auto'>{ROWS}</main>",
        f"<div style='max-height:200px;overflow:auto'>{ROWS}</div>After",
        f"<div><template shadowrootmode=open><div style=height:50vh;overflow:auto><slot></div></template>{ROWS}</div>",
        "<textarea>" + "".join(f"Row {number}\n" for number in range(200)) + "</textarea>",
    ],
    ids=["main", "body", "locked", "flex", "fixed", "box", "shadow", "textarea"],
)
async def test_a_pdf_has_every_row_of_what_scrolls(job, page):
    outcome = await job(page, output="pdf")
    assert (len(set(re.findall(r"Row \d+", text(outcome)))), outcome.warnings) == (200, [])


async def test_the_page_is_put_back_after_a_pdf(job):
    state = "[document.documentElement.outerHTML.replaceAll(' ', ''), document.querySelector('main').scrollTop]"
    page = LOCKED + f"<style>main{{height:100vh;overflow:auto}}</style><main>{ROWS}</main>"
    steps = [{"do": "scroll", "y": 300}, evaluate(state, "before"), {"do": "pdf"}, evaluate(state, "after")]
    values = result(await job(page, steps=steps))
    assert (values["after"], values["before"][1]) == (values["before"], 300)


@pytest.mark.parametrize(
    "page",
    [
        WIDE(2400),
        "<html dir=rtl>" + WIDE(2400),
        f"<div style=overflow-x:auto>{WIDE(1100)}</div>",
        WIDE(1250),
        f"<!doctype html>{WIDE(1250)}",
        f"<!doctype html><div style='position:absolute;width:50px'>{WIDE(1250)}</div>",
        f"<!doctype html><div style=contain:layout>{WIDE(1250)}</div>",
        f"<!doctype html><body style=display:contents>{WIDE(1250)}",
        f"<!doctype html><p><template shadowrootmode=open><div style=overflow-x:auto>{WIDE(1100)}</div></template>",
    ],
    ids=[
        "wide",
        "rtl",
        "scrolls on paper only",
        "fits a screen",
        "standards",
        "absolute",
        "contained",
        "no box",
        "shadow",
    ],
)
async def test_a_pdf_shrinks_to_hold_what_is_wide(job, page):
    outcome = await job(page, output="pdf")
    assert ("LEFT" in text(outcome), "TOTAL" in text(outcome), outcome.warnings) == (True, True, [])


@pytest.mark.parametrize(
    ("page", "options"),
    [
        (WIDE(2400), {"scale": 1}),
        (WIDE(9000), {}),
        (f"<div style=overflow:hidden>{WIDE(1100)}</div>", {}),
        (f"<div style='height:100vh;overflow:hidden'>{ROWS}</div>", {}),
        ("<main style='height:90vh;overflow:auto'><div style=height:9000px>Only the rows in sight</div></main>", {}),
        (LOCKED + f"<main style='height:90vh;overflow:auto'>{ROWS}</main><p style='position:fixed;top:80vh'>Over", {}),
        (f"<iframe style='width:99%;height:90vh' srcdoc='{ROWS}'></iframe>", {}),
    ],
    ids=["scale", "too wide", "cut on paper", "cut", "virtual", "covered", "frame"],
)
async def test_what_a_pdf_cannot_hold_is_a_warning(job, page, options):
    assert warned(await job(page, output={"type": "pdf", **options}), "content_clipped")


async def test_a_right_to_left_page_stays_on_the_paper_at_the_jobs_scale(job):
    outcome = await job("<html dir=rtl>" + WIDE(1100), output={"type": "pdf", "scale": 0.7})
    assert ("LEFT" in text(outcome), "TOTAL" in text(outcome), outcome.warnings) == (True, True, [])


async def test_what_a_page_hides_on_purpose_is_no_warning(job):
    page = f"""<!doctype html><a style='position:absolute;left:-9999px'>Skip</a>
    <nav style='position:fixed;left:100%;width:300px'>Drawer</nav>
    <p style='overflow:hidden;white-space:nowrap;text-overflow:ellipsis'>{"word " * 35}</p>
    <div style='overflow:hidden;width:300px'>{WIDE(2400)}</div><div style='height:0;overflow:auto'>Closed</div>
    <details><summary>More</summary>{WIDE(9000)}</details>{ROWS}"""
    assert (await job(page, output="pdf")).warnings == []


@pytest.mark.parametrize("options", [{"selector": "main"}, {"selector": "body"}, {"full_page": True}])
async def test_a_screenshot_of_what_scrolls_can_fail_the_job(job, options):
    outcome = await job(DASHBOARD, output={"type": "screenshot", **options}, fail_on=["content_clipped"])
    assert cause(outcome) == ("application", "content_clipped")


async def test_a_screenshot_of_a_frame_that_scrolls_is_a_warning(job):
    outcome = await job(f"<iframe srcdoc='{ROWS}'></iframe>", output={"type": "screenshot", "selector": "iframe"})
    assert warned(outcome, "content_clipped")


async def test_scroll_moves_the_element_that_the_page_scrolls_in(job):
    left = (
        "(main => Math.round(main.scrollHeight - main.clientHeight - main.scrollTop))(document.querySelector('main'))"
    )
    steps = [{"do": "scroll", "to": "bottom"}, evaluate(left), {"do": "scroll", "selector": "table", "y": 9}]
    outcome = await job(DASHBOARD, steps=steps)
    assert (outcome.result, outcome.failure.step) == ({"value": 0}, 3)
    assert "`table` does not scroll" in outcome.failure.message


@pytest.mark.parametrize(("css", "margin"), [("", "20cm"), ("size:A5", "8cm")])
async def test_a_margin_that_leaves_no_room_on_the_pages_paper_fails(job, css, margin):
    outcome = await job(f"<style>@page{{{css}}}</style>x", output={"type": "pdf", "margin": margin})
    assert cause(outcome) == ("application", "capture_failed")
    assert "`margin` leaves no room" in outcome.failure.message

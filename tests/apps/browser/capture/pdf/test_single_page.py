"""`single_page` gives one page that ends where the content does."""

import pypdfium2
import pytest

from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import cause, evaluate, output, result

STANDARD = "<!doctype html>"
LINES = "<style>body{margin:0}p{margin:0;height:40px}</style>" + "<p>Line</p>" * 99 + "<p>END</p>"
LINES_HEIGHT, A4_WIDTH, A4_HEIGHT, CM = 3000, 595, 842, 72 / 2.54
BAR = "<div style='position:fixed;bottom:0;height:60px;width:100%;background:red'></div>"
# The document, the options, and the page's width and height in points.
CASES = {
    "plain": (STANDARD + LINES, {}, A4_WIDTH, LINES_HEIGHT),
    "quirks mode": (LINES, {}, A4_WIDTH, LINES_HEIGHT),
    "margins": (STANDARD + LINES, {"margin": "2cm", "format": "Letter"}, 612, LINES_HEIGHT + 4 * CM),
    "width alone": (STANDARD + LINES, {"width": "8cm"}, 8 * CM, LINES_HEIGHT),
    "landscape and scale": (STANDARD + LINES, {"landscape": True, "scale": 0.5}, A4_HEIGHT, LINES_HEIGHT / 2),
    "page breaks": (
        STANDARD + "<style>p{break-after:page}p::before{content:'';display:block;break-before:page}</style>" + LINES,
        {},
        A4_WIDTH,
        LINES_HEIGHT,
    ),
    "page rules": (
        STANDARD + "<style>@page{size:A5;margin:1cm}@page wide{size:A3}p+p{page:wide}</style>" + LINES,
        {},
        420,
        LINES_HEIGHT + 2 * CM,
    ),
    "viewport units": (
        STANDARD + "<style>div::before{content:'';display:block;height:50dvh}</style>"
        "<div style='min-height:100vh;padding:5vh'></div><div></div>" + LINES,
        {},
        A4_WIDTH,
        LINES_HEIGHT + 1.6 * A4_HEIGHT,
    ),
    "viewport units in a grid, a margin and an offset": (
        STANDARD + "<div style='display:grid;grid:10vh/auto-flow 1fr;grid-auto-rows:20vh;gap:10vh;margin:0 auto 10vh'>"
        f"<i style=grid-row:2></i></div><div style=position:relative;top:10vh>{LINES}",
        {},
        A4_WIDTH,
        LINES_HEIGHT + 0.6 * A4_HEIGHT,
    ),
    "percentages": (
        STANDARD + "<style>html,body,div{height:100%}</style><div>Cover</div>" + LINES,
        {},
        A4_WIDTH,
        LINES_HEIGHT + A4_HEIGHT,
    ),
    "short, in a wrapper that fills the window": (
        STANDARD
        + "<style>html,body{height:100%;margin:0}</style><div style=min-height:100vh><div style=height:40px>END",
        {},
        A4_WIDTH,
        30,
    ),
    "scrolls inside": (STANDARD + f"<div style='position:absolute;inset:0;overflow:auto'>{LINES}", {}, A4_WIDTH, 3000),
    "orientation": (STANDARD + "<style>@media(orientation:landscape){p{display:none}}</style><p>END", {}, A4_WIDTH, 39),
    "fixed bar": (BAR + LINES, {}, A4_WIDTH, LINES_HEIGHT + 45),
    "nearly the maximum": (STANDARD + "<div style=height:15100px></div>" + LINES, {}, A4_WIDTH, 14_325),
}


def read_page(outcome):
    """Return the only page's size, its text, and the distance from its last word to its lower edge."""
    (page,) = pypdfium2.PdfDocument(output(outcome))
    text = page.get_textpage()
    return page.get_size(), text.get_text_range(), text.get_charbox(text.search("END").get_next()[0])[1]


@pytest.mark.parametrize("case", CASES)
async def test_the_page_is_as_long_as_the_content(job, case):
    page, options, *size = CASES[case]
    outcome = await job(page, output={"type": "pdf", "single_page": True, **options})
    assert (read_page(outcome)[0], outcome.warnings) == (pytest.approx(size, abs=5), [])


@pytest.mark.parametrize(
    "fields", [{}, {"javascript": False}, {"device": DeviceProfile(width=390, height=844, mobile=True)}]
)
async def test_wide_content_is_shrunk_to_fit_between_the_header_and_the_footer(job, fields):
    footer = "<span class=pageNumber></span> of <span class=totalPages></span>"
    options = {"type": "pdf", "single_page": True, "header_template": "Header", "footer_template": footer}
    page = f"{STANDARD}<div style='width:1600px;height:50vh;text-align:right'>Right</div>{LINES}"
    (_, height), text, below_end = read_page(await job(page, output=options, **fields))
    assert "".join(text.split()) == f"Right{'Line' * 99}ENDHeader1of1"
    assert LINES_HEIGHT * 0.45 < height < LINES_HEIGHT * 0.7
    assert 40 < below_end < 60


async def test_the_page_is_as_it_was_afterwards(job):
    state = "[document.documentElement.outerHTML, document.documentElement.scrollHeight]"
    steps = [evaluate(state, "before"), {"do": "pdf", "single_page": True}, evaluate(state, "after"), {"do": "pdf"}]
    outcome = await job("<h1 style=height:50vh>One</h1><h1 style=break-before:page>Two</h1>", steps=steps)
    assert result(outcome)["after"] == result(outcome)["before"]
    assert [len(pypdfium2.PdfDocument(capture.data)) for capture in outcome.captures] == [1, 2]


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ("<div style=height:30000px>", "about 313 inches long, and a PDF page can be at most 200 inches"),
        ("<html style=writing-mode:vertical-rl>" + "<p>Line" * 200, "`single_page`"),
    ],
)
async def test_content_that_fits_no_page_is_an_error(job, page, message):
    outcome = await job(STANDARD + page, output={"type": "pdf", "single_page": True})
    assert cause(outcome) == ("application", "capture_failed")
    assert message in outcome.failure.message

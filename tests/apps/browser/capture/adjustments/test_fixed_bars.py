"""A fixed or sticky bar covers no text in a full-page screenshot or a PDF."""

import pytest

from tests.apps.browser.capture.pictures import FULL_PAGE, area, render
from tests.apps.browser.support import BLUE, GREEN, pdf, warned

# Each paragraph has a green block beside its text, so that what is covered can be counted.
PARAGRAPH = "<p style='margin:0;height:30px;break-inside:avoid'>Text<i></i></p>"
STYLE = """<!doctype html><style>body{margin:0}
i{float:right;width:100px;height:12px;margin-top:3px;background:green}</style>"""
TEXT = STYLE + PARAGRAPH * 90
BAR = "<div style='position:fixed;left:0;width:100%;height:140px;background:blue;{}'></div>".format
BARS = {
    "top": BAR("top:0"),
    "bottom": BAR("bottom:0"),
    "both": BAR("top:0") + BAR("bottom:10px"),
    "in a wrapper": f"<div style='position:fixed;inset:0'>{BAR('position:absolute;bottom:0')}</div>",
    "in a shadow root": f"<div><template shadowrootmode=open>{BAR('bottom:0')}</template></div>",
    "sticky": BAR("position:sticky;bottom:0"),
}


def count_blocks(pictures):
    """Count the green blocks of which at least 11 of the 12 rows are visible."""
    columns = (
        "".join("g" if image.getpixel((image.width - 50, y)) == GREEN else " " for y in range(image.height))
        for image in pictures
    )
    return sum(len(run) >= 11 for column in columns for run in column.split())


@pytest.mark.parametrize("capture", [FULL_PAGE, "pdf"], ids=["full page", "pdf"])
@pytest.mark.parametrize("bar", BARS)
async def test_every_paragraph_and_the_bar_are_visible(job, bar, capture):
    outcome = await job(TEXT + BARS[bar], output=capture)
    pictures = render(outcome)
    assert (count_blocks(pictures), outcome.warnings) == (90, [])
    assert area(BLUE, *pictures) >= 139 * (pictures[0].width - 2)


async def test_a_full_page_keeps_its_height_if_it_has_room_for_its_bars(job):
    skip_link = "<a style='position:absolute;top:0;width:1px;height:1px;overflow:hidden'>Skip</a>"
    page = TEXT + "<style>body{padding:140px 0}</style>" + skip_link + BARS["top"] + BARS["bottom"]
    (image,) = render(await job(page, steps=[{"do": "scroll", "y": 900}], output=FULL_PAGE))
    assert (image.height, count_blocks([image])) == (2980, 90)
    assert (image.getpixel((500, 0)), image.getpixel((500, 2979))) == (BLUE, BLUE)


async def test_room_on_the_first_sheet_alone_is_not_enough(job):
    sheets = render(await job(TEXT + "<style>body{padding-top:140px}</style>" + BARS["top"], output="pdf"))
    assert count_blocks(sheets) == 90
    assert {sheet.getpixel((sheet.width - 50, 149)) for sheet in sheets} == {GREEN}


@pytest.mark.parametrize(
    ("document", "repeated"),
    [
        (
            f"{STYLE}<table style=width:100%;border-spacing:0><thead><tr><td style=height:140px><tfoot><tr>"
            f"<td style=height:150px><tbody><tr><td style=padding:0>{PARAGRAPH * 90}</table>",
            BARS["both"].replace("></div>", ">Running</div>"),
        ),
        (TEXT, BAR("top:0;opacity:0.2").replace("></div>", ">Running</div>")),
        (TEXT, "<h1 style='position:fixed;top:45%;left:40%;color:#0003'>Running</h1>"),
    ],
    ids=["spacers", "translucent", "watermark"],
)
async def test_what_covers_no_text_repeats_and_moves_nothing(job, document, repeated):
    plain, outcome = await job(document, output="pdf"), await job(document + repeated, output="pdf")
    texts = [sheet.extract_text() for sheet in pdf(outcome).pages]
    assert [text.count("Text") for text in texts] == [sheet.extract_text().count("Text") for sheet in pdf(plain).pages]
    assert all("Running" in text for text in texts)


async def test_a_bar_that_no_room_can_be_made_for_is_left_out_with_a_warning(job):
    page = f"{STYLE}<main style=position:absolute;top:0;width:100%>{PARAGRAPH * 90}</main>{BARS['top']}"
    outcome = await job(page, output="pdf")
    assert (count_blocks(render(outcome)), [warning.code for warning in outcome.warnings]) == (90, ["content_clipped"])


async def test_a_dialog_that_covers_printed_text_is_a_warning(job):
    page = TEXT + "<aside style='position:fixed;inset:30% 50% 30% 0;background:white'>Accept?</aside>"
    assert "`hide`" in warned(await job(page, output="pdf"), "content_clipped")[0]
    assert (await job(page, output="pdf", hide=["aside"])).warnings == []


@pytest.mark.parametrize(("margin", "repeats"), [("160px", True), ("0", False)])
async def test_a_bar_outside_the_page_area_covers_nothing_and_repeats_if_it_is_in_the_margin(job, margin, repeats):
    page = f"{TEXT}<style>@page{{margin:{margin} 0}}</style>{BAR('top:-150px')}{BAR('bottom:-150px')}"
    outcome = await job(page, output="pdf")
    sheets = render(outcome)
    assert (count_blocks(sheets), outcome.warnings) == (90, [])
    assert {round(area(BLUE, sheet) / sheet.width / 140) for sheet in sheets} == {2 if repeats else 0}


async def test_a_bottom_bar_follows_the_end_of_a_page_that_grows_during_the_capture(job):
    grow = f"""<script>new MutationObserver((_, observer) => {{
      observer.disconnect();
      onresize = () => (onresize = null, document.body.insertAdjacentHTML("beforeend", `{PARAGRAPH * 10}`));
    }}).observe(document.querySelector("div"), {{attributes: true}})</script>"""
    pictures = render(await job(TEXT + BAR("bottom:0;transition:3600s") + grow, output=FULL_PAGE))
    assert (count_blocks(pictures), pictures[0].height) == (100, 3140)


async def test_a_card_at_the_bottom_moves_to_the_end_of_a_full_page(job):
    card = "<div style='position:fixed;left:10px;bottom:20px;width:380px;height:460px;background:blue'></div>"
    outcome = await job(TEXT + card, output=FULL_PAGE)
    (image,) = render(outcome)
    assert (area(BLUE, image.crop((0, 2700, 400, image.height))), outcome.warnings) == (380 * 460, [])


DIALOG = "<aside style='position:fixed;inset:30% 50% 30% 0;background:white'>Accept?</aside>"


@pytest.mark.parametrize(
    "dialog",
    [
        DIALOG,
        f"<div style='position:fixed;inset:0;background:#0009'>{DIALOG}</div>",
        "<dialog id=box style=width:100%;height:200px;max-width:none></dialog><script>box.showModal()</script>",
    ],
    ids=["plain", "in a backdrop", "modal"],
)
async def test_a_dialog_that_covers_text_of_a_full_page_is_a_warning(job, dialog):
    assert "`hide`" in warned(await job(TEXT + dialog, output=FULL_PAGE), "content_clipped")[0]


@pytest.mark.parametrize(
    "panel",
    [
        "<style>p{padding-left:200px}</style><nav style='position:fixed;inset:99px auto 0 0;width:200px;"
        "background:blue'>Menu</nav>",
        "<style>p{position:relative;z-index:1}</style><div style='position:fixed;inset:0;background:blue'></div>",
        "<div style='position:fixed;inset:30% 0;background:blue;opacity:0.6'>Draft</div>",
    ],
    ids=["sidebar", "background", "watermark"],
)
async def test_a_panel_that_hides_no_text_stays_in_place_without_a_warning(job, panel):
    outcome = await job(TEXT + panel, output=FULL_PAGE)
    (image,) = render(outcome)
    assert (image.height, area(BLUE, image.crop((0, 1500, 400, 2700))), outcome.warnings) == (2700, 0, [])

"""Screenshots, PDFs and submitted documents."""

import io
import os
import tempfile
import unicodedata

import pytest
from PIL import Image

from apps.core.job_limits import JobLimits
from apps.jobspec.attempt import DeviceProfile, HtmlBundle
from tests.apps.browser.support import (
    BLUE,
    GREEN,
    RED,
    cause,
    coloured,
    evaluate,
    image_reply,
    output,
    pdf,
    picture,
    png,
    result,
    warned,
)
from tests.support.servers.sites import Reply

FULL_PAGE = {"type": "screenshot", "full_page": True}
NARROW = {"width": 400, "height": 720}
A4, A5, LETTER = (595, 842), (420, 595), (612, 792)


def band(number):
    return (number * 3, 255 - number * 3, number % 2 * 200)


def bands(height):
    return "<!doctype html><body style='margin:0'>" + "".join(
        f"<div style='height:1000px;background:rgb{band(number)}'></div>" for number in range(height // 1000)
    )


def paper(outcome):
    box = pdf(outcome).pages[0].mediabox
    return pytest.approx((float(box.width), float(box.height)), abs=1.5)


def places(outcome):
    """Map each text on the first page to its distance from the left and from the top, and its size, in points."""
    page, positions = pdf(outcome).pages[0], {}

    def note(text, outer, inner, font, size):
        x, y = inner[4] * outer[0] + outer[4], inner[5] * outer[3] + outer[5]
        positions.setdefault(text.strip(), (x, float(page.mediabox.height) - y, size * abs(outer[0])))

    page.extract_text(visitor_text=note)
    return positions


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("height", "width", "image_format", "scale"),
    [(20_000, 400, "png", 1.5), (20_000, 1280, "jpeg", 1), (80_000, 1280, "png", 1), (3000, 400, "png", 2)],
)
async def test_every_band_of_a_tall_page_is_in_the_picture(job, height, width, image_format, scale):
    viewport = {"width": width, "height": 720}
    outcome = await job(bands(height), output={**FULL_PAGE, "format": image_format}, viewport=viewport, scale=scale)
    image = Image.open(io.BytesIO(output(outcome)))
    assert (image.format.lower(), image.size) == (image_format, (width * scale, height * scale))
    for number in range(height // 1000):
        for x, y in ((0, 20), (image.width - 1, 980)):
            assert image.getpixel((x, int((number * 1000 + y) * scale)))[:3] == pytest.approx(band(number), abs=3)


async def test_a_picture_too_large_names_its_limit(job):
    as_jpeg = await job(bands(80_000), output={**FULL_PAGE, "format": "jpeg"})
    assert cause(as_jpeg) == ("application", "too_large_for_jpeg")
    assert "65500" in as_jpeg.failure.message
    too_many = await job(bands(20_000), output=FULL_PAGE, limits=JobLimits(screenshot_megapixels=20))
    assert cause(too_many) == ("policy", "limit_exceeded")
    assert "1280 by 20000 pixels; the limit `screenshot_megapixels` is 20" in too_many.failure.message


async def test_a_full_page_has_what_loads_late(job, site):
    site.pages |= {"/lazy.png": image_reply(RED), "/observed.png": image_reply(BLUE)}
    page = """<!doctype html><style>body{margin:0} img,p{display:block;margin:0;width:99px;height:100px}</style>
    <div style="height:11000px"></div><img loading=lazy src=/lazy.png><img id=late>
    <p style="content-visibility:auto"><span style="display:block;height:100px;background:green"></span></p>
    <div style="height:5000px"></div>
    <script>new IntersectionObserver(([entry]) => entry.isIntersecting && (late.src = "/observed.png")).observe(late)
    </script>"""
    outcome = await job(page, output=FULL_PAGE, viewport=NARROW)
    assert [picture(outcome).getpixel((50, y)) for y in (11_050, 11_150, 11_250)] == [RED, BLUE, GREEN]
    assert outcome.warnings == []


async def test_a_full_page_has_its_lazy_frames(job, site):
    site.add("/frame", lambda visit: site.closing.wait(0.5) or coloured(RED))
    page = coloured(GREEN, "<div style='height:11000px'></div><iframe loading=lazy src=/frame></iframe>")
    assert picture(await job(page, output=FULL_PAGE, viewport=NARROW)).getpixel((50, 11_050)) == RED


async def test_a_lazy_image_in_the_viewport_is_waited_for(job, site):
    site.add("/lazy.png", lambda visit: site.closing.wait(0.5) or image_reply(RED))
    outcome = await job(coloured(GREEN, "<img loading=lazy src=/lazy.png width=99 height=99>"), output="screenshot")
    assert picture(outcome).getpixel((50, 50)) == RED


async def test_an_endless_feed_ends_with_a_warning(job):
    feed = """<div id=feed style="height:2000px"></div><script>
    onscroll = () => {
      if (scrollY + innerHeight > feed.offsetHeight - 50) feed.style.height = feed.offsetHeight + 1000 + "px";
    }
    </script>"""
    outcome = await job(coloured(GREEN, feed), output=FULL_PAGE, viewport=NARROW)
    assert 10_000 < picture(outcome).height <= 32_000
    assert f"{picture(outcome).height} px" in warned(outcome, "page_truncated")[0]


async def test_an_element_or_a_clip_is_captured_exactly(job):
    page = coloured(GREEN, "<div style='margin:3000px 70px;width:120px;height:900px;background:red'></div>")
    element = picture(await job(page, output={"type": "screenshot", "selector": "div"}, scale=2))
    assert (element.size, element.getcolors()) == ((240, 1800), [(240 * 1800, RED)])
    clip = picture(
        await job(page, output={"type": "screenshot", "clip": {"x": 60, "y": 3000, "width": 20, "height": 5}})
    )
    assert sorted(clip.getcolors()) == [(50, GREEN), (50, RED)]
    outside = await job(page, output={"type": "screenshot", "clip": {"y": 90_000, "width": 9, "height": 9}})
    assert cause(outside) == ("application", "capture_failed")


async def test_what_a_scroll_bar_hides_is_a_warning(job):
    page = coloured(GREEN, "<main style='height:100vh;overflow:auto'><div style='height:3000px'>x</div></main>")
    assert warned(await job(page, output=FULL_PAGE), "content_clipped")
    assert warned(await job(page, output={"type": "screenshot", "selector": "div"}), "content_clipped")


async def test_the_viewport_is_captured_where_it_is_scrolled_and_stays_as_it_was(job):
    steps = [
        {"do": "scroll", "y": 2100},
        {"do": "screenshot", "full_page": True},
        evaluate("[innerWidth, innerHeight, devicePixelRatio, scrollY]"),
    ]
    outcome = await job(bands(4000), steps=steps, output="screenshot", viewport=NARROW, device=DeviceProfile(scale=2))
    assert result(outcome) == {"value": [400, 720, 2, 2100]}
    assert picture(outcome).getcolors() == [(800 * 1440, band(2))]


async def test_a_capture_of_a_part_leaves_the_device_alone(job):
    steps = [{"do": "screenshot", "selector": "div"}, evaluate("[innerWidth, innerHeight, screen.width]")]
    outcome = await job(bands(4000), steps=steps, output="screenshot")
    assert (result(outcome), picture(outcome).size) == ({"value": [1280, 720, 1280]}, (1280, 720))


async def test_the_background_can_be_left_out(job):
    steps = [{"do": "screenshot", "omit_background": True}]
    outcome = await job("<p>", steps=steps, output="screenshot")
    assert Image.open(io.BytesIO(outcome.captures[0].data)).getpixel((9, 9))[3] == 0
    assert picture(outcome, "RGBA").getpixel((9, 9)) == (255, 255, 255, 255)


@pytest.mark.parametrize(
    ("css", "options", "size"),
    [
        ("", {}, A4),
        ("", {"landscape": True}, A4[::-1]),
        ("", {"width": "10cm", "height": 96}, (283.5, 72)),
        ("size:A5 landscape", {}, A5[::-1]),
        ("size:A5 landscape", {"format": "letter"}, LETTER),
        ("size:A5 landscape", {"landscape": False}, A5),
        ("size:A5", {"format": "A4", "landscape": True}, A4[::-1]),
    ],
)
async def test_css_chooses_the_paper_unless_the_job_does(job, css, options, size):
    assert paper(await job(f"<style>@page{{{css}}}</style>x", output={"type": "pdf", **options})) == size


async def test_a_pdf_has_its_background_by_default(job):
    async def is_red(**options):
        outcome = await job(coloured(RED, "x"), output={"type": "pdf", **options})
        return b"1 0 0 rg" in pdf(outcome).pages[0].get_contents().get_data()

    assert (await is_red(), await is_red(print_background=False)) == (True, False)


async def test_the_jobs_margin_wins_over_css(job):
    page = "<style>@page{margin:2in}body{margin:0}</style>Body"
    assert places(await job(page, output="pdf"))["Body"][0] == pytest.approx(144, abs=1)
    assert places(await job(page, output={"type": "pdf", "margin": "1in"}))["Body"][0] == pytest.approx(72, abs=1)


async def test_header_and_footer_are_legible_and_have_room(job):
    options = {
        "header_template": "<div>One</div><div>Two</div><div>Three</div><div>Last</div>",
        "footer_template": "Page <span class=pageNumber></span> of <span class=totalPages></span>",
    }
    page = "<title>Unasked</title><style>@page{margin:0}body{margin:0}</style><div style='break-after:page'>Body</div>b"
    outcome = await job(page, output={"type": "pdf", **options}, limits=JobLimits(pages=1))
    at = places(outcome)
    assert 0 < at["One"][1] < at["Last"][1] < at["Body"][1] - 12
    assert at["One"][2] >= 8
    assert "Page 2 of 2" in " ".join(pdf(outcome).pages[1].extract_text().split())
    footer_only = await job(page, output={"type": "pdf", "footer_template": "Foot"})
    assert set(pdf(footer_only).pages[0].extract_text().split()) == {"Body", "Foot"}


async def test_media_and_page_ranges(job):
    page = """<style>@media print{.screen{display:none}} @media screen{.print{display:none}} p{break-after:page}</style>
    <p>first</p><p><b class=screen>screen</b><b class=print>print</b></p><p>third</p>"""

    async def texts(**fields):
        return [
            sheet.extract_text()
            for sheet in pdf(await job(page, output={"type": "pdf", "page_ranges": "2"}, **fields)).pages
        ]

    assert (await texts(), await texts(media="screen")) == (["print"], ["screen"])
    beyond = await job(page, output={"type": "pdf", "page_ranges": "9-"})
    assert cause(beyond) == ("application", "capture_failed")


async def test_content_is_the_document_after_its_scripts(job):
    outcome = await job(
        "<!doctype html><p></p><script>document.querySelector('p').append('é' + 6 * 7)</script>", output="content"
    )
    assert output(outcome).decode().startswith('<!DOCTYPE html><html><head><meta charset="utf-8"></head><body><p>é42')


@pytest.mark.parametrize(
    "meta", ["<meta charset=iso-8859-1>", "<meta http-equiv=Content-Type content='text/html; charset=latin1'>", ""]
)
async def test_saved_content_opens_with_its_accents(job, meta):
    page = Reply(f"{meta}<title>Café Müller</title>".encode("latin-1"), content_type="text/html; charset=iso-8859-1")
    saved = Reply(output(await job(page, output="content")), content_type="text/html")
    assert result(await job(saved, steps=[evaluate("[document.title, document.characterSet]")])) == {
        "value": ["Café Müller", "UTF-8"]
    }


async def test_artifacts_have_a_limit(job):
    outcome = await job("<p hidden>" + "x" * 1_100_000, output="content", limits=JobLimits(artifacts_mb=1))
    assert "`artifacts_mb` is 1" in outcome.failure.message


async def test_a_submitted_document_has_its_assets(job, site):
    html = f"""<link rel=stylesheet href=./css/site.css><link rel=icon href=/favicon.ico>
    <img src="img/café menu.png?v=2"><img src="100%25.svg"><div></div><img src="{site.add("/a.png", image_reply(RED))}">
    <script type=module src=app.mjs></script><p>日本語 é</p>"""
    assets = {
        "css/site.css": b"body{margin:0} img,div{display:block;width:50px;height:50px} div{background:url(../b.png)}",
        unicodedata.normalize("NFD", "img/café menu.png"): png(RED),
        "100%.svg": b"<svg xmlns='http://www.w3.org/2000/svg'><rect width='50' height='50' fill='green'/></svg>",
        "./b.png": png(BLUE),
        "app.mjs": "document.title = 'ñ' + isSecureContext".encode(),
    }
    steps = [evaluate("document.title + document.querySelector('p').textContent")]
    outcome = await job(bundle=HtmlBundle(html.encode(), assets), steps=steps, output="screenshot")
    assert [picture(outcome).getpixel((25, y)) for y in (25, 75, 125, 175)] == [RED, GREEN, BLUE, RED]
    assert (result(outcome), outcome.warnings) == ({"value": "ñtrue日本語 é"}, [])


async def test_a_document_as_large_as_a_request_arrives_whole(job):
    bundle = HtmlBundle(b"<p hidden>" + b"0123456789" * 4_800_000)
    length = evaluate("document.querySelector('p').textContent.length")
    assert result(await job(bundle=bundle, steps=[length])) == {"value": 48_000_000}


@pytest.mark.parametrize("encoding", ["utf-8", "windows-1252"])
async def test_a_submitted_document_keeps_its_accents(job, encoding):
    bundle = HtmlBundle("<meta charset=windows-1252><title>café €</title>".encode(encoding))
    assert result(await job(bundle=bundle, steps=[evaluate("document.title")])) == {"value": "café €"}


@pytest.mark.parametrize(
    "html",
    [
        "<img src='img/lost é'>",
        "<style>@media print{body{background:url('img/lost é')}}</style>x",
        "<style>@font-face{font-family:x;src:url('img/lost é')}body{font-family:x}</style>x",
    ],
)
async def test_a_missing_asset_fails_the_job(job, html):
    outcome = await job(bundle=HtmlBundle(html.encode()), output="pdf")
    assert cause(outcome) == ("application", "asset_missing")
    assert "`img/lost é`" in outcome.failure.message


async def test_a_submitted_document_cannot_show_a_local_file(job):
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as file:
        file.write("private")
        file.flush()
        os.fchmod(file.fileno(), 0o644)
        html = f"""<iframe src="FILE://{file.name}"></iframe><iframe src="view-source:file://{file.name}"></iframe>
        <object data="file://{file.name}"></object>shown<script>onload = () => location = "file://{file.name}"</script>"""
        outcome = await job(bundle=HtmlBundle(html.encode()), output="pdf")
    assert cause(outcome) == ("application", "asset_missing")
    assert file.name in outcome.failure.message

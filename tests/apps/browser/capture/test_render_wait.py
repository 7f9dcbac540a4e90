"""A capture waits until the page is fully rendered."""

import pytest

from apps.jobspec.attempt import HtmlBundle
from apps.machine import fonts
from tests.apps.browser.support import (
    GREEN,
    RED,
    WHITE,
    cause,
    click,
    coloured,
    evaluate,
    image_reply,
    never,
    output,
    pdf,
    picture,
    png,
    result,
    warned,
)
from tests.support.servers.sites import Reply

FULL_PAGE = {"type": "screenshot", "full_page": True}
BOX = "<style>body{margin:0} div,img,iframe{display:block;border:0;width:200px;height:200px}</style>"
# An hour long, so that no slow machine sees one end by itself.
FADE = (
    "<style>@keyframes f{from{opacity:0;visibility:hidden}}"
    "p{margin:0;height:200px;background:red;animation:f 1s 3600s both}</style><p>Hi"
)
POINTER = b"version https://git-lfs.example/spec/v1\n"


@pytest.fixture
def slow(site):
    for path, reply in {
        "/slow.png": image_reply(RED),
        "/slow.html": coloured(RED),
        "/slow.css": Reply("div{background:url(/slow.png)}", content_type="text/css"),
    }.items():
        site.add(path, lambda visit, reply=reply: site.closing.wait(0.6) or reply)


@pytest.mark.parametrize(
    "page",
    [
        FADE,
        f"<div><template shadowrootmode=open>{FADE}</template></div>",
        f"<iframe srcdoc='{FADE}'></iframe>",
        f"<iframe sandbox srcdoc='{FADE}'></iframe>",
        f"<script>onload = () => setTimeout(() => document.body.innerHTML += '{FADE}', 20)</script>",
        "<div style=background:red id=d></div><script>d.animate({opacity: [0, 0]}, 36e5).finished"
        ".then(() => d.animate({opacity: [0, 0]}, 36e5))</script>",
    ],
)
async def test_an_animation_is_taken_to_its_end(job, page):
    outcome = await job(BOX + page, output="screenshot")
    assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (RED, [])


async def test_animations_may_be_allowed_and_an_endless_one_is_left(job):
    assert picture(await job(FADE, output={"type": "screenshot", "animations": "allow"})).getpixel((99, 99)) == WHITE
    endless = FADE.replace("both", "both infinite")
    assert picture(await job(endless, output="screenshot")).getpixel((99, 99)) == WHITE


async def test_a_pdf_is_printed_after_the_animations_of_its_print_style(job):
    page = FADE.replace("<style>", "<style media=print>")
    assert pdf(await job(page, output="pdf")).pages[0].extract_text() == "Hi"
    assert pdf(await job(page, output={"type": "pdf", "animations": "allow"})).pages[0].extract_text() == ""


@pytest.mark.parametrize("options", [{}, {"selector": "div"}, {"clip": {"width": 200, "height": 200}}])
async def test_a_transition_that_a_click_starts_is_finished(job, options):
    page = "<div id=d style='height:0;background:red;transition:3600s'></div><a onclick='d.style.height=`200px`'>go"
    outcome = await job(BOX + page, steps=[click("a")], output={"type": "screenshot", **options})
    assert picture(outcome).getpixel((99, 199)) == RED


@pytest.mark.parametrize(
    "reveal",
    [
        """<style>div{opacity:0;transition:3600s}</style><script>
        const seen = new IntersectionObserver(all =>
          all.map(entry => entry.isIntersecting && (entry.target.style.opacity = 1)));
        document.querySelectorAll("div").forEach(div => seen.observe(div))</script>""",
        "<style>@keyframes f{from{opacity:0}} div{animation:f both;animation-timeline:view()}</style>",
        "<style>@keyframes f{0%,to{opacity:0}50%{opacity:1}} div{animation:f both;animation-timeline:view()}</style>",
    ],
)
async def test_a_full_page_has_what_scrolling_reveals(job, reveal):
    outcome = await job(BOX + "<div style=background:red></div>" * 15 + reveal, output=FULL_PAGE)
    assert picture(outcome).crop((0, 0, 200, 3000)).getcolors() == [(200 * 3000, RED)]


@pytest.mark.parametrize(
    "script",
    [
        "d.style.background = `url(/slow.png)`",
        "d.innerHTML = `<iframe src=/slow.html></iframe>`",
        "d.innerHTML = `<link rel=stylesheet href=/slow.css>`",
        "d.innerHTML = `<img src=/slow.png>`",
    ],
)
async def test_what_a_click_or_the_load_event_asks_for_is_waited_for(job, site, slow, script):
    clicked = await job(BOX + f"<div id=d onclick='{script}'></div>", steps=[click("#d")], output="screenshot")
    late = BOX + f"<div id=d></div><script>onload = () => setTimeout(() => {script}, 30)</script>"
    submitted = HtmlBundle((f"<base href={site.url()}>" + late).encode())
    for outcome in (clicked, await job(late, output="screenshot"), await job(bundle=submitted, output="screenshot")):
        assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (RED, [])


async def test_an_image_that_a_scroll_step_brings_out_is_waited_for(job, slow):
    page = """<div style=height:3000px></div><img id=i>
    <script>new IntersectionObserver(([entry]) => entry.isIntersecting && (i.src = "/slow.png")).observe(i)</script>"""
    outcome = await job(BOX + page, steps=[{"do": "scroll", "to": "bottom"}], output="screenshot")
    assert picture(outcome).getpixel((99, 700)) == RED


async def test_what_never_arrives_is_a_warning(job, site):
    site.pages |= {"/a.png": never, "/b": never, "/gone": never}
    script = "this.innerHTML = `<img src=/a.png><iframe src=/b></iframe><iframe id=g src=/gone></iframe>`; g.remove()"
    outcome = await job(coloured(GREEN, f"<p onclick='{script}'>go"), steps=[click("p")], output="screenshot")
    assert picture(outcome).getpixel((999, 9)) == GREEN
    assert sorted(warned(outcome, "resource_failed")) == [
        f"The frame {site.url('/b')} did not arrive in time.",
        f"The image {site.url('/a.png')} did not arrive in time.",
    ]


@pytest.mark.parametrize("capture", ["screenshot", "pdf"])
@pytest.mark.parametrize(
    "html",
    [
        "<img src=a.bin>",
        "<p style='background:url(a.bin)'>x",
        "<style>@font-face{font-family:x;src:url(a.bin)}body{font-family:x}</style>x",
    ],
)
async def test_an_asset_that_cannot_be_decoded_is_a_failed_resource(job, html, capture):
    outcome = await job(
        bundle=HtmlBundle(html.encode(), {"a.bin": POINTER}), output=capture, fail_on=["resource_failed"]
    )
    assert cause(outcome) == ("application", "resource_failed")
    assert "a.bin" in outcome.failure.message


async def test_a_sites_image_that_cannot_be_decoded_is_a_warning(job, site):
    site.add("/logo.png", Reply(POINTER, content_type="image/png"))
    outcome = await job("<img src=/logo.png><img src=/logo.png?pixel width=1 height=1>", output="screenshot")
    assert warned(outcome, "resource_failed") == [f"{site.url('/logo.png')} is not an image that the browser can read."]


async def test_an_assets_use_decides_its_type(job):
    html = """<!doctype html><link rel=stylesheet href=a_files/css2><link rel=stylesheet href=style.php>
    <div></div><img src=logo><iframe src=inner.php></iframe><script type=module src=app.js.download></script>"""
    assets = {
        "a_files/css2": BOX.removeprefix("<style>").removesuffix("</style>").encode(),
        "style.php": b"div{background:red}",
        "logo": b"<svg xmlns='http://www.w3.org/2000/svg'><rect width='200' height='200' fill='red'/></svg>",
        "inner.php": coloured(RED).encode(),
        "app.js.download": b"document.title = 'ran'",
    }
    outcome = await job(
        bundle=HtmlBundle(html.encode(), assets), steps=[evaluate("document.title")], output="screenshot"
    )
    assert picture(outcome).crop((0, 0, 200, 600)).getcolors() == [(200 * 600, RED)]
    assert (result(outcome), outcome.warnings) == ({"value": "ran"}, [])


@pytest.mark.parametrize("path", ["file:///nowhere/logo.png", r"C:\Users\me\logo.png"])
@pytest.mark.parametrize("html", ["<img src='{}'>", "<link rel=stylesheet href='{}'>"])
async def test_a_path_on_the_authors_machine_is_a_missing_asset(job, html, path):
    outcome = await job(bundle=HtmlBundle(html.format(path).encode()), output="screenshot")
    assert cause(outcome) == ("application", "asset_missing")
    assert "logo.png" in outcome.failure.message


@pytest.mark.parametrize("template", ["<img src=logo.png>", "<p style=\"background:url('./logo.png')\">see url(x)</p>"])
async def test_a_header_has_its_assets(job, template):
    options = {"type": "pdf", "header_template": template}
    outcome = await job(bundle=HtmlBundle(b"Invoice", {"logo.png": png(RED)}), output=options)
    assert (b"/Subtype /Image" in output(outcome), outcome.warnings) == (True, [])
    assert cause(await job(bundle=HtmlBundle(b"Invoice"), output=options)) == ("application", "asset_missing")
    assert "logo.png" in warned(await job("Invoice", output=options), "resource_failed")[0]


async def test_a_headers_image_that_cannot_be_decoded_is_a_warning(job):
    options = {"type": "pdf", "footer_template": "<img src=logo.png>", "margin": "1in"}
    assert warned(await job(bundle=HtmlBundle(b"x", {"logo.png": POINTER}), output=options), "resource_failed")


@pytest.mark.skipif(bool(fonts.find_missing_scripts()), reason="`make setup` could not install fonts here")
async def test_japanese_arabic_and_emoji_have_real_glyphs(job):
    cells = ["あ", "語", "ع", "ش", "🙂", "🧠", "\U0010fffd"]
    page = "".join(f"<div style='height:100px;font-size:50px;overflow:hidden'>{cell}</div>" for cell in cells)
    image = picture(await job(BOX + page, output="screenshot"))
    drawn = [image.crop((0, top, 200, top + 100)) for top in range(0, 700, 100)]
    assert len({cell.tobytes() for cell in drawn}) == len(cells)  # boxes would all be alike, and like the last
    assert all(cell.convert("HSV").getextrema()[1][1] > 100 for cell in drawn[4:6])

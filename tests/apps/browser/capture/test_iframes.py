"""Captures and limits in iframes and workers."""

import io

import pytest
from PIL import Image

from apps.core.units import MB
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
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
    result,
    script_reply,
    start_driver,
    warned,
)
from tests.support.servers.sites import Reply

FULL_PAGE = {"type": "screenshot", "full_page": True}
SPIN = "<script>onload = () => setTimeout(() => { for (;;); }, 50)</script>"
OBSERVED = """<img id=late style="display:block" width=99 height=99>
<script>new IntersectionObserver(([entry]) => entry.isIntersecting && (late.src = "/red.png")).observe(late)</script>"""


@pytest.fixture
def job(job, site):
    site.add("/red.png", image_reply(RED))
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    return lambda page, **fields: job(page, route=route, viewport={"width": 400, "height": 600}, **fields)


@pytest.fixture
def frame(site):
    """An iframe of the page's own origin, of an opaque one, or of another site, which has a process of its own."""

    def frame(page, kind="other site", height=150, width="300px"):
        url = site.add("/frame", page)
        url = url.replace("127.0.0.1", "localhost") if kind == "other site" else url
        sandbox = "sandbox" if kind == "sandboxed" else ""
        return f"<iframe {sandbox} src={url} style='display:block;border:0;width:{width};height:{height}px'></iframe>"

    return frame


def gap(height):
    return f"<div style='height:{height}px'></div>"


def colours(image, *box):
    return {colour for _, colour in image.crop(box).getcolors()}


@pytest.mark.parametrize(("kind", "scale"), [("other site", 1), ("other site", 2), ("sandboxed", 1), ("own", 1)])
async def test_a_full_page_has_a_frame_that_is_far_down(job, frame, kind, scale):
    page = coloured(BLUE, gap(3000) + frame(coloured(GREEN), kind) + gap(900))
    outcome = await job(page, output=FULL_PAGE, scale=scale)
    image = picture(outcome)
    assert colours(image, 0, 3000 * scale, 300 * scale, 3150 * scale) == {GREEN}
    assert sorted(image.getcolors()) == [(300 * 150 * scale**2, GREEN), ((400 * 4050 - 300 * 150) * scale**2, BLUE)]
    assert outcome.warnings == []


async def test_a_tall_frame_is_whole_and_a_fixed_bar_is_there_once(job, frame):
    bar = "<div id=bar style='position:fixed;top:0;width:100%;height:40px;background:blue'></div>"
    page = coloured(BLUE, bar + frame(coloured(GREEN, gap(1900) + OBSERVED), height=2000))
    steps = [{"do": "screenshot", "full_page": True}, evaluate("[scrollY, getComputedStyle(bar).opacity]")]
    outcome = await job(page, steps=steps)
    assert (result(outcome), outcome.warnings) == ({"value": [0, "1"]}, [])
    image = Image.open(io.BytesIO(outcome.captures[0].data)).convert("RGB")
    strips = [colours(image, 0, top, 99, bottom) for top, bottom in ((0, 40), (40, 1900), (1900, 1999))]
    assert strips == [{BLUE}, {GREEN}, {RED}]


@pytest.mark.parametrize(
    ("height", "options"),
    [(150, {"selector": "iframe"}), (900, {"selector": "iframe", "format": "jpeg"})],
)
async def test_an_element_that_is_a_frame(job, frame, height, options):
    page = coloured(BLUE, gap(3000) + frame(coloured(GREEN), height=height))
    outcome = await job(page, output={"type": "screenshot", **options})
    assert Image.open(io.BytesIO(output(outcome))).format.lower() == options.get("format", "png")
    for y in (9, height - 9):
        assert picture(outcome).getpixel((9, y)) == pytest.approx(GREEN, abs=3)


async def test_a_frame_that_cannot_be_scrolled_to_is_a_warning(job, frame):
    page = coloured(BLUE, gap(2000) + frame(coloured(GREEN)) + "<script>onscroll = () => scrollTo(0, 0)</script>")
    assert "could not be scrolled to" in warned(await job(page, output=FULL_PAGE), "content_clipped")[0]


async def test_a_frame_that_is_hidden_on_purpose_is_no_warning(job, frame):
    green = frame(coloured(GREEN))
    hidden = f"<div style='position:fixed;top:100%'>{green}</div><div style='height:0;overflow:hidden'>{green}</div>"
    outcome = await job(coloured(BLUE, gap(1000) + hidden + gap(1000)), output=FULL_PAGE)
    assert (picture(outcome).getcolors(), outcome.warnings) == ([(400 * 2000, BLUE)], [])


async def test_a_pdf_has_the_frame_of_another_site_or_says_that_it_has_not(job, frame):
    page = coloured(BLUE, gap(1500) + frame(coloured(GREEN)))
    outcome = await job(page, output={"type": "pdf", "print_background": False})
    (printed,) = pdf(outcome).pages[1].images
    assert (printed.image.convert("RGB").getcolors(), outcome.warnings) == ([(300 * 150, GREEN)], [])
    strict = Reply(page, headers={"Content-Security-Policy": "img-src 'self'"})
    assert "could not be printed" in warned(await job(strict, output="pdf"), "content_clipped")[0]


def areas(image):
    return {colour: count for count, colour in image.getcolors()}


async def test_what_is_sticky_stays_beside_and_over_a_clipped_frame(job, frame):
    clipped = f"<div style='width:200px;overflow:hidden'>{frame(coloured(GREEN), height=1500, width='400px')}</div>"
    aside = (
        "<aside style='position:sticky;top:0;margin:-50px 0 0 -50px;width:250px;height:150px;background:red'></aside>"
    )
    page = coloured(BLUE, f"{gap(900)}<div style='display:flex'>{clipped}{aside}</div>{gap(900)}")
    outcome = await job(page, output=FULL_PAGE)
    found = areas(picture(outcome))
    assert (found[RED], found[GREEN], outcome.warnings) == (250 * 150, 200 * 1500 - 50 * 100, [])


async def test_a_sticky_frame_taller_than_the_viewport_is_whole(job, frame):
    tall = frame(coloured(GREEN, gap(700) + "<div style='height:100px;background:red'></div>"), height=800)
    page = coloured(BLUE, f"{gap(800)}<div style='height:2500px'><div style='position:sticky;top:0'>{tall}</div></div>")
    image = picture(outcome := await job(page, output=FULL_PAGE))
    assert (colours(image, 0, 800, 300, 1500), colours(image, 0, 1500, 300, 1600)) == ({GREEN}, {RED})
    assert outcome.warnings == []


async def test_a_frame_that_is_replaced_as_it_comes_into_view(job, frame):
    renew = "new IntersectionObserver(([entry]) => entry.isIntersecting && (slot.innerHTML += '')).observe(slot)"
    page = coloured(BLUE, f"{gap(2000)}<div id=slot>{frame(coloured(GREEN))}</div><script>{renew}</script>")
    outcome = await job(page, output=FULL_PAGE)
    assert (areas(picture(outcome)).get(GREEN), outcome.warnings) == (300 * 150, [])


@pytest.mark.parametrize("is_nested", [False, True])
async def test_a_pdf_has_a_frame_alone_and_as_wide_as_on_the_paper(job, site, frame, is_nested):
    halves = "<body style='margin:0'><div style='width:50%;height:700px;background:lime'></div>"
    caption = "<h2 style='position:absolute;top:50px;color:red'>Caption</h2>"
    inner = coloured(BLUE, f"<div style='overflow:hidden'>{frame(halves, height=700, width='100%')}</div>{caption}")
    holder = f"<iframe src={site.add('/holder', inner)} style='border:0;width:100%;height:700px'></iframe>"
    page = coloured(BLUE, holder) if is_nested else inner
    outcome = await job(page, output={"type": "pdf", "width": "960px", "height": "960px"})
    (sheet,) = pdf(outcome).pages
    (printed,) = sheet.images
    assert printed.image.size == (960, 700)
    assert colours(printed.image, 0, 0, 480, 700) == {(0, 255, 0, 255)}
    assert colours(printed.image.getchannel("A"), 480, 0, 960, 700) == {0}
    assert (sheet.extract_text(), outcome.warnings) == ("Caption", [])


async def test_a_full_page_has_what_loads_late_in_a_frame_or_far_across(job, frame):
    in_frame = coloured(BLUE, frame(coloured(GREEN, gap(3000) + OBSERVED), "own", height=3100))
    assert picture(await job(in_frame, output=FULL_PAGE)).getpixel((50, 3050)) == RED
    across = coloured(BLUE, f"<div style='margin-left:3000px;width:99px'>{OBSERVED}</div>")
    assert picture(await job(across, output=FULL_PAGE)).getpixel((3050, 50)) == RED


async def test_a_frames_meta_refresh_is_followed(job, site, frame):
    leaving = coloured(RED, f"<meta http-equiv=refresh content='1;url={site.add('/next', coloured(GREEN))}'>")
    assert picture(await job(coloured(BLUE, frame(leaving)), output="screenshot")).getpixel((9, 9)) == GREEN


async def test_a_page_is_printed_and_traced_although_a_frame_spins(job, frame):
    page = "<p>fine</p>" + frame(SPIN)
    steps = [{"do": "wait_for", "ms": 200}, evaluate("1")]
    outcome = await job(page, steps=steps, output="pdf", diagnostics=["trace"])
    assert "fine" in pdf(outcome).pages[0].extract_text()
    assert warned(outcome, "resource_failed")[0].endswith("/frame does not respond.")


async def test_a_frame_that_crashes_fails_the_job(job, frame):
    glutton = "<script>const kept = []; for (;;) kept.push(new Array(4e6).fill(0.5))</script>"
    assert cause(await job(frame(glutton), output="screenshot")) == ("application", "page_crashed")


async def test_workers_that_spin_leave_the_page_alone(job, site):
    site.add("/spin.js", script_reply("for (;;);"))
    starts = "new Worker('/spin.js'); new SharedWorker('/spin.js'); navigator.serviceWorker.register('/spin.js')"
    outcome = await job(coloured(GREEN, f"<script>{starts}</script>"), wait_for={"ms": 300}, output="screenshot")
    assert picture(outcome).getpixel((9, 9)) == GREEN


@pytest.mark.parametrize("logging", ["console.log(text)", "console.assert(false, text)", "reportError(text)"])
async def test_a_workers_flood_of_logs_leaves_the_driver_small(job, site, chromium, logging):
    driver = await start_driver(chromium, site)
    before = driver.memory_info().rss
    flood = f"for (let n = 0; n < 200; n++) {{ const text = String(n).padEnd(1e6, 'x'); {logging} }} postMessage(1)"
    site.add("/flood.js", script_reply(flood))
    page = "<script>done = false; new Worker('/flood.js').onmessage = () => done = true</script>"
    assert output(await job(page, steps=[{"do": "wait_for", "script": "done"}], output="screenshot"))
    assert driver.memory_info().rss - before < 150 * MB


async def test_every_kind_of_frame_and_worker_sees_the_profile(job, site, frame):
    seen = "[navigator.language, Intl.DateTimeFormat().resolvedOptions().timeZone, navigator.userAgent]"
    site.add("/shared.js", script_reply(f"onconnect = event => event.ports[0].postMessage({seen})"))
    site.add("/service.js", script_reply(f"onmessage = event => event.source.postMessage({seen})"))
    page = """<script>heard = [];
    onmessage = navigator.serviceWorker.onmessage = event => heard.push(event.data);
    new SharedWorker("/shared.js").port.onmessage = onmessage;
    navigator.serviceWorker.register("/service.js");
    navigator.serviceWorker.ready.then(worker => worker.active.postMessage(1));
    </script>""" + frame(f"<script>parent.postMessage({seen}, '*')</script>")
    device = DeviceProfile(locale="de-DE", timezone="Europe/Berlin", user_agent='Our "own"')
    outcome = await job(page, device=device, wait_for={"script": "heard.length == 3"}, steps=[evaluate("heard")])
    assert result(outcome)["value"] == [["de-DE", "Europe/Berlin", 'Our "own"']] * 3

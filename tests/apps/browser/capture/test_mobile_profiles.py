"""Profiles with `mobile` and `touch`: what pages see of them, compared with plain Playwright, and their captures."""

import io
import json
from dataclasses import replace

import pytest
from PIL import Image, ImageChops

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import BLUE, GREEN, RED, WHITE, evaluate, eventually, pdf, picture, result

ANDROID = "Mozilla/5.0 (Linux; Android 14; Pixel 8) AppleWebKit/537.36 Chrome/150.0.0.0 Mobile Safari/537.36"
PHONE = DeviceProfile(width=390, height=844, user_agent=ANDROID, mobile=True, touch=True)
META = '<!doctype html><meta name=viewport content="width=device-width, initial-scale=1">'
REPORT = """<body><script>addEventListener("load", () => requestAnimationFrame(async () => {
  const queries = ["hover: none", "any-hover: none", "pointer: coarse", "any-pointer: fine", "orientation: portrait"];
  const seen = [
    document.documentElement.clientWidth, screen.width, screen.height, screen.orientation.type,
    screen.orientation.angle,
    navigator.maxTouchPoints, "ontouchstart" in window, window === top && typeof orientation, navigator.userAgent,
    navigator.userAgentData.mobile, navigator.userAgentData.platform,
    ...queries.map(query => `${query} ${matchMedia(`(${query})`).matches}`),
  ];
  await fetch(`/seen${location.pathname}`, {method: "POST", body: JSON.stringify(seen)});
}))</script>"""


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


def take_reports(site):
    reports = {
        visit.path: [*json.loads(visit.body), visit.headers["Sec-CH-UA-Mobile"]]
        for visit in site.visits
        if visit.path.startswith("/seen/")
    }
    site.visits.clear()
    return reports


@pytest.mark.parametrize(
    "device",
    [PHONE, replace(PHONE, width=844, height=390, touch=False), DeviceProfile(touch=True)],
    ids=["phone", "landscape without touch", "desktop with touch"],
)
@pytest.mark.parametrize("steps", [[], [evaluate("0")]], ids=["direct", "with Playwright"])
async def test_pages_frames_and_popups_see_what_they_see_under_playwright(job, site, plain_browser, device, steps):
    other = f"localhost:{site.server_port}"
    site.add("/frame", META + REPORT)
    site.add("/popup", "<!doctype html>" + REPORT)
    site.add(
        "/page",
        f"{META}{REPORT}<iframe src={site.url('/frame')}></iframe><script>open('{site.url('/popup')}')</script>",
    )
    first = f"<script>location = 'http://{other}/page'</script>"
    site.add("/count", lambda _: str(sum(visit.path.startswith("/seen/") for visit in site.visits)))
    all_reported = {"script": "fetch('/count').then(response => response.json()).then(count => count === 3)"}
    route = RouteRules(allow_private=(site.address, other))
    result(await job(first, device=device, route=route, steps=steps, wait_for=all_reported, output="content"))
    ours = take_reports(site)
    async with await plain_browser.new_context(
        viewport={"width": device.width, "height": device.height},
        user_agent=device.user_agent or None,
        locale=device.locale,
        is_mobile=device.mobile,
        has_touch=device.touch,
    ) as context:
        await (await context.new_page()).goto(site.url(), wait_until="commit")
        await eventually(lambda: sum(visit.path.startswith("/seen/") for visit in site.visits) == 3)
    assert ours == take_reports(site)


LAYOUTS = {
    "meta viewport": (META, 390),
    "no meta viewport": ("<!doctype html>", 980),
    "wider than the screen": (META, 1170),
    "zoomed out to fit": (META.replace(", initial-scale=1", ""), 1170),
}
FULL_PAGE = {"type": "screenshot", "full_page": True}


@pytest.fixture(params=LAYOUTS)
def layout(request):
    """The start of a page that is 6,000 pixels high, and its width. Its background shows whether it sees a mouse."""
    head, width = LAYOUTS[request.param]
    style = f"""<style>body {{ margin: 0; width: {width}px; height: 6000px; position: relative; font: 20px sans-serif }}
    @media (hover: hover) {{ body {{ background: rgb{RED} }} }}
    .box {{ position: absolute; right: 0; width: 200px; height: 100px; border: 0 }}</style><body>"""
    return head + style, width


def colours(image):
    return {colour for _, colour in image.getcolors(2**24)}


async def test_the_viewport_has_the_pixels_of_a_plain_script_s(job, site, plain_browser, layout):
    rows = "".join(f"<div style='height:100px;background:hsl({n * 37} 70% 70%)'></div>" for n in range(60))
    scroll = "scrollTo(0, 1000)"
    ours = picture(
        await job(layout[0] + rows, device=replace(PHONE, scale=2), steps=[evaluate(scroll)], output="screenshot")
    )
    options = {"device_scale_factor": 2, "is_mobile": True, "has_touch": True}
    async with await plain_browser.new_context(viewport={"width": 390, "height": 844}, **options) as context:
        await (page := await context.new_page()).goto(site.url())
        await page.evaluate(scroll)
        theirs = Image.open(io.BytesIO(await page.screenshot())).convert("RGB")
    assert ours.size == (780, 1688)
    # Playwright's clip is rounded, so the edges of the rows may be a pixel apart.
    different = (
        ImageChops.difference(ours.crop((0, 0, *theirs.size)), theirs).convert("L").point(lambda level: level > 4)
    )
    assert different.histogram()[1] < 0.03 * 780 * 1688


async def test_elements_and_clips_are_cut_in_css_pixels_and_keep_the_touch_screen(job, layout):
    html, width = layout
    html += "".join(f"<div class=box id=at{y} style='top:{y}px;background:rgb{BLUE}'></div>" for y in (1200, 5000))
    areas = [{"selector": "#at1200"}, {"selector": "#at5000"}]
    areas += [{"clip": {"x": width - 200, "y": y, "width": 200, "height": 200}} for y in (1200, 5000)]
    steps = [
        *({"do": "screenshot", **area} for area in areas),
        evaluate("[matchMedia('(hover: none)').matches, navigator.maxTouchPoints]"),
    ]
    outcome = await job(html, device=replace(PHONE, scale=2), steps=steps)
    assert (result(outcome), outcome.warnings) == ({"value": [True, 1]}, [])
    shots = [Image.open(io.BytesIO(capture.data)).convert("RGB") for capture in outcome.captures]
    assert [shot.size for shot in shots] == [(400, 200)] * 2 + [(400, 400)] * 2
    assert [colours(shot.crop((0, 0, 400, 200))) for shot in shots] == [{BLUE}] * 4
    assert [colours(shot.crop((0, 200, 400, 400))) for shot in shots[2:]] == [{WHITE}] * 2


async def test_a_full_page_has_its_frames_its_revealed_section_and_its_bottom_bar_at_the_end(job, site, layout):
    html, width = layout
    other = f"localhost:{site.server_port}"
    site.add("/frame", f"<body style='margin:0;background:rgb{GREEN}'><div style='height:50px;background:rgb{BLUE}'>")
    html += "".join(f"<iframe class=box style='top:{y}px' src=//{other}/frame></iframe>" for y in (1200, 4000))
    html += f"""<div class=box id=late style='top:5000px;opacity:0;background:rgb{BLUE}'></div>
    <div style='position:fixed;left:0;bottom:0;width:100%;height:60px;background:rgb{GREEN}'></div><script>
    new IntersectionObserver(([seen]) => late.style.opacity = Number(seen.isIntersecting)).observe(late)</script>"""
    route = RouteRules(allow_private=(site.address, other))
    pan = evaluate("document.querySelector('iframe').scrollIntoView({block: 'nearest', inline: 'nearest'})")
    outcome = await job(html, device=PHONE, route=route, steps=[pan], output=FULL_PAGE)
    shot = picture(outcome)
    assert (shot.size, outcome.warnings) == ((pytest.approx(width, abs=1), 6000), [])
    inside = {1210: BLUE, 1290: GREEN, 1310: WHITE, 4010: BLUE, 4040: BLUE, 4060: GREEN, 4110: WHITE, 5050: BLUE}
    assert {y: shot.getpixel((width - 190, y)) for y in inside} == inside
    assert colours(shot.crop((0, 0, 100, 5935))) == {WHITE}
    assert colours(shot.crop((0, 5945, 100, 5995))) == {GREEN}


async def test_a_pdf_keeps_a_fixed_bar_off_its_text(job, layout):
    html = layout[0] + "".join(f"<p>Line {number}" for number in range(100))
    html += "<div style='position:fixed;left:0;bottom:0;width:100%;height:100px;background:silver'></div>"
    sheets = [
        [page.extract_text() for page in pdf(await job(html, device=device, output="pdf")).pages]
        for device in (PHONE, DeviceProfile())
    ]
    assert sheets[0] == sheets[1]


async def test_a_frame_in_a_zoomed_out_page_is_sharp_and_the_zoom_is_restored(job, site):
    other = f"localhost:{site.server_port}"
    stripes = "".join(f"<div style='height:1px;background:rgb{colour}'></div>" for colour in (BLUE, GREEN) * 50)
    site.add("/frame", f"<body style=margin:0>{stripes}")
    frame = f"<iframe src=//{other}/frame style='display:block;border:0;height:3000px'></iframe>"
    steps = [{"do": "screenshot", "full_page": True}, evaluate("visualViewport.scale")]
    route = RouteRules(allow_private=(site.address, other))
    outcome = await job(f"<!doctype html><body style=margin:0>{frame * 2}", device=PHONE, route=route, steps=steps)
    assert result(outcome) == {"value": pytest.approx(390 / 980, abs=0.001)}
    shot = Image.open(io.BytesIO(outcome.captures[0].data)).convert("RGB")
    assert [colours(shot.crop((0, top, 200, top + 100))) for top in (0, 3000)] == [{BLUE, GREEN}] * 2

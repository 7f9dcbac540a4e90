"""Loadline's own CDP client must not change a capture: each is compared with that of a plain Playwright script."""

import io
from dataclasses import replace

import pytest
from PIL import Image, ImageChops
from pypdf import PdfReader

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import evaluate, output, pdf, picture

OWN_VARIATION = 4
"""Out of 255. Two captures by the plain script can themselves differ by 2 at the edges of the pane's content."""
ROWS = "".join(f"<tr><td>{n}<td style='background:hsl({n * 7} 70% 80%)'>Crate {n}<td>{n * 3.7:.2f}" for n in range(300))
PAGE = f"""<!doctype html><style>body {{ font: 15px sans-serif }} td {{ border: 1px solid #999; border-radius: 4px }}
#pane {{ position: fixed; top: 20px; right: 20px; width: 400px; height: 300px; overflow: auto; background: #ffe }}
#slid {{ position: absolute; top: 5000px; left: 300px; will-change: transform; transform: translateY(-4900px) }}</style>
<table>{ROWS}</table><div id=pane><table>{ROWS}</table></div><p id=slid>From far below</p>"""
FONTS = (
    "<!doctype html><style>@media (prefers-color-scheme: dark) { body { background: #123; color: #eee } }</style>"
    + "".join(
        f"<p style='font-family:{family}'>Grüße, 日本語, 1.234,5 <input value=Field> <button>Go</button>"
        for family in ("initial", "serif", "sans-serif", "monospace", "cursive", "fantasy", "system-ui")
    )
)
WHAT_A_PAGE_SEES = """<body><script>(async () => {
  const queries = ["hover: hover", "pointer: fine", "prefers-color-scheme: dark", "prefers-reduced-motion: reduce"];
  const hints = await navigator.userAgentData.getHighEntropyValues(["architecture", "platformVersion"]);
  document.body.textContent = window.seen = JSON.stringify([
    innerWidth, innerHeight, screen.width, screen.height, screen.orientation.type,
    devicePixelRatio, navigator.languages, navigator.userAgent, navigator.webdriver, hints, history.length,
    new Date(0).toLocaleString(), document.hasFocus(), document.visibilityState,
    queries.map(query => matchMedia(`(${query})`).matches), !!document.createElement("canvas").getContext("webgl"),
  ]);
})()</script>"""
ANDROID = "Mozilla/5.0 (Linux; Android 14; Pixel 8) AppleWebKit/537.36 Chrome/150.0.0.0 Mobile Safari/537.36"
DEVICES = [DeviceProfile(), DeviceProfile("de-DE", "Europe/Berlin", 600, 700, 2, "dark", ANDROID)]


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture
async def open_plain(plain_browser, site):
    """Return a function that opens the site's first page with plain Playwright."""

    async def open_plain(device=DEVICES[0]):
        context = await plain_browser.new_context(
            viewport={"width": device.width, "height": device.height},
            device_scale_factor=device.scale,
            locale=device.locale,
            timezone_id=device.timezone,
            color_scheme=device.color_scheme,
            user_agent=device.user_agent or None,
        )
        page = await context.new_page()
        await page.goto(site.url())
        return page

    yield open_plain
    for context in plain_browser.contexts:
        await context.close()


def assert_same_pixels(outcome, png):
    ours, theirs = picture(outcome), Image.open(io.BytesIO(png)).convert("RGB")
    assert ours.size == theirs.size
    difference = ImageChops.difference(ours, theirs)
    assert max(most for _, most in difference.getextrema()) <= OWN_VARIATION, f"They differ in {difference.getbbox()}."


@pytest.mark.parametrize(
    "script, full_page", [("", False), ("scrollTo(0, 3000); pane.scrollTop = 5000", False), ("", True)]
)
async def test_a_screenshot_has_the_pixels_of_a_plain_script_s(job, open_plain, script, full_page):
    steps = [evaluate(f"() => {{ {script} }}")] if script else []
    outcome = await job(PAGE, steps=steps, output={"type": "screenshot", "full_page": full_page})
    page = await open_plain()
    await page.evaluate(f"() => {{ {script} }}")
    assert_same_pixels(outcome, await page.screenshot(full_page=full_page))


@pytest.mark.parametrize("device", DEVICES)
async def test_fonts_and_controls_match(job, open_plain, device):
    outcome = await job(FONTS, device=device, output="screenshot")
    assert_same_pixels(outcome, await (await open_plain(device)).screenshot())


@pytest.mark.parametrize("device", [replace(device, scale=1) for device in DEVICES])
async def test_fonts_and_controls_match_in_another_site_s_frame(job, site, open_plain, device):
    """At any other scale Chromium stretches the frame's picture, while the capture is changing the page's scale."""
    frame_url = site.add("/frame", FONTS).replace("127.0.0.1", "localhost")
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    html = f"{FONTS}<iframe src={frame_url} width=550 height=300></iframe>"
    outcome = await job(html, device=device, route=route, output="screenshot")
    page = await open_plain(device)
    await page.frames[1].evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert_same_pixels(outcome, await page.screenshot())


async def test_a_pdf_has_the_text_of_a_plain_script_s_on_the_same_pages(job, open_plain):
    ours = pdf(await job(f"{FONTS}<table>{ROWS}</table>", output="pdf"))
    theirs = PdfReader(io.BytesIO(await (await open_plain()).pdf(format="A4", print_background=True)))
    assert len(ours.pages) > 5
    assert [page.extract_text() for page in ours.pages] == [page.extract_text() for page in theirs.pages]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps", [[], [evaluate("0")]], ids=["direct", "with Playwright"])
async def test_a_page_sees_the_same_device(job, site, open_plain, device, steps):
    outcome = await job(
        WHAT_A_PAGE_SEES, device=device, wait_for={"script": "window.seen"}, steps=steps, output="content"
    )
    seen = await (await (await open_plain(device)).wait_for_function("window.seen")).json_value()
    assert output(outcome).decode().partition("<body>")[2].partition("</body>")[0] == seen
    ours, theirs = ({name.lower(): value for name, value in visit.headers.items()} for visit in site.visits_to("/"))
    assert ours == theirs

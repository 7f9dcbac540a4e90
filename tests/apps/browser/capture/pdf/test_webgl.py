"""A PDF has the picture of a WebGL canvas that does not preserve its drawing buffer."""

import pytest

from tests.apps.browser.capture.pictures import area, open_picture, render
from tests.apps.browser.support import BLUE, GREEN, RED, evaluate, result
from tests.support.servers.sites import Reply

CANVAS = "<canvas style=display:block width=200 height=100></canvas>"
ONE_CANVAS = pytest.approx(200 * 100, rel=0.03)


def build_page(html=CANVAS, canvas="document.querySelector('canvas')", context="'webgl'", then=""):
    """Return a page that draws once, in green, on the lowest 100 rows of its canvas."""
    return f"""<!doctype html><body style=margin:0>{html}<script>canvas = {canvas}; gl = canvas.getContext({context});
    draw = () => {{ gl.enable(gl.SCISSOR_TEST); gl.scissor(0, 0, 200, 100); gl.clearColor(0, 128 / 255, 0, 1);
      gl.clear(gl.COLOR_BUFFER_BIT) }}; draw(); {then}</script>"""


PAGES = {
    "once": build_page(),
    "opaque": build_page(context="'webgl2', {alpha: false}"),
    "every frame": build_page(then="(function loop() { draw(); requestAnimationFrame(loop) })()"),
    "before printing": build_page(then="onbeforeprint = draw"),
    "on resize": build_page(
        then="""onresize = () => (canvas.width = 200, requestAnimationFrame(draw));
        new ResizeObserver(onresize).observe(document.body)"""
    ),
    "on a media query": build_page(
        then="""matchMedia("(max-width: 900px)").onchange = () => {
          document.querySelector("canvas").width = 200; requestAnimationFrame(draw) }"""
    ),
    "far down": build_page("<div style=height:2400px></div>" + CANVAS),
    "taller than the viewport": build_page(CANVAS.replace("100", "900")),
    "shadow root": build_page(
        f"<div id=host><template shadowrootmode=open>{CANVAS}</template></div>", "host.shadowRoot.firstChild"
    ),
    "offscreen": build_page(canvas="document.querySelector('canvas').transferControlToOffscreen()"),
    "strict policy": Reply(build_page(), headers={"Content-Security-Policy": "img-src 'none'"}),
}


@pytest.mark.parametrize("page", PAGES)
async def test_the_canvas_is_printed(job, page):
    outcome = await job(PAGES[page], output="pdf")
    assert (area(GREEN, *render(outcome)), outcome.warnings) == (ONE_CANVAS, [])


async def test_what_is_behind_and_in_front_of_the_canvas_stays_there(job):
    marker = "<div style='position:absolute;top:150px;width:50px;height:50px;background:red'></div>"
    page = build_page(f"<div style=background:blue;width:200px>{CANVAS.replace('100', '200')}</div>{marker}")
    sheet = render(await job(page, output="pdf"))[0]
    points = {BLUE: (100, 50), GREEN: (100, 150), RED: (25, 175)}
    assert [area(colour, sheet.crop((x, y, x + 1, y + 1))) for colour, (x, y) in points.items()] == [1, 1, 1]


async def test_the_page_is_as_it_was_afterwards(job):
    state = "[document.body.innerHTML, canvas.isConnected]"
    after = [evaluate(state, "after"), evaluate("!!unused.getContext('bitmaprenderer')"), {"do": "screenshot"}]
    outcome = await job(
        build_page(CANVAS + "<canvas id=unused></canvas>"), steps=[evaluate(state, "before"), {"do": "pdf"}, *after]
    )
    values = result(outcome)
    assert (values["after"], values["value"]) == (values["before"], True)
    assert area(GREEN, open_picture(outcome.captures[1].data)) == 200 * 100

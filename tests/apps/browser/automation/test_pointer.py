"""Where clicks, hovers and taps land, in the page and in its frames."""

import io
import json

import pytest
from PIL import Image

from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import GREEN, cause, click, evaluate, result
from tests.support.factories.recordings import export, navigate, on, viewport

PAD = """<!doctype html><body style="margin:0"><div id=pad style="width:200px;height:100px;background:green"></div>
<input type=checkbox style="width:8px;height:8px"><div id=tall style="height:3000px"></div><script>seen = [];
for (const type of ["click", "touchstart", "touchend", "pointerdown", "mousemove"]) addEventListener(type, event => {
  const {clientX, clientY} = event.changedTouches?.[0] ?? event;
  seen.push({type, by: event.pointerType, shift: event.shiftKey, at: [clientX + scrollX, clientY + scrollY]});
});
of = type => seen.filter(event => event.type === type)</script>"""
FRAME_STYLES = {
    "default": "",
    "padding": "padding:16px",
    "borders": "border:solid;border-width:7px 3px 1px 20px;padding:1em 2%;box-sizing:border-box;margin:10.5px",
    "scaled": "padding:16px;transform:scale(.5)",
    "zoomed": "padding:16px;zoom:1.5",
    "rotated": "padding:16px;margin:100px;rotate:90deg;scale:1.25",
    "centred": "position:fixed;left:50%;top:50%;width:301px;height:151px;transform:translate(-50%,-50%)",
    "far below": "margin-top:3000px",
}


@pytest.fixture
def job(job, site):
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    return lambda *page, **fields: job(*page, route=route, **fields)


def cross_site(url):
    return url.replace("127.0.0.1", "localhost")


def framing(url, style=""):
    return f"<!doctype html><iframe src={url} style='{style}'></iframe>"


def equal(expression, value, **more):
    """Return a recorded step that waits for a value, and fails with the actual one once there is one as long."""
    actual, wanted = f"JSON.stringify({expression})", f"JSON.stringify({json.dumps(value)})"
    has_all = f"{expression}.length >= {len(value)}"
    script = f"if ({has_all} && {actual} !== {wanted}) throw Error({actual}); {has_all}"
    return {"type": "waitForExpression", "expression": script, **more}


@pytest.mark.parametrize(("name", "scale"), [*((name, 1) for name in FRAME_STYLES), ("padding", 2)])
async def test_a_recorded_click_lands_on_its_point_in_another_sites_frame(job, site, name, scale):
    pad = cross_site(site.add("/pad", PAD))
    points = [[60, 30], [1, 1], [199, 99]]
    clicks = [on("click", "#pad", offsetX=x, offsetY=y, target=pad) for x, y in points]
    landed = equal("of('click').map(event => event.at)", points, target=pad)
    url = site.add("/", framing(pad, FRAME_STYLES[name]))
    assert (await job(url=url, scale=scale, recording=export(*clicks, landed))).failure is None


@pytest.mark.parametrize("is_cross_site", [True, False])
async def test_steps_reach_their_point_through_nested_frames(job, site, is_cross_site):
    middle = site.add("/middle", framing(site.add("/pad", PAD), "padding:9px;border:5px solid;scale:.5"))
    page = framing(cross_site(middle) if is_cross_site else middle, "padding:16px;width:400px;height:300px")
    inside = {"frame": ["iframe", "iframe"]}
    steps = [
        {"do": "hover", "selector": "#pad"},
        {"do": "wait_for", "script": "seen.length"},
        evaluate("seen[0].at", "hover"),
        click("#pad", position={"x": 60, "y": 30}, modifiers=["Shift"]),
        click("#tall", position={"x": 10, "y": 1500}),
        click("input"),
        {"do": "expect", "selector": "input", "state": "checked"},
        evaluate("of('click').slice(0, 2).map(({at, shift}) => [at[0], at[1] - !shift * tall.offsetTop, shift])"),
    ]
    outcome = await job(page, scale=2, steps=[step | inside for step in steps])
    assert result(outcome) == {"hover": [100, 50], "value": [[60, 30, True], [10, 1500, False]]}


async def test_a_covered_frame_is_clicked_only_by_force(job, site):
    cover = "<div style='position:fixed;inset:0' onclick='document.title = `cover`'></div>"
    page = framing(cross_site(site.add("/pad", PAD))) + cover
    assert cause(await job(page, steps=[click("#pad", frame="iframe", timeout_s=1)])) == ("timeout", "step_timeout")
    steps = [click("#pad", frame="iframe", force=True), {"do": "expect", "title": "cover"}]
    assert (await job(page, steps=steps)).failure is None


@pytest.mark.parametrize(
    ("sandbox", "content"),
    [
        ("sandbox", "<input id=it type=checkbox>"),
        ("", "<div style='height:60px;overflow:auto'><p style='height:900px'></p><input id=it type=checkbox></div>"),
        (
            "",
            "<div><template shadowrootmode=open><label id=it><slot></slot><input type=checkbox hidden></label>"
            "</template>A long enough text</div>",
        ),
    ],
)
async def test_a_click_reaches_awkward_elements_of_a_frame(job, site, sandbox, content):
    page = f"<iframe {sandbox} src={cross_site(site.add('/inner', content))}></iframe>"
    steps = [click("#it"), {"do": "expect", "selector": "input", "state": "checked"}]
    assert (await job(page, steps=[step | {"frame": "iframe"} for step in steps])).failure is None


async def test_a_link_in_a_frame_that_replaces_the_page_is_followed(job, site):
    form = f"<form target=_top action={site.add('/next', '<h1>Next')}><button>Go</button></form>"
    steps = [click("button", frame="iframe"), evaluate("location.pathname")]
    assert result(await job(framing(cross_site(site.add("/form", form))), steps=steps)) == {"value": "/next"}


async def test_a_screenshot_of_an_element_in_a_padded_frame_shows_only_that_element(job, site):
    page = framing(cross_site(site.add("/pad", PAD)), "padding:16px")
    outcome = await job(page, steps=[{"do": "screenshot", "frame": "iframe", "selector": "#pad"}])
    assert outcome.failure is None
    assert Image.open(io.BytesIO(outcome.captures[0].data)).convert("RGB").getcolors() == [(200 * 100, GREEN)]


@pytest.mark.parametrize("place", ["page", "frame", "phone"])
async def test_touch_and_pen_are_replayed_as_they_were_recorded(job, site, place):
    url, where = site.add("/pad", PAD), {}
    if place == "frame":
        where = {"target": cross_site(url)}
        url = site.add("/", framing(cross_site(url), "padding:16px"))
    recording = export(
        *([viewport(490, 600, deviceScaleFactor=2, isMobile=True, hasTouch=True)] if place == "phone" else []),
        navigate(url),
        on("click", "#pad", offsetX=60, offsetY=30, deviceType="touch", **where),
        equal("seen.filter(event => event.type !== 'mousemove').map(event => [event.type, ...event.at])",
              [[kind, 60, 30] for kind in ("pointerdown", "touchstart", "touchend", "click")], **where),
        on("click", "#pad", offsetX=20, offsetY=10, deviceType="pen", **where),
        equal("of('click').map(event => [event.by, ...event.at])", [["touch", 60, 30], ["pen", 20, 10]], **where),
    )  # fmt: skip
    assert (await job(recording=recording)).failure is None

"""The `tap` step and recorded touches, on pages that a phone shows at their own width or zoomed out."""

import pytest

from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.automation.test_pointer import PAD, cross_site, equal, framing
from tests.apps.browser.support import click, evaluate, picture, result
from tests.support.factories.recordings import export, navigate, on, viewport

PHONE = DeviceProfile(width=390, height=700, scale=3, mobile=True, touch=True)
FITTED = "<meta name=viewport content='width=device-width, initial-scale=1'>"
LAYOUTS = {
    "fitted": FITTED,
    "zoomed out": "",
    "wider than the screen": FITTED + "<div style='position:absolute;width:1500px;height:1px'></div>",
}
TOUCH_EVENTS = ["pointerdown", "touchstart", "touchend", "click"]


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture
def job(job, site):
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    return lambda *page, **fields: job(*page, route=route, **{"device": PHONE} | fields)


def tap(selector, **more):
    return {"do": "tap", "selector": selector, **more}


@pytest.mark.parametrize("is_framed", [False, True], ids=["page", "frame"])
@pytest.mark.parametrize("layout", LAYOUTS)
async def test_taps_and_clicks_land_on_their_points(job, site, layout, is_framed):
    page, inside = PAD, {}
    if is_framed:
        page, inside = (
            framing(cross_site(site.add("/pad", PAD)), "margin:2000px 60px;padding:16px"),
            {"frame": "iframe"},
        )
    point = {"position": {"x": 60, "y": 30}}
    steps = [
        tap("#pad", **point),
        evaluate("seen.map(event => event.type).filter(type => type !== 'mousemove')", "events"),
        tap("#pad", **point),
        tap("#pad", **point),
        tap("#tall", position={"x": 10, "y": 2500}),
        click("#pad", **point),
        evaluate("of('click').map(({by, at}) => [by, at[0], at[1] > 200 ? at[1] - tall.offsetTop : at[1]])", "clicks"),
    ]
    seen = result(await job(page + LAYOUTS[layout], steps=[step | inside for step in steps]))
    assert seen["events"] == TOUCH_EVENTS
    wanted = [*[["touch", 60, 30]] * 3, ["touch", 10, 2500], ["mouse", 60, 30]]
    assert seen["clicks"] == [[by, pytest.approx(x, abs=2), pytest.approx(y, abs=2)] for by, x, y in wanted]


@pytest.mark.parametrize("layout", ["fitted", "zoomed out"])
async def test_a_tap_follows_a_link_and_opens_a_popup(job, site, layout):
    site.add(
        "/popup", LAYOUTS[layout] + "<button onclick='opener.document.title = `told`; window.close()'>Done</button>"
    )
    site.add("/next", LAYOUTS[layout] + "<button onclick='window.open(`/popup`)'>Open</button>")
    steps = [
        tap("#banner", optional=True, timeout_s=0.2),
        tap("a"),
        evaluate("location.pathname", "followed"),
        tap("button", popup=True),
        evaluate("[location.pathname, navigator.maxTouchPoints > 0]", "popup"),
        tap("button"),
        {"do": "expect", "title": "told"},
    ]
    outcome = await job(LAYOUTS[layout] + "<a href=/next>Next</a>", steps=steps)
    assert result(outcome) == {"followed": "/next", "popup": ["/popup", True]}


async def test_a_tap_follows_a_link_without_javascript(job, site):
    site.add("/next", "Next")
    outcome = await job("<a href=/next>On</a>", javascript=False, steps=[tap("a"), evaluate("location.pathname")])
    assert result(outcome) == {"value": "/next"}


async def test_a_tap_ends_when_the_page_cancels_its_click(job):
    page = "<p ontouchend='event.preventDefault(); document.title += `touch`' onclick='document.title += `click`'>Pad"
    assert result(await job(page, steps=[tap("p"), evaluate("document.title")])) == {"value": "touch"}


@pytest.mark.parametrize("layout", ["fitted", "zoomed out"])
async def test_a_recorded_double_tap_is_a_double_click(job, layout):
    page = LAYOUTS[layout] + "<script>seen = []</script><p onclick='seen.push(1)' ondblclick='seen.push(2)'>Pad"
    recording = export(on("doubleClick", "p", deviceType="touch"), equal("seen", [1, 1, 2]))
    result(await job(page, recording=recording))


@pytest.mark.parametrize("is_phone", [True, False])
async def test_a_recordings_device_sets_the_layout_and_adds_touch_to_the_page_and_its_frames(job, site, is_phone):
    inner = cross_site(site.add("/inner", "<p>Inner"))
    has_touch = "[navigator.maxTouchPoints > 0, matchMedia('(pointer: coarse)').matches]"
    recording = export(
        viewport(400, 600, isMobile=is_phone, hasTouch=is_phone),
        navigate(site.add("/", framing(inner))),
        equal("[document.documentElement.clientWidth]", [980 if is_phone else 400]),
        equal(has_touch, [True, True]),
        equal(has_touch, [True, True], target=inner),
    )
    result(await job(recording=recording, device=DeviceProfile() if is_phone else PHONE))


async def test_on_a_mobile_profile_a_recordings_output_keeps_the_phones_layout(job):
    recording = export(viewport(300, 500, isMobile=True, hasTouch=True))
    outcome = await job("<p>Wide", recording=recording, output={"type": "screenshot", "full_page": True})
    assert picture(outcome).width == 980

"""A screenshot of an element shows nothing that is fixed in front of it."""

import pytest

from tests.apps.browser.capture.pictures import area, open_picture
from tests.apps.browser.support import BLUE, GREEN, evaluate, picture, result

MAIN = "<main style='width:300px;height:{}px;background:green'>{}</main>".format
BAR = "<div id=bar style='position:fixed;left:0;width:100%;height:70px;background:red;{}'></div>".format
PAGE = "<!doctype html><body style=margin:0>"
ELEMENT = {"type": "screenshot", "selector": "main"}


@pytest.mark.parametrize(
    "overlay",
    [
        BAR("top:0") + BAR("bottom:0;pointer-events:none"),
        BAR("position:sticky;top:0") + "<div style=height:900px></div>",
        f"<div><template shadowrootmode=open>{BAR('top:0')}</template></div>",
        "<dialog id=consent>Accept?</dialog><script>consent.showModal()</script>",
    ],
    ids=["fixed", "sticky", "shadow", "modal"],
)
async def test_only_the_element_is_shown(job, overlay):
    assert picture(await job(PAGE + overlay + MAIN(1500, ""), output=ELEMENT)).getcolors() == [(300 * 1500, GREEN)]


async def test_an_element_in_a_frame_and_the_bar_afterwards(job, other_site):
    add, route = other_site
    url = add("/inner", PAGE + BAR("top:70px") + MAIN(150, ""))
    steps = [{"do": "screenshot", "frame": "iframe", "selector": "main"}, evaluate("getComputedStyle(bar).opacity")]
    outcome = await job(f"{PAGE}{BAR('top:0')}<iframe style=border:0 src={url}></iframe>", route=route, steps=steps)
    assert result(outcome) == {"value": "1"}
    assert open_picture(outcome.captures[0].data).getcolors() == [(300 * 150, GREEN)]


@pytest.mark.parametrize(
    "page",
    [
        MAIN(200, BAR("top:0;background:blue")),
        f"<div style=position:fixed;top:0>{MAIN(200, '<div style=height:70px;background:blue></div>')}</div>",
        BAR("top:0;background:blue") + "<main style=position:relative;width:300px;height:200px></main>",
    ],
    ids=["its own", "in a dialog", "behind it"],
)
async def test_what_belongs_to_the_element_stays(job, page):
    assert area(BLUE, picture(await job(PAGE + page, output=ELEMENT))) == 300 * 70

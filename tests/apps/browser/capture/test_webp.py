"""Screenshots as WebP, on each path that a screenshot can take."""

import io

import pytest
from PIL import Image

from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import BLUE, GREEN, cause, coloured, output

PAGE = f"<!doctype html><body style=margin:0><div style='width:100px;height:%dpx;background:rgb{BLUE}'></div>"
NARROW = {"width": 200, "height": 300}


def open_webp(outcome):
    image = Image.open(io.BytesIO(output(outcome)))
    assert image.format == "WEBP"
    return image.convert("RGBA")


def opaque(colour):
    return pytest.approx((*colour, 255), abs=4)


@pytest.mark.parametrize("transparent", [False, True])
@pytest.mark.parametrize(
    ("height", "area", "size"),
    [
        (300, {}, (200, 300)),
        (300, {"selector": "body"}, (200, 300)),
        (900, {"clip": {"y": 700, "width": 180, "height": 100}}, (180, 100)),
        (16_383, {"full_page": True}, (200, 16_383)),
    ],
    ids=["viewport", "element", "clip", "stitched"],
)
async def test_each_kind_of_screenshot(job, height, area, size, transparent):
    options = {"type": "screenshot", "format": "webp", "omit_background": transparent, **area}
    image = open_webp(await job(PAGE % height, viewport=NARROW, output=options))
    assert image.size == size
    assert image.getpixel((50, size[1] - 10)) == opaque(BLUE)
    assert image.getpixel((150, size[1] - 10))[3] == (0 if transparent else 255)


async def test_a_distant_frame_of_another_site_is_painted_and_the_rest_stays_transparent(job, site):
    other = f"localhost:{site.server_port}"
    site.add("/frame", coloured(GREEN))
    html = PAGE % 3000 + f"<iframe src=//{other}/frame style='border:0;width:100px'></iframe>"
    options = {"type": "screenshot", "format": "webp", "omit_background": True, "full_page": True}
    route = RouteRules(allow_private=(site.address, other))
    image = open_webp(await job(html, viewport=NARROW, route=route, output=options))
    assert (image.getpixel((50, 3050)), image.getpixel((150, 3050))[3]) == (opaque(GREEN), 0)


async def test_quality_is_80_by_default_and_sets_the_size(job):
    steps = [{"do": "screenshot", "format": "webp", "quality": quality} for quality in (0, 80, None, 100)]
    outcome = await job("Some words to compress. " * 200, viewport=NARROW, steps=steps)
    low, usual, default, high = (capture.data for capture in outcome.captures)
    assert len(low) < len(usual) < len(high) and default == usual
    assert (outcome.captures[0].name, outcome.captures[0].content_type) == ("step-1.webp", "image/webp")


async def test_a_page_past_the_limit_is_an_error_that_names_it(job):
    options = {"type": "screenshot", "format": "webp", "full_page": True}
    outcome = await job(PAGE % 8192, viewport=NARROW, scale=2, output=options)
    assert cause(outcome) == ("application", "too_large_for_webp")
    assert "400 by 16384 pixels, and WebP's limit is 16383 a side" in outcome.failure.message

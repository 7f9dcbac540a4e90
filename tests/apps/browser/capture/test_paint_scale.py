"""The small scale at which a job without a screenshot is painted shows in nothing that the job returns."""

import io

import pytest
from PIL import Image, ImageChops

from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import picture

PAGE = """<!doctype html><meta name=viewport content="width=device-width">
<p>Plain text<p style="will-change: transform">A layer<p style="position: fixed; top: 200px">Fixed
<p id=moving>An animated layer<script>moving.animate({translate: ["0", "90px"]}, 1e6).pause()</script>
<canvas id=c></canvas><div id=tall style="height: 3000px"></div><script>c.getContext("2d").fillText("A canvas", 10, 10);
new IntersectionObserver(entries => window.seen || document.body.prepend(window.seen = JSON.stringify([
  innerWidth, innerHeight, outerWidth, devicePixelRatio, visualViewport.scale, screen.width,
  ...entries.flatMap(entry => Object.values(entry.intersectionRect.toJSON())),
]))).observe(tall)</script>"""
DEVICES = [DeviceProfile(), DeviceProfile(width=400, height=700, scale=2, mobile=True)]


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.mark.parametrize("device", DEVICES, ids=["desktop", "mobile"])
async def test_the_failure_screenshot_is_sharp_and_the_page_saw_the_same_device(job, device, monkeypatch):
    monkeypatch.setattr("apps.browser.execution.attempt._FAILURE_SCREENSHOT_S", 60)  # for a busy machine
    expected = picture(await job(PAGE, device=device, output="screenshot"))
    outcome = await job(PAGE, device=device, output="pdf", wait_for={"script": "window.seen && notDefined()"})
    (capture,) = outcome.captures
    assert capture.name == "failure.png"
    assert ImageChops.difference(Image.open(io.BytesIO(capture.data)).convert("RGB"), expected).getbbox() is None

"""Optimisations must not change a capture: each is compared with that of a plain Playwright script."""

import io

import pytest
from PIL import Image, ImageChops
from playwright.async_api import async_playwright

from tests.apps.browser.support import evaluate, picture

OWN_VARIATION = 4
"""Out of 255. Two captures by the plain script can themselves differ by 2 at the edges of the pane's content."""
ROWS = "".join(f"<tr><td>{n}<td style='background:hsl({n * 7} 70% 80%)'>Crate {n}<td>{n * 3.7:.2f}" for n in range(300))
PAGE = f"""<!doctype html><style>body {{ font: 15px sans-serif }} td {{ border: 1px solid #999; border-radius: 4px }}
#pane {{ position: fixed; top: 20px; right: 20px; width: 400px; height: 300px; overflow: auto; background: #ffe }}
#slid {{ position: absolute; top: 5000px; left: 300px; will-change: transform; transform: translateY(-4900px) }}</style>
<table>{ROWS}</table><div id=pane><table>{ROWS}</table></div><p id=slid>From far below</p>"""


@pytest.fixture(scope="module")
async def plain(chromium_path):
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=chromium_path) as browser,
    ):
        yield browser


@pytest.mark.parametrize(
    "script, full_page", [("", False), ("scrollTo(0, 3000); pane.scrollTop = 5000", False), ("", True)]
)
async def test_a_screenshot_has_the_pixels_of_a_plain_script_s(job, site, plain, script, full_page):
    steps = [evaluate(f"() => {{ {script} }}")] if script else []
    ours = picture(await job(PAGE, steps=steps, output={"type": "screenshot", "full_page": full_page}))
    async with await plain.new_context() as context:
        page = await context.new_page()
        await page.goto(site.url())
        await page.evaluate(f"() => {{ {script} }}")
        theirs = Image.open(io.BytesIO(await page.screenshot(full_page=full_page))).convert("RGB")
    assert ours.size == theirs.size
    assert max(most for _, most in ImageChops.difference(ours, theirs).getextrema()) <= OWN_VARIATION

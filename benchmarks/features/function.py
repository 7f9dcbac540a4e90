"""The Python function that both Loadline and the plain script run."""

from typing import Any

from playwright.async_api import Page


async def count_clicks(page: Page, params: dict[str, Any]) -> dict[str, str]:
    await page.goto(params["url"])
    for number in range(params["clicks"]):
        await page.fill("#name", f"sample {number}")
        await page.click("#add")
    return {"count": await page.inner_text("#count")}

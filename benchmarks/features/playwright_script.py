"""A plain Playwright script that does the work of a job in a fresh context, with no settling and no checks.

It reads lines of JSON with `job`, the path of the job's file, and `folder`. It saves the job's files in that folder,
and answers with its `result` and `time_s`.
"""

import asyncio
import base64
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from playwright.async_api import Browser, Page, Route, async_playwright, expect

from benchmarks.features.function import count_clicks

_SUBMITTED_URL = "http://submitted.localhost/"
_OPTIONS_BY_CLASS: dict[str, dict[str, Any]] = {
    "phone": {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True},
    "intranet": {"ignore_https_errors": True},  # Playwright cannot be given a certificate authority
}


class _Job:
    def __init__(self, job: dict[str, Any], folder: Path) -> None:
        self._job, self._folder = job, folder
        self._assets = {name: base64.b64decode(data) for name, data in job.get("assets", {}).items()}
        self._result: dict[str, Any] = {}

    async def run(self, browser: Browser) -> dict[str, Any]:
        job = self._job
        session = self._folder.with_name(f"{job['identity']}.json") if "identity" in job else None
        options = {
            "viewport": {"width": 1280, "height": 720},
            "java_script_enabled": job.get("javascript", True),
            "http_credentials": job.get("auth"),
            "storage_state": session if session and session.exists() else None,
        } | _OPTIONS_BY_CLASS.get(job.get("class", ""), {})
        async with await browser.new_context(**options) as context:
            page = await context.new_page()
            if "html" in job:
                await page.route(f"{_SUBMITTED_URL}**", self._serve)
            if url := _SUBMITTED_URL if "html" in job else job.get("url"):
                await page.goto(url)
            if "params" in job:
                self._result = await count_clicks(page, job["params"])
            for number, step in enumerate(job.get("steps") or job.get("recording", {}).get("steps", [])):
                await self._run_step(page, step, self._folder / str(number))
            if "hide" in job:
                await page.add_style_tag(content=f"{', '.join(job['hide'])} {{ display: none }}")
            if "output" in job:
                (self._folder / "output").write_bytes(await _capture(page, job["output"]))
            if session:
                await context.storage_state(path=session, indexed_db=True)
        return self._result

    async def _serve(self, route: Route) -> None:
        if name := route.request.url.removeprefix(_SUBMITTED_URL):
            await route.fulfill(body=self._assets[name])
        else:
            await route.fulfill(body=self._job["html"], content_type="text/html")

    async def _run_step(self, page: Page, step: dict[str, Any], file: Path) -> None:
        target = page.locator(step.get("selector") or step.get("selectors", [[":root"]])[0][0])
        match kind := step.get("do") or step["type"]:
            case "goto" | "navigate":
                await page.goto(step["url"])
            case "click" | "hover" | "tap" | "wait_for":
                await getattr(target, kind)()
            case "fill":
                await target.fill(step["value"])
            case "change":  # a recording is typed key by key
                await target.clear()
                await target.press_sequentially(step["value"])
            case "select":
                await target.select_option(step["value"])
            case "press":
                await target.press(step["key"])
            case "scroll":
                await target.scroll_into_view_if_needed()
            case "expect":
                await expect(target).to_contain_text(step["text"])
            case "extract":
                self._result[step["as"]] = await (target.all_inner_texts() if step.get("all") else target.inner_text())
            case "evaluate":
                self._result[step["as"]] = await page.evaluate(step["script"])
            case "upload":
                (name,) = step["files"]
                await target.set_input_files({"name": name, "mimeType": "text/plain", "buffer": self._assets[name]})
            case "download":
                async with page.expect_download() as download:
                    await target.click()
                await (await download.value).save_as(file)
            case _:
                file.write_bytes(await _capture(page, {"type": kind}))


async def _capture(page: Page, output: dict[str, Any]) -> bytes:
    return await {"screenshot": _screenshot, "pdf": _pdf, "content": _content}[output["type"]](page, output)


async def _screenshot(page: Page, output: dict[str, Any]) -> bytes:
    if "selector" in output:
        return await page.locator(output["selector"]).screenshot()
    image_format, clip = output.get("format", "png"), output.get("clip")
    quality = None if image_format == "png" else 80
    full_page = bool(clip or output.get("full_page"))
    return await page.screenshot(type=image_format, quality=quality, clip=clip, full_page=full_page)


async def _pdf(page: Page, output: dict[str, Any]) -> bytes:
    """Print the page. Playwright cannot set `metadata`, so that work is left out."""
    options = {name: output[name] for name in ("margin", "footer_template", "tagged", "outline") if name in output}
    if "footer_template" in output:
        options |= {"display_header_footer": True, "header_template": "<p></p>"}
    if output.get("single_page"):
        await page.emulate_media(media="print")
        await page.add_style_tag(content="* { break-before: auto !important }")
        height = await page.evaluate("document.documentElement.scrollHeight")
        return await page.pdf(width="210mm", height=f"{height + 1}px", print_background=True)
    return await page.pdf(format="A4", print_background=True, **options)


async def _content(page: Page, output: dict[str, Any]) -> bytes:
    if output.get("format") == "text":
        return (await page.inner_text("body")).encode()
    html = await page.content()
    if output.get("format") == "markdown":
        html_to_markdown = importlib.import_module("html_to_markdown")  # no other job should pay for the import
        return (html_to_markdown.convert(html).content or "").encode()
    return html.encode()


async def main(executable: str, sandboxed: str) -> None:
    async with async_playwright() as playwright:
        (downloads := Path(tempfile.mkdtemp())).chmod(0o1777)  # under root, the browser runs as another user
        browser = await playwright.chromium.launch(
            executable_path=executable, chromium_sandbox=json.loads(sandboxed), downloads_path=downloads
        )
        while line := await asyncio.to_thread(sys.stdin.readline):
            order = json.loads(line)
            job = _Job(json.loads(Path(order["job"]).read_bytes()), Path(order["folder"]))
            began = time.monotonic()
            result = await job.run(browser)
            print(json.dumps({"result": result, "time_s": time.monotonic() - began}), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

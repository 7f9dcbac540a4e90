"""Functions for classes to run, as users write them."""

import asyncio
import contextlib
import datetime
import io
import sys
import time
import zipfile
from pathlib import Path

from PIL import Image
from playwright.async_api import Error as PlaywrightError

from controlplane.functions import fan_out, save, secret


async def read(page, params):
    await page.goto(params["url"])
    save("page.png", await page.screenshot())
    save("rows.csv", "a,b\n")
    title = await page.title()
    await page.context.close()
    return {"title": title}


async def echo(page, params):
    return params.get("value")


async def reveal(page, params):
    return {"password": secret(params["name"])}


async def raises(page, params):
    try:
        raise KeyError("total")
    finally:
        await page.close()


async def address(page, params):
    return page.url


async def fills_its_threads(page, params):
    await asyncio.gather(*(asyncio.to_thread(time.sleep, 3600) for _ in range(100)))


async def exits(page, params):
    sys.exit(3)


async def returns_a_date(page, params):
    return {"day": datetime.date.min}


async def wrong_arguments(page):
    pass


def not_async(page, params):
    pass


async def ignores_its_end(page, params):
    while not Path(params["until"]).exists():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.1)


async def crawl(page, params):
    most = 0

    async def title(own, url):
        nonlocal most
        await own.goto(url)
        most = max(most, len(page.context.pages))
        return await own.title()

    return {"titles": await fan_out(title, params["urls"], at_once=params["at_once"]), "most": most}


async def waits_or_blocks(page, params):
    await page.goto(params["url"])
    if params.get("blocks"):
        time.sleep(3600)
    await page.wait_for_selector("h1")
    return {"title": await page.title()}


async def resizes_and_emulates(page, params):
    await page.goto(params["url"])
    viewport, clip = page.viewport_size, {"x": 0, "y": 0, "width": 30, "height": 20}
    images = [await page.screenshot(**options) for options in ({}, {"full_page": True}, {"clip": clip})]
    images.append(await page.locator("div").screenshot())
    await page.set_viewport_size({"width": 200, "height": 100})
    await page.emulate_media(media="print")
    await page.goto(params["cross_site_url"])
    return {"viewport": viewport, "sizes": [Image.open(io.BytesIO(image)).size for image in images]}


async def reads_the_profile(page, params):
    context, script = page.context, "[navigator.userAgent, navigator.language, new Date(0).getTimezoneOffset()]"
    await context.grant_permissions(["notifications"])
    await page.goto(params["url"])
    await (new_page := await context.new_page()).goto(params["cross_site_url"])
    async with page.expect_popup() as popup:
        await page.evaluate("url => void open(url)", params["cross_site_url"])
    await (await popup.value).wait_for_load_state()
    async with page.expect_worker() as worker, context.expect_event("serviceworker") as service_worker:
        await page.evaluate("new Worker('/worker.js'); void navigator.serviceWorker.register('/worker.js')")
    await page.evaluate("navigator.serviceWorker.ready.then(() => {})")
    pages = [page, new_page, await popup.value]
    documents = [*pages, page.frames[1]]
    position = "new Promise((ok, fail) => navigator.geolocation.getCurrentPosition(p => ok(p.coords.latitude), fail))"
    return {
        "seen": [await each.evaluate(script) for each in (*documents, await worker.value, await service_worker.value)],
        "dark": [await each.evaluate("matchMedia('(prefers-color-scheme: dark)').matches") for each in documents],
        "print": [await each.evaluate("matchMedia('print').matches") for each in documents],
        "latitudes": [await each.evaluate(position) for each in pages],
    }


async def _get_error(call):
    try:
        await call
    except PlaywrightError as error:
        return error.message
    return None


async def routes_requests(page, params):
    async def fetch_and_change(route):
        await route.fulfill(body=(await (await route.fetch()).text()).upper())

    async def fetch_denied(route):
        await route.fulfill(body="denied" if await _get_error(route.fetch(url=params["denied_url"])) else "reached")

    context, fetch = page.context, "path => fetch(path).then(response => response.text(), () => 'failed')"
    await context.route("**/mocked", lambda route: route.fulfill(body="mocked"))
    await page.route("**/cookie?changed", fetch_and_change)
    await page.route("**/denied", fetch_denied)
    await page.route("**/image", lambda route: route.continue_())
    await page.route_web_socket("**/socket", lambda socket: socket.send("mocked"))
    await context.add_cookies([{"name": "a", "value": "b", "url": params["url"]}])
    await page.goto(params["url"])
    texts = [await page.evaluate(fetch, path) for path in ("/mocked", "/cookie?changed", "/denied")]
    texts.append(await page.evaluate("new Promise(ok => new WebSocket('/socket').onmessage = event => ok(event.data))"))
    texts.append(await (await page.request.get(params["url"] + "cookie")).text())
    await context.set_offline(True)
    texts.append(await page.evaluate(fetch, "/cookie"))
    await context.set_offline(False)
    await page.evaluate("localStorage.item = 'stored'")
    state = await context.storage_state()
    texts += state["cookies"][0]["value"], state["origins"][0]["localStorage"][0]["value"]
    return {"texts": texts, "denied": bool(await _get_error(page.request.get(params["denied_url"])))}


async def moves_files(page, params):
    folder, read_upload = Path(params["folder"]), "input => input.files[0].text()"
    await page.context.tracing.start(snapshots=True)
    await page.goto(params["url"])
    async with page.expect_download() as download:
        await page.click("a")
    await (await download.value).save_as(folder / "saved.csv")
    (folder / "saved.csv").chmod(0o644)
    await page.set_input_files("input", folder / "saved.csv")
    uploads = [await page.locator("input").evaluate(read_upload)]
    async with page.expect_file_chooser() as chooser:
        await page.click("input")
    await (await chooser.value).set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"bytes"})
    uploads.append(await page.locator("input").evaluate(read_upload))
    await page.context.tracing.stop(path=folder / "trace.zip")
    with zipfile.ZipFile(folder / "trace.zip") as trace:
        is_traced = "trace.trace" in trace.namelist()
    return {"uploads": uploads, "is_traced": is_traced, "pdf": (await page.pdf())[:4].decode()}


async def scripts_the_page(page, params):
    await page.expose_function("add", lambda a, b: a + b)
    await page.add_init_script("window.early = 40")
    await page.clock.set_fixed_time(5)
    await page.goto(params["url"])
    values = [await page.evaluate(script) for script in ("add(early, 2)", "Date.now()", "confirm('Sure?')")]
    page.once("dialog", lambda dialog: dialog.accept("typed"))
    values.append(await page.evaluate("prompt('Name?')"))
    session = await page.context.new_cdp_session(page)
    values.append((await session.send("Runtime.evaluate", {"expression": "early"}))["result"]["value"])
    await page.context.browser.close()
    return {"values": values, "error": await _get_error(page.context.browser.new_context())}

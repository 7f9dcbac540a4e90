"""Changes to a job's requests. Each one slows every request, so a job gets only those that it asks for."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from typing import Any

from ada_url import URL
from playwright.async_api import BrowserContext, CDPSession, Route
from playwright.async_api import Error as PlaywrightError

from apps.browser.page.asset_server import ORIGIN, AssetServer
from apps.browser.page.network_monitor import NetworkMonitor
from apps.jobspec import Work
from apps.jobspec.attempt import AttemptSpec


async def prepare_context(context: BrowserContext, order: AttemptSpec, watch: NetworkMonitor) -> None:
    work = order.work

    async def block(route: Route) -> None:
        is_blocked = route.request.resource_type in work.block and not watch.is_logging_in
        await (route.abort("blockedbyclient") if is_blocked else route.fallback())

    if order.bundle:
        serve = AssetServer(order.bundle, watch.abort).serve
        await context.route(re.compile("^" + re.escape(ORIGIN)), ignore_if_closed(serve))
    if work.block:
        await context.route("**/*", ignore_if_closed(block))
    if cookies := _build_cookies(work):
        await context.add_cookies(cookies)


def ignore_if_closed(handler: Callable[[Route], Awaitable[None]]) -> Callable[[Route], Awaitable[None]]:
    """Playwright would hand a handler's error to whichever job makes the next call."""

    async def guarded(route: Route) -> None:
        with contextlib.suppress(PlaywrightError):
            await handler(route)

    return guarded


async def add_headers(session: CDPSession, work: Work, watch: NetworkMonitor) -> None:
    """Playwright's own ways carry headers along redirects to any site. Here each hop is judged by itself."""
    extra = {name: value for name, value in work.headers.items() if name.lower() != "cookie"}
    origins = _get_job_origins(work)
    if not extra or not origins:
        return
    replaced = {name.lower() for name in extra}

    def on_paused(event: dict[str, Any]) -> None:
        # The pattern for a URL with credentials also matches other sites' URLs that have an @ in their path or query.
        if watch.is_logging_in or URL(event["request"]["url"]).origin not in origins:
            watch.spawn(session.send("Fetch.continueRequest", {"requestId": event["requestId"]}))
            return
        kept = {name: value for name, value in event["request"]["headers"].items() if name.lower() not in replaced}
        headers = [{"name": name, "value": value} for name, value in (kept | extra).items()]
        watch.spawn(session.send("Fetch.continueRequest", {"requestId": event["requestId"], "headers": headers}))

    session.on("Fetch.requestPaused", on_paused)
    plain = [origin.replace("*", r"\*") + "/*" for origin in origins]
    with_credentials = [pattern.replace("://", "://*@") for pattern in plain]
    patterns = [{"urlPattern": pattern} for pattern in plain + with_credentials]
    await session.send("Fetch.enable", {"patterns": patterns})


def _get_job_origins(work: Work) -> set[str]:
    """Those that the job names, and the https twin to which a plain http site usually redirects."""
    urls = [URL(href) for _, href in work.urls]
    return {url.origin for url in urls} | {f"https://{url.hostname}" for url in urls if not url.port}


def _build_cookies(work: Work) -> list[Any]:
    """Chromium writes the Cookie header from its own store, over whatever a request was given."""
    lines = [value for name, value in work.headers.items() if name.lower() == "cookie"]
    pairs = [pair.strip().partition("=") for line in lines for pair in line.split(";") if pair.strip()]
    origins = {URL(href).origin for _, href in work.urls}
    return [{"name": name, "value": value, "url": origin} for origin in origins for name, _, value in pairs]

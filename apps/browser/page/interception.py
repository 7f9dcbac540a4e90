"""Intercepts requests to serve assets, block resources and add headers. That is slow, so a job must ask for each."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ada_url import URL
from playwright.async_api import BrowserContext, CDPSession, Route
from playwright.async_api import Error as PlaywrightError

from apps.browser.page.asset_server import ORIGIN, Assets, serve_asset
from apps.browser.page.network_monitor import NetworkMonitor
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.work import Work


async def prepare_context(context: BrowserContext, spec: AttemptSpec, monitor: NetworkMonitor) -> None:
    work = spec.work

    async def block(route: Route) -> None:
        is_blocked = route.request.resource_type in work.block and not monitor.is_logging_in
        await (route.abort("blockedbyclient") if is_blocked else route.fallback())

    if spec.bundle:
        serve = partial(serve_asset, Assets(spec.bundle), monitor.abort)
        await context.route(re.compile("^" + re.escape(ORIGIN)), ignore_if_closed(serve))
    if work.block:
        await context.route("**/*", ignore_if_closed(block))
    if cookies := _build_cookies(work):
        await context.add_cookies(cookies)


def ignore_if_closed(handler: Callable[[Route], Awaitable[None]]) -> Callable[[Route], Awaitable[None]]:
    """Wrap a route handler to ignore Playwright's errors, which would be raised in whichever job calls it next."""

    async def guarded(route: Route) -> None:
        with contextlib.suppress(PlaywrightError):
            await handler(route)

    return guarded


async def add_headers(session: CDPSession, work: Work, monitor: NetworkMonitor) -> None:
    """Add the job's headers to requests for its own origins. Playwright would send them along redirects to any site."""
    extra = {name: value for name, value in work.headers.items() if name.lower() != "cookie"}
    origins = _get_job_origins(work)
    if not extra or not origins:
        return
    replaced = {name.lower() for name in extra}

    def on_paused(event: dict[str, Any]) -> None:
        request, params = event["request"], {"requestId": event["requestId"]}
        # The pattern for a URL with credentials also matches other sites' URLs that have an @ in their path or query.
        if not monitor.is_logging_in and URL(request["url"]).origin in origins:
            kept = {name: value for name, value in request["headers"].items() if name.lower() not in replaced}
            params["headers"] = [{"name": name, "value": value} for name, value in (kept | extra).items()]
        monitor.spawn(session.send("Fetch.continueRequest", params))

    session.on("Fetch.requestPaused", on_paused)
    plain = [origin.replace("*", r"\*") + "/*" for origin in origins]
    with_credentials = [pattern.replace("://", "://*@") for pattern in plain]
    patterns = [{"urlPattern": pattern} for pattern in plain + with_credentials]
    await session.send("Fetch.enable", {"patterns": patterns})


def _get_job_origins(work: Work) -> set[str]:
    """Return the origins of the job's URLs, and the https origins to which plain http sites usually redirect."""
    urls = [URL(href) for _, href in work.urls]
    return {url.origin for url in urls} | {f"https://{url.hostname}" for url in urls if not url.port}


def _build_cookies(work: Work) -> list[Any]:
    """Convert the job's Cookie header into cookies, since Chromium overwrites that header from its own store."""
    lines = [value for name, value in work.headers.items() if name.lower() == "cookie"]
    pairs = [pair.strip().partition("=") for line in lines for pair in line.split(";") if pair.strip()]
    origins = {URL(href).origin for _, href in work.urls}
    return [{"name": name, "value": value, "url": origin} for origin in origins for name, _, value in pairs]

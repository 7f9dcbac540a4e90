"""Applies a job's `assets`, `block` and `headers` to its requests."""

from collections.abc import Iterable, Iterator
from functools import partial

from ada_url import URL

from apps.browser.cdp.connection import Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.network import Request
from apps.browser.page.asset_server import ORIGIN, Assets, serve_asset
from apps.browser.page.interception import InterceptionRule, Interceptor, PausedRequest
from apps.browser.page.network_monitor import NetworkMonitor
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.work import Work

_SCRIPT_REQUEST_TYPES = ("xhr", "fetch")


async def apply(context: BrowserContext, interceptor: Interceptor, spec: AttemptSpec, monitor: NetworkMonitor) -> None:
    rules = list(_iter_rules(spec, monitor))
    await interceptor.add(*([_Blocker(context, spec.work, monitor, rules).rule] if spec.work.block else []), *rules)
    if cookies := _build_cookies(spec.work):
        await context.browser.send("Storage.setCookies", {"cookies": cookies, "browserContextId": context.id})


def _iter_rules(spec: AttemptSpec, monitor: NetworkMonitor) -> Iterator[InterceptionRule]:
    if spec.bundle:
        yield InterceptionRule([{"urlPattern": f"{ORIGIN}*"}], partial(serve_asset, Assets(spec.bundle), monitor.abort))
    extra = {name: value for name, value in spec.work.headers.items() if name.lower() != "cookie"}
    if extra and (origins := add_https_origins(spec.work.named_origins)):
        yield InterceptionRule(build_origin_patterns(origins), partial(_add_headers, extra, origins, monitor))


class _Blocker:
    """Fails the requests of the blocked types."""

    def __init__(
        self, context: BrowserContext, work: Work, monitor: NetworkMonitor, other_rules: list[InterceptionRule]
    ) -> None:
        cdp_types = {"XHR" if name in _SCRIPT_REQUEST_TYPES else name.capitalize() for name in work.block}
        self.rule = InterceptionRule([{"resourceType": cdp_type} for cdp_type in cdp_types], self._handle)
        self._blocked = work.block
        self._monitor = monitor
        self._requests = context.requests.open
        self._other_rules = other_rules
        self._undecided: dict[str, PausedRequest] = {}
        context.on("request", self._on_request)

    def _handle(self, paused: PausedRequest) -> bool:
        if paused.has_response or self._monitor.is_logging_in:
            return False
        resource_type, network_id = paused.resource_type, paused.event.get("networkId")
        if paused.is_preflight:
            # A CORS preflight does not say which type it is for, so it is blocked only if both are.
            resource_type = "xhr" if all(name in self._blocked for name in _SCRIPT_REQUEST_TYPES) else "other"
        # The Fetch domain has one type for XMLHttpRequest, `fetch` and EventSource. The Network domain's event for the
        # request tells them apart, and may come later.
        elif resource_type in _SCRIPT_REQUEST_TYPES and network_id:
            if not (request := self._requests.get(network_id)):
                self._undecided[network_id] = paused
                return True
            resource_type = request.resource_type
        if resource_type in self._blocked:
            paused.fail("BlockedByClient")
        return resource_type in self._blocked

    def _on_request(self, request: Request) -> None:
        paused = self._undecided.pop(request.id, None)
        if paused and not any(rule.handle(paused) for rule in (self.rule, *self._other_rules)):
            paused.resume()


def _add_headers(extra: dict[str, str], origins: set[str], monitor: NetworkMonitor, paused: PausedRequest) -> bool:
    """Add the job's headers to a request for one of its own origins. A redirect does not take them to another."""
    if paused.has_response or monitor.is_logging_in or get_origin(paused.url) not in origins:
        return False
    paused.set_headers(extra)
    paused.resume()
    return True


def get_origin(url: str) -> str:
    return URL(url).origin if URL.can_parse(url) else "null"


def add_https_origins(origins: Iterable[str]) -> set[str]:
    """Return the origins, and the https origins to which plain http sites usually redirect."""
    urls = [URL(origin) for origin in origins]
    return {url.origin for url in urls} | {f"https://{url.hostname}" for url in urls if not url.port}


def build_origin_patterns(origins: Iterable[str]) -> list[Params]:
    """Return patterns for the origins' requests. They also match other origins' URLs with an @ in the path or query."""
    plain = [origin.replace("*", r"\*") + "/*" for origin in origins]
    with_credentials = [pattern.replace("://", "://*@") for pattern in plain]
    return [{"urlPattern": pattern} for pattern in plain + with_credentials]


def _build_cookies(work: Work) -> list[Params]:
    """Convert the job's Cookie header into cookies, since Chromium overwrites that header from its own store."""
    lines = [value for name, value in work.headers.items() if name.lower() == "cookie"]
    pairs = [pair.strip().partition("=") for line in lines for pair in line.split(";") if pair.strip()]
    origins = work.named_origins
    return [{"name": name, "value": value, "url": origin} for origin in origins for name, _, value in pairs]

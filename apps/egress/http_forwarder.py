"""Forwards plain HTTP through a proxy that refuses CONNECT, by sending each request with an absolute URL."""

from collections.abc import Callable
from contextlib import suppress

import h11

from apps.egress.guarded_socket import Stream, relay, run_until_first_ends, wait_forever
from apps.egress.upstream_proxy import HttpConnection, UpstreamProxy, is_proxy_error
from apps.egress.url_parsing import Target


class HttpForwarder:
    """Serves one of the browser's connections, over one connection to the proxy at a time."""

    def __init__(
        self, browser: Stream, upstream: UpstreamProxy, target: Target, on_response: Callable[[], None]
    ) -> None:
        self._browser = HttpConnection(h11.SERVER, browser)
        self._upstream = upstream
        self._target = target
        self._on_response = on_response

    async def run(self) -> None:
        proxy: HttpConnection | None = None
        try:
            while isinstance(request := await self._browser.receive(), h11.Request):
                if proxy and not (proxy.start_next_cycle() and proxy.sock.is_idle):
                    proxy.sock.close()
                    proxy = None
                proxy = proxy or HttpConnection(h11.CLIENT, await self._upstream.dial())
                await run_until_first_ends(self._send_request(request, proxy), self._relay_response(proxy))
                if self._browser.state.our_state is h11.SWITCHED_PROTOCOL:
                    await relay(self._browser.detach(), proxy.detach())
                if not self._browser.start_next_cycle():
                    return
        finally:
            if proxy:
                proxy.sock.abort()

    async def _send_request(self, request: h11.Request, proxy: HttpConnection) -> None:
        """Send the request to the proxy, then wait until the browser disconnects."""
        event: h11.Event = self._build_proxy_request(request)
        while True:
            # A proxy may respond and disconnect before it has read a whole upload. `_relay_response` reports that.
            if proxy.state.our_state is not h11.ERROR:
                with suppress(OSError):
                    await proxy.send(event)
            if isinstance(event, h11.EndOfMessage):
                break
            event = await self._browser.receive()
        if await self._browser.sock.peek():
            await wait_forever()

    async def _relay_response(self, proxy: HttpConnection) -> None:
        while True:
            try:
                head = await proxy.receive()
            except (OSError, h11.RemoteProtocolError):
                raise self._upstream.failure("proxy_error", self._target) from None
            if not isinstance(head, h11.Response | h11.InformationalResponse):
                raise self._upstream.failure("proxy_error", self._target)
            if isinstance(head, h11.Response) and is_proxy_error(head):
                # The page must not see this: Squid's error pages quote the request, credentials and all.
                raise self._upstream.failure_from_response(head, self._target)
            self._on_response()
            headers = [pair for pair in head.headers.raw_items() if not pair[0].lower().startswith(b"proxy-")]
            await self._browser.send(type(head)(status_code=head.status_code, reason=head.reason, headers=headers))
            if head.status_code == 101:
                return
            if isinstance(head, h11.Response):
                break
        while isinstance(event := await proxy.receive(), h11.Data):
            await self._browser.send(event)
        await self._browser.send(h11.EndOfMessage())

    def _build_proxy_request(self, request: h11.Request) -> h11.Request:
        """Build the request for the proxy. Its URL names the checked host, whatever the browser's request says.

        It cannot name the checked address: a proxy replaces `Host` with the URL's, and the site needs its own name.
        """
        if not request.target.startswith(b"/"):
            raise h11.RemoteProtocolError("the request's target is not a path")
        authority = str(self._target).removesuffix(":80").encode()
        kept = [
            (name, value)
            for name, value in request.headers.raw_items()
            if name.lower() != b"host" and not name.lower().startswith(b"proxy-")
        ]
        headers = [(b"Host", authority), *kept, *self._upstream.auth_headers]
        return h11.Request(method=request.method, target=b"http://" + authority + request.target, headers=headers)

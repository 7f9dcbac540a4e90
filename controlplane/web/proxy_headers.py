"""ASGI middleware that restores the scheme, host and client address of a request that came through a reverse proxy."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from django.http.request import split_domain_port
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware

from controlplane.config.public_url import get_hostname
from controlplane.web.request_body import Message, Receive, Send

logger = logging.getLogger(__name__)


class PublicUrlMiddleware:
    """Gives requests for the public host the public URL's scheme and port. A trusted proxy may override the scheme.

    So links, cookies and origins are right behind any proxy. Only the client's address requires trusting the proxy.
    """

    def __init__(self, application: Callable[..., Awaitable[None]], public_url: str, proxies: Sequence[str]) -> None:
        self._application: Any = ProxyHeadersMiddleware(application, list(proxies))
        self._scheme, _, self._host = public_url.partition("://")
        self._name = get_hostname(public_url)
        self._has_warned = False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if self._name and scope["type"] != "lifespan":
            headers = dict(scope["headers"])
            if split_domain_port(headers.get(b"host", b"").decode("latin-1"))[0] == self._name:
                scope["scheme"] = self._scheme.replace("http", "ws") if scope["type"] == "websocket" else self._scheme
                others = [(name, value) for name, value in scope["headers"] if name != b"host"]
                scope["headers"] = [(b"host", self._host.encode()), *others]  # proxies often drop the port
                if b"x-forwarded-for" in headers and scope.get("client"):
                    self._warn_unless_trusted(scope["client"][0])
        await self._application(scope, receive, send)

    def _warn_unless_trusted(self, peer: str) -> None:
        if not self._has_warned and peer not in self._application.trusted_hosts:
            self._has_warned = True
            logger.warning(
                "%s forwards requests, and is not in LOADLINE_TRUSTED_PROXIES. "
                "All of its clients count as one, and can lock each other out of signing in.",
                peer,
            )

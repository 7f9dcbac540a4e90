"""Choose a request's thread pool and limits from its path, before any view runs."""

import re

from django.http import HttpRequest

from controlplane.web import thread_pools

API_PREFIXES = ("/api/", "/healthz", "/readyz", "/metrics")

_POOLS = [
    (re.compile(r"/(healthz|readyz)"), thread_pools.PROBES),
    (re.compile(r"/static/.*|/api/v1/(schema|docs)"), thread_pools.PUBLIC_FILES),
    (re.compile(r"/(api|admin)/.*/(artifacts|files)/[^/]+/?"), thread_pools.DOWNLOADS),
    (re.compile(r"/admin/(jobs/job|rollouts/comparison)/(try/)?[0-9a-f-]+/"), thread_pools.CONSOLE_PREVIEWS),
]
_CAPTURES = {"/api/v1/screenshot", "/api/v1/pdf", "/api/v1/content"}
_RETRY = re.compile(r"/(api/v1/jobs|admin/jobs/job)/([^/]+/)?retry/?")


def get_thread_pool(request: HttpRequest) -> thread_pools.ThreadPool:
    default = thread_pools.API if request.path.startswith(API_PREFIXES) else thread_pools.CONSOLE
    return next((pool for pattern, pool in _POOLS if pattern.fullmatch(request.path)), default)


def is_capture(request: HttpRequest) -> bool:
    return request.path in _CAPTURES


def may_wait(request: HttpRequest) -> bool:
    return is_capture(request) or "wait" in request.META.get("HTTP_PREFER", "").lower()


def loads_stored_input(request: HttpRequest) -> bool:
    """Return true for a retry, which needs as much memory as the job's first submission did."""
    return request.method == "POST" and bool(_RETRY.fullmatch(request.path))

"""Submitting the job in a request, and repeating an overload refusal without a thread or the database."""

import hashlib
import time
from collections.abc import Callable
from typing import NamedTuple, cast

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from rest_framework.request import Request

from apps.api import problems
from apps.core.errors import Overloaded, Refusal
from apps.jobs.admission import refusal_cache
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import Upload
from apps.jobs.models import Job

_MAX_BODY_BYTES = 8 * 1024
"""A larger job is not validated on the event loop."""
_MAX_CALLERS = 1000
_CALLER_HEADERS = ("HTTP_AUTHORIZATION", "HTTP_HOST", "HTTP_PREFER")


class _RefusedCaller(NamedTuple):
    read_upload: Callable[[Request], Upload]
    valid_until_by_class: dict[str, float]
    """The classes to which the caller was just found to be allowed to submit."""


_refused_callers: dict[bytes, _RefusedCaller] = {}


def _build_caller_key(request: HttpRequest) -> bytes:
    """Return a digest, so that no token outlives its request in memory."""
    caller = [request.method, request.path, *map(request.META.get, _CALLER_HEADERS)]
    return hashlib.sha256(ascii(caller).encode()).digest()


def submit(request: Request, read_upload: Callable[[Request], Upload]) -> Job:
    upload, key = read_upload(request), request.headers.get("Idempotency-Key", "")
    try:
        return admission.submit(cast(User, request.user), upload, idempotency_key=key)
    except Overloaded:
        if len(_refused_callers) >= _MAX_CALLERS:
            _refused_callers.clear()
        caller = _refused_callers.setdefault(_build_caller_key(request), _RefusedCaller(read_upload, {}))
        caller.valid_until_by_class[upload.class_name] = time.monotonic() + refusal_cache.MAX_TTL_S
        raise


def get_cached_refusal(request: HttpRequest, body_size: int) -> HttpResponse | None:
    """Return the 429 that the view would, if this caller was just refused and the job's refusal is still cached.

    It runs on the event loop. It never accepts a job, so a token that was revoked a moment ago gains nothing.
    """
    # An idempotency key may belong to a job that was accepted earlier, which only the database knows.
    if body_size > _MAX_BODY_BYTES or request.META.get("HTTP_IDEMPOTENCY_KEY"):
        return None
    caller, now = _refused_callers.get(_build_caller_key(request)), time.monotonic()
    if caller is None or now >= max([0, *caller.valid_until_by_class.values()]):
        return None
    try:
        upload = caller.read_upload(Request(request))
        if now < caller.valid_until_by_class.get(upload.class_name, 0):
            admission.raise_cached_refusal(upload)
    except Overloaded as refusal:
        return problems.refusal_response(refusal)
    except Refusal:
        pass  # the view reports what is wrong with the job
    return None

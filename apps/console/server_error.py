"""The console's response to an unhandled exception."""

import sys

from django.http import HttpRequest, HttpResponse
from django.views import defaults

from apps.core.db.connections import unavailable_reason
from apps.core.db.outages import UNAVAILABLE


def server_error(request: HttpRequest) -> HttpResponse:
    """Respond with 503 and the reason while the database is unavailable, and Django's 500 page for anything else."""
    error = sys.exception()
    if not isinstance(error, UNAVAILABLE):
        return defaults.server_error(request)
    text = f"{unavailable_reason(error)} Reload this page in a moment.\n"
    return HttpResponse(text, status=503, content_type="text/plain; charset=utf-8", headers={"Retry-After": "2"})

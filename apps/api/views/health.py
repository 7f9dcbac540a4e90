"""Health checks for load balancers and supervisors. They need no token, and do not validate the Host header."""

from django import db
from django.http import HttpRequest, HttpResponse, JsonResponse

from apps.api import problems
from apps.core.db import raw_sql
from apps.core.db.connections import unavailable_reason
from apps.core.errors import Unavailable
from apps.fleet import readiness


def _health_response(problem: str | None) -> HttpResponse:
    if problem:
        return problems.refusal_response(Unavailable(problem, retry_after_s=2))
    return JsonResponse({"status": "ok"})


def healthz(request: HttpRequest) -> HttpResponse:
    try:
        raw_sql.execute("SELECT 1")
    except db.Error as error:
        return _health_response(unavailable_reason(error))
    return _health_response(None)


def readyz(request: HttpRequest) -> HttpResponse:
    try:
        host = request.GET.get("host")
        return _health_response(readiness.get_fleet_problem() if host is None else readiness.get_host_problem(host))
    except db.Error as error:
        return _health_response(unavailable_reason(error))

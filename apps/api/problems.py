"""Convert errors to RFC 9457 problem responses."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.utils.log import log_response
from rest_framework import exceptions

from apps.core.db import outages
from apps.core.db.connections import unavailable_reason
from apps.core.errors import ConfirmationRequired, ErrorDetail, FieldPath, Invalid, NotFound, Refusal, Unavailable

CONTENT_TYPE = "application/problem+json"
HOW_TO_CONFIRM = ErrorDetail((), "Send it again with `?confirm=true`.")


def build_problem(status: int, code: str, detail: str, faults: Sequence[ErrorDetail]) -> dict[str, Any]:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}
    if field_errors := [{"field": fault.field, "message": fault.message} for fault in faults if fault.place]:
        body |= {"field": field_errors[0]["field"], "errors": field_errors}
    return body


def problem_response(
    status: int, code: str, detail: str, faults: Sequence[ErrorDetail] = (), **extra: Any
) -> JsonResponse:
    body = build_problem(status, code, detail, faults) | extra
    response = JsonResponse(body, status=status, content_type=CONTENT_TYPE)
    if status != 500:  # Django logs a response once, and would log a readiness probe's 503 or a job's 504 as an error
        log_response("Responded with %s %s", status, code, response=response, level="debug")
    return response


def refusal_response(refusal: Refusal, **extra: Any) -> HttpResponse:
    response = problem_response(refusal.status, refusal.code, str(refusal), refusal.faults, **extra)
    if refusal.retry_after_s is not None:
        response["Retry-After"] = str(refusal.retry_after_s)
    return response


def confirmation_response(notices: list[str]) -> HttpResponse:
    """Return a 409 with the notices that the caller must read before confirming."""
    return refusal_response(ConfirmationRequired(" ".join([*notices, HOW_TO_CONFIRM.message])), notices=notices)


def handle_exception(error: Exception, context: object = None) -> HttpResponse | None:
    """Return the response for an expected exception. Return None for any other, which becomes a 500."""
    match error:
        case ConfirmationRequired():
            error.faults.append(HOW_TO_CONFIRM)
            return refusal_response(error)
        case Refusal():
            return refusal_response(error)
        case exceptions.ValidationError():
            return refusal_response(Invalid.of(list(_flatten_errors(error.detail, ()))))
        case Http404():
            return refusal_response(NotFound("There is nothing at this address."))
        case SuspiciousOperation():
            return refusal_response(Invalid(str(error)))
        case _ if isinstance(error, outages.UNAVAILABLE):
            return refusal_response(Unavailable(unavailable_reason(error), retry_after_s=2))
        case exceptions.NotAuthenticated() | exceptions.AuthenticationFailed():
            response = problem_response(401, "unauthenticated", str(error.detail))
            response["WWW-Authenticate"] = "Bearer"
            return response
        case exceptions.APIException():
            code = {400: "invalid", 403: "forbidden"}.get(error.status_code, error.default_code)
            return problem_response(error.status_code, code, str(error.detail))
    return None


def _flatten_errors(detail: Any, place: FieldPath) -> Iterator[ErrorDetail]:
    if isinstance(detail, dict):
        for key, inner in detail.items():
            yield from _flatten_errors(inner, place if key == "non_field_errors" else (*place, key))
    elif isinstance(detail, list):
        for inner in detail:
            yield from _flatten_errors(inner, place)
    else:
        yield ErrorDetail(place, str(detail))


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    hint = " The API's paths have no trailing slash." if request.path.endswith("/") else ""
    return refusal_response(NotFound(f"There is nothing at this address.{hint} /api/v1/docs lists what there is."))


def server_error(request: HttpRequest) -> HttpResponse:
    return problem_response(500, "internal", "Loadline failed. The log of its web process has the cause.")

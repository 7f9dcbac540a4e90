"""Validate the query parameters of endpoints that have no filter set."""

from drf_spectacular.utils import OpenApiParameter
from rest_framework.request import Request

from apps.core.errors import Invalid
from apps.jobs.admission.parsing import parse_json

REASON = OpenApiParameter("reason", str, description="Why, for the log.")


def parse_query(request: Request, *known: str) -> dict[str, str]:
    """Return the query parameters, and reject unknown ones: ignoring a misspelt `profile` deletes every session."""
    for name, value in request.query_params.items():
        if name not in known:
            raise Invalid(f"Unknown parameter. This request takes: {', '.join(known) or 'none'}.", name[:100])
        if not value and name != "reason":
            raise Invalid("Must not be empty.", name)
    return request.query_params.dict()


def require_empty_request(request: Request) -> None:
    parse_query(request)
    if request.body and (body := parse_json(request.body)) != {}:
        raise Invalid("This request takes no body.", *([next(iter(body))[:100]] if isinstance(body, dict) else []))


def parse_confirm(request: Request, *other_params: str) -> bool:
    """Return `?confirm`, and reject any parameter but that and `other_params`."""
    value = parse_query(request, "confirm", *other_params).get("confirm", "false").lower()
    if value not in ("true", "false"):
        raise Invalid("Must be true or false.", "confirm")
    return value == "true"


def parse_confirm_and_reason(request: Request) -> tuple[bool, str]:
    return parse_confirm(request, "reason"), request.query_params.get("reason", "")

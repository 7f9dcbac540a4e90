"""Build the pause, resume, drain and retire actions of hosts, groups and classes."""

from typing import Any

from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.parsers import REASON, parse_query
from apps.api.views.base import get_user, post_action
from apps.core.errors import Invalid
from apps.jobs import controls
from apps.jobs.admission.job_json import parse_json
from apps.jobs.controls import Control, ControlTarget


def control_action(model: type[ControlTarget], control: Control, response_schema: Any) -> Any:
    """Return a viewset action that applies the control and responds like a GET. Assign it to the control's name."""

    def act(view: Any, request: Request, **lookup: str) -> Response:
        if request.body and parse_json(request.body) != {}:
            raise Invalid("This request takes no body. Give a reason as `?reason=`.")
        controls.apply(get_user(request), view.get_object(), control, **parse_query(request, "reason"))
        response: Response = view.retrieve(request, **lookup)
        return response

    act.__name__, act.__doc__ = control.value, f"{controls.EFFECTS[model][control]} Repeating it is harmless."
    return post_action(request=None, responses=response_schema, parameters=[REASON])(act)

"""Operators' controls, as actions of the resources that have them."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from apps.api.authentication import get_user
from apps.api.query_params import REASON, parse_query
from apps.core.errors import Invalid
from apps.jobs import controls
from apps.jobs.admission.parsing import parse_json
from apps.jobs.controls import Control, ControlTarget


def control_action(model: type[ControlTarget], control: Control, shown: Any) -> Any:
    """Assign it to the control's name in a view. It answers as a GET of the row does."""

    def act(view: Any, request: Request, **lookup: str) -> Response:
        if request.body and parse_json(request.body) != {}:
            raise Invalid("This request takes no body. Give a reason as `?reason=`.")
        controls.apply(get_user(request), view.get_object(), control, **parse_query(request, "reason"))
        response: Response = view.retrieve(request, **lookup)
        return response

    act.__name__, act.__doc__ = control.value, f"{controls.EFFECTS[model][control]} Repeating it is harmless."
    # Without the list's filters, which would refuse `reason`.
    served = action(detail=True, methods=["post"], filter_backends=[])(act)
    return extend_schema(request=None, responses=shown, parameters=[REASON])(served)

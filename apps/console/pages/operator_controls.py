"""The pause, drain, resume and retire controls on the pages of classes, hosts and groups."""

from collections.abc import Iterator
from functools import partial

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.forms import ReasonForm, handle_form
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import ConsoleAdmin, redirect_to
from apps.core.rendering.sections import Banner, Button
from apps.core.states import Colour, Mode
from apps.fleet.models import Host
from apps.jobs import controls
from apps.jobs.controls import Control, ControlTarget
from apps.jobs.trials import reservations

FROM_FLEET_MAP = "from=fleet"
"""The query string that makes a control's form return to the fleet map."""
_CONTROL_BY_MODE = {Mode.PAUSED: Control.PAUSE, Mode.DRAINING: Control.DRAIN, Mode.RETIRED: Control.RETIRE}


def get_buttons(user: User, target: ControlTarget) -> Iterator[Button]:
    for control in controls.get_available(user, target):
        yield Button(control.capitalize(), cells.object_url(target, control))


def get_urls(model_admin: ConsoleAdmin) -> list[URLPattern]:
    return [
        model_admin.path(f"<pk>/{control}/", control, partial(_confirm_view, model_admin, control))
        for control in controls.EFFECTS[model_admin.model]
    ]


def mode_banners(target: ControlTarget) -> Iterator[Banner]:
    if control := _CONTROL_BY_MODE.get(mode := controls.get_mode(target)):
        title = f"This {controls.get_kind(target)} is {mode}"
        yield Banner(title, controls.EFFECTS[type(target)][control], Colour.WARNING)


def describe_load(target: ControlTarget) -> str:
    counts = controls.count_load(target)
    return " ".join(f"{name.replace('_', ' ').capitalize()}: {count}." for name, count in counts.items())


def _confirm_view(
    model_admin: ConsoleAdmin, control: Control, request: HttpRequest, target: ControlTarget
) -> HttpResponse:
    controls.require_permission(get_user(request), target, control)
    is_from_the_map = request.GET.urlencode() == FROM_FLEET_MAP
    crumbs = [("Fleet", cells.url(Host, "map"))] if is_from_the_map else model_admin.crumbs(target)

    def act(form: ReasonForm) -> HttpResponse:
        controls.apply(get_user(request), target, control, form.cleaned_data["reason"])
        return redirect_to(request, crumbs[-1][1], f"Done: {controls.describe(target)} is {controls.get_mode(target)}.")

    verb, text = control.capitalize(), controls.EFFECTS[type(target)][control]
    if control != Control.RESUME:
        text += " Running jobs finish."
        if isinstance(target, Host) and (stranded := reservations.get_dependent_classes(target)):
            text += f"\nNo other host can run the jobs of: {', '.join(map(str, stranded))}."
    colour = Colour.INFO if control == Control.RESUME else Colour.WARNING
    notice = Banner(f"{verb} {controls.describe(target)}?", text, colour, describe_load(target))
    return handle_form(request, ReasonForm(request), act, title=verb, crumbs=crumbs, notice=notice)

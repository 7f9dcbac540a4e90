"""Forms that compare, canary, promote, roll back and discard a release.

Each previews which classes proceed and which are held, and acts only if that preview is still current.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from django import forms
from django.contrib import messages
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from apps.capacity.limits import services as limit_services
from apps.capacity.reports.sections import describe_limit
from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, ReasonForm, reason_field, render_form
from apps.console.components.rendering import get_user, render
from apps.console.pages.base_admin import get_admin, handle_action
from apps.console.pages.releases.rollout_base import get_place, place_links
from apps.core.errors import Conflict, Forbidden, NotFound, Refusal
from apps.core.rendering.sections import Banner, Row, Table
from apps.core.states import Colour
from apps.policies.models import Region, Release, WorkloadClass
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.models import Threshold
from apps.rollouts.promotion import canaries, gate
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import get_promotions_to_roll_back, roll_back
from apps.rollouts.promotion.services import PerClassResult
from apps.rollouts.releases import candidates
from apps.rollouts.releases.active_release import ClassRegion

M = TypeVar("M", bound=Model)
_Describe = Callable[[ClassRegion], str]


class ConfirmationForm(ConsoleForm):
    shown = ""
    """A hash of the effects that the page showed. The action runs only if they are still the same."""
    held: Table | None = None


class ReasonConfirmationForm(ConfirmationForm):
    reason = reason_field()


class CompareForm(ConfirmationForm):
    length = forms.ChoiceField(
        choices=[("full", "Full: up to 10 minutes"), ("quick", "Quick: up to 2 minutes")],
        help_text="It ends as soon as it can tell. A quick one is more often inconclusive.",
    )


class CanaryForm(ConfirmationForm):
    groups = forms.IntegerField(required=False, help_text="Each on its own host. If empty, one for each shape of host.")
    failure_rise = forms.FloatField(
        label="Roll back if failures rise by",
        initial=Threshold.failure_rise,
        help_text="Over the active release's share. 0.05 is 5 points.",
    )
    slowdown = forms.FloatField(
        label="Roll back if p95 grows by", initial=Threshold.slowdown, help_text="0.5 is 50% longer."
    )
    reason = reason_field()


def _get_by_name(request: HttpRequest, key: str, model: type[M]) -> M | None:
    if not (name := request.GET.get(key)):
        return None
    if "\0" in name or not (row := model._default_manager.filter(name=name).first()):
        raise NotFound(f"There is no such {key}.")
    return row


def _get_scope(request: HttpRequest) -> tuple[WorkloadClass | None, Region | None]:
    return _get_by_name(request, "class", WorkloadClass), _get_by_name(request, "region", Region)


def _held_reasons(held: Mapping[ClassRegion, Refusal]) -> list[tuple[ClassRegion, str]]:
    return [(place, str(why).removeprefix(f"For {place}: ")) for place, why in held.items()]


def _confirm_and_apply(
    request: HttpRequest,
    release: Release,
    form: ConfirmationForm,
    title: str,
    effects: Callable[[], PerClassResult[str]],
    act: Callable[[], PerClassResult[Any]],
    *,
    done: str,
    note: str,
) -> HttpResponse:
    crumbs = get_admin(Release).crumbs(release)
    try:
        preview = effects()
    except Forbidden:
        raise
    except Refusal as refusal:
        sections = [Banner("This cannot be done now", str(refusal), Colour.WARNING, "Nothing was changed.")]
        return render(request, "detail", title, status=refusal.status, crumbs=crumbs, sections=sections)
    form.shown = hashlib.sha256("\n".join(preview.done).encode()).hexdigest()
    is_current, status = request.POST.get("shown") == form.shown, 400 if form.errors else 200
    if form.is_valid() and is_current:
        try:
            outcome = act()
        except Refusal as refusal:
            form.add_refusal(refusal)
            status = refusal.status
        else:
            messages.success(request, done)
            for place, why in _held_reasons(outcome.refused):
                messages.warning(request, f"Held: {place}. {why}")
            only = outcome.done[0] if len(outcome.done) == 1 else None
            return redirect(cells.object_url(only if isinstance(only, Model) else release))
    has_changed = form.is_bound and not is_current
    heading = "Nothing is done yet. This is what will happen now" if has_changed else "What will happen"
    notice = Banner(heading, "\n".join(preview.done), Colour.WARNING, note)
    held = _held_reasons(preview.refused)
    if rows := [Row(str(place), [place_links(place), cells.wrapped(why)]) for place, why in held]:
        form.held = Table("Held: these stay as they are", ["Class", "Why"], rows)
    return render_form(request, form, title=title, crumbs=crumbs, notice=notice, status=status)


def _preview(request: HttpRequest, release: Release, describe: _Describe) -> PerClassResult[str]:
    """Describe the effect on each class and region in the request's scope. One that raises a refusal is held."""
    places = comparison_services.get_affected_class_regions(release, *_get_scope(request))
    return promotion_services.apply_to_each(places, describe)


def _require_open_gate(place: ClassRegion, release: Release) -> None:
    if refusal := gate.build_checklist(place, release).get_refusal():
        raise refusal


def _describe_limits(place: ClassRegion, release: Release) -> str:
    in_force = limit_services.get_limits_in_force().filter(**place.lookup, release=release).order_by("id")
    return "; ".join(map(describe_limit, in_force)) or "the provisional limit"


def compare_view(request: HttpRequest, release: Release) -> HttpResponse:
    form, arguments = CompareForm(request), (get_user(request), release, *_get_scope(request))
    quick = request.POST.get("length") == "quick"

    def effects() -> PerClassResult[str]:
        proposal = comparison_services.propose(*arguments, quick=quick)
        planned = [
            f"{plan.workload.workload_class} in {plan.workload.region}: "
            f"{release} against {plan.baseline}, on the host {plan.host}."
            for plan in proposal.planned
        ]
        return PerClassResult([*planned, *proposal.notices], proposal.skipped)

    def act() -> PerClassResult[Any]:
        return PerClassResult(*comparison_services.start(*arguments, quick=quick, confirmed=True))

    note = "If your choices change any of this, you are told before it starts."
    return _confirm_and_apply(request, release, form, "Compare", effects, act, done="Comparing has begun.", note=note)


def approve_profiles_view(request: HttpRequest, release: Release) -> HttpResponse:
    def effect(place: ClassRegion) -> str:
        rollout_permissions.require_can_review(get_user(request), place.workload_class)
        names = ", ".join(map(str, gate.get_profiles_to_approve(place, release)))
        return f"{place}: you approve {names} on {release}." if names else f"{place}: none is left to approve."

    def act() -> PerClassResult[Any]:
        return promotion_services.approve_profiles(get_user(request), release, *_get_scope(request))

    form, effects = ConfirmationForm(request), partial(_preview, request, release, effect)
    done = "The profiles are approved."
    note = "These are the profiles that are approved on the active release. No job moves yet."
    return _confirm_and_apply(request, release, form, "Approve the profiles", effects, act, done=done, note=note)


def _start_canaries(
    request: HttpRequest, release: Release, title: str, describe: _Describe, *, for_evidence: bool
) -> HttpResponse:
    form = CanaryForm(request)

    def act() -> PerClassResult[Any]:
        typed = dict(form.cleaned_data)
        typed["threshold"] = Threshold(typed.pop("failure_rise"), typed.pop("slowdown"))
        user, scope = get_user(request), _get_scope(request)
        return promotion_services.start_canaries(user, release, *scope, for_evidence=for_evidence, **typed)

    note = "If it crosses the threshold below, it is drained by itself, and the release needs new evidence."
    effects = partial(_preview, request, release, describe)
    return _confirm_and_apply(request, release, form, title, effects, act, done="The canary has begun.", note=note)


def _require_no_canary(place: ClassRegion) -> None:
    if other := canaries.get_running().filter(**place.lookup).first():
        raise Conflict(f"{place} has a canary already, of {other.release}. Stop that first.")


def canary_view(request: HttpRequest, release: Release) -> HttpResponse:
    def effect(place: ClassRegion) -> str:
        rollout_permissions.require_can_review(get_user(request), place.workload_class)
        _require_no_canary(place)
        _require_open_gate(place, release)
        return f"{place}: some live jobs run on {release}, beside {place.get_active_release()}."

    return _start_canaries(request, release, "Start a canary", effect, for_evidence=False)


def evidence_canary_view(request: HttpRequest, release: Release) -> HttpResponse:
    def effect(place: ClassRegion) -> str:
        rollout_permissions.require_owner_for_evidence(get_user(request), place.workload_class)
        _require_no_canary(place)
        return (
            f"{place}: some live jobs run on {release}, which trial jobs have not shown to be safe, at the "
            f"provisional limit. {gate.MIN_LIVE_JOBS} on each shape of host, within the threshold, are its evidence."
        )

    return _start_canaries(request, release, "Authorise a canary for evidence", effect, for_evidence=True)


def promote_view(request: HttpRequest, release: Release) -> HttpResponse:
    form = ReasonConfirmationForm(request)

    def effect(place: ClassRegion) -> str:
        rollout_permissions.require_can_review(get_user(request), place.workload_class)
        _require_open_gate(place, release)
        limits = _describe_limits(place, release)
        moves = f"{place} moves from {place.get_active_release()} to {release}, with {limits}."
        if not (risk := promotion_services.get_host_loss_warning(place, release)):
            return moves
        form.fields["confirmed"] = forms.BooleanField(
            label="Promote with fewer hosts", help_text="Those that lack the release are standby until they have it."
        )
        return f"{moves} {risk}"

    def act() -> PerClassResult[Any]:
        return promotion_services.promote(get_user(request), release, *_get_scope(request), **form.cleaned_data)

    effects = partial(_preview, request, release, effect)
    note = f"You, {get_user(request)}, are recorded as the reviewer. Groups are drained, so running jobs finish."
    return _confirm_and_apply(request, release, form, "Promote", effects, act, done=f"Promoted {release}.", note=note)


def rollback_view(request: HttpRequest, release: Release) -> HttpResponse:
    form = ReasonConfirmationForm(request)

    def effects() -> PerClassResult[str]:
        promotions = get_promotions_to_roll_back(release, *_get_scope(request))
        earlier = {get_place(promotion): promotion.baseline for promotion in promotions}

        def effect(place: ClassRegion) -> str:
            rollout_permissions.require_can_roll_back(get_user(request), place.workload_class)
            limits = _describe_limits(place, earlier[place])
            return f"{place} returns from {release} to {earlier[place]}, with {limits}."

        return promotion_services.apply_to_each(list(earlier), effect)

    def act() -> PerClassResult[Any]:
        return roll_back(get_user(request), release, *_get_scope(request), **form.cleaned_data)

    note = f"Groups are drained, so running jobs finish. To come back, {release} needs new evidence."
    done = f"Rolled back {release}."
    return _confirm_and_apply(request, release, form, "Roll back", effects, act, done=done, note=note)


def discard_view(request: HttpRequest, release: Release) -> HttpResponse:
    rollout_permissions.require_can_discard(get_user(request))
    text = "Its daily reminder ends, and it leaves the overview. No job is affected, and it can still be promoted."
    notice = Banner(f"Discard {release}?", text, Colour.WARNING, "An upgrade is often a security fix.")
    return handle_action(request, release, ReasonForm(request), candidates.discard, title="Discard", notice=notice)

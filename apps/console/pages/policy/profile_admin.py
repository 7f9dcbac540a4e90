"""Pages for profiles and profile approvals."""

from collections.abc import Iterator, Mapping
from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Model, Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, condition_filter, name_filter
from apps.console.components.forms import (
    ConsoleForm,
    ReasonForm,
    get_next_url,
    handle_form,
    name_choice_field,
    reason_field,
)
from apps.console.components.rendering import get_user, render
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, handle_action, redirect_to, related_table
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.policy import approval_matrix
from apps.console.pages.row_types import ProfileRow
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.policies import permissions, profile_approvals
from apps.policies.models import ClassRoute, Profile, ProfileApproval, Region, Release, WorkloadClass
from apps.policies.profile_approvals import IN_FORCE


def _can_approve_any(user: User) -> bool:
    # A user who may approve for someone else's class may approve for all, so checking one class is enough.
    classes = WorkloadClass.objects.only("owner")
    sample = classes.filter(owner=user).first() or classes.first()
    return sample is not None and permissions.can_approve(user, sample)


class ProfileAdmin(EntryAdmin):
    kind = ENTRY_KINDS["profiles"]
    layout = {
        "Profile": {"locale": "Locale", "timezone": "Time zone", "color_scheme": "Colour scheme"},
        "Device": {
            "mobile": "Mobile",
            "touch": "Touch screen",
            "viewport.width": "Width (CSS pixels)",
            "viewport.height": "Height (CSS pixels)",
            "scale": "Scale",
            "user_agent": "User agent",
            "geolocation.latitude": "Latitude",
            "geolocation.longitude": "Longitude",
        },
    }
    extra_help = {"geolocation.latitude": "With the longitude. Without them, a page is refused the position."}
    list_display = ["name", "locale", "time_zone", "viewport", "approved_for"]
    empty_message = "A profile is what a page sees of the device. An admin can add one."
    watches = "profile"

    def time_zone(self, profile: Profile) -> str:
        return profile.timezone

    def viewport(self, profile: Profile) -> str:
        flags = [name for name in ("mobile", "touch") if getattr(profile, name)]
        return ", ".join([f"{profile.width} by {profile.height}", *flags])

    def approved_for(self, profile: ProfileRow) -> str:
        return cells.wrapped(cells.links(dict.fromkeys(approval.workload_class for approval in profile.in_force)))

    def get_related_sections(self, user: User, profile: Profile) -> Iterator[Section]:
        empty = "None, so its jobs are refused. A class's owner or an approver can approve a profile."
        table = related_table(ProfileApproval, "Approvals in force", Q(IN_FORCE, profile=profile), empty=empty)
        if _can_approve_any(user):
            table.buttons = [Button("Approve", cells.filtered_url(ProfileApproval, {"profile": profile}, "add"))]
        yield table

    def get_edit_notice(self, profile: ProfileRow) -> Banner | None:
        if not (in_force := profile.in_force):
            return None
        text = "Its jobs, queued ones too, are refused until it is approved again."
        return Banner("Any change ends this profile's approvals", text, Colour.WARNING, "; ".join(map(str, in_force)))


def _required_choice_field(model: type[Model], label: str) -> forms.Field:
    return name_choice_field(model._default_manager.order_by("name"), "Choose one", required=True, label=label)


class ApprovalForm(ConsoleForm):
    profile = _required_choice_field(Profile, "Profile")
    workload_class = _required_choice_field(WorkloadClass, "Class")
    region = _required_choice_field(Region, "Region")
    release = _required_choice_field(Release, "Release")
    reason = reason_field()


def _get_initial_release(query: Mapping[str, Any]) -> Release | None:
    """Return the active release of the class in the query, in the query's region or else in the class's first."""
    routes = ClassRoute.objects.filter(workload_class__name=query.get("workload_class", "").replace("\0", ""))
    class_routes = list(routes.select_related("region").order_by("position"))
    in_region = [route for route in class_routes if route.region.name == query.get("region")]
    route = next(iter(in_region or class_routes), None)
    return Release.objects.active_for(route.workload_class_id, route.region) if route else Release.objects.default()


class ProfileApprovalAdmin(ConsoleAdmin):
    list_display = ["approval", "profile", "for_class", "region", "release", "approved_by", "approved_at"]
    list_filter = [
        condition_filter("state", {"in_force": IN_FORCE, "ended": ~IN_FORCE}),
        name_filter("profile", Profile),
        CLASS_FILTER,
        name_filter("region", Region),
        name_filter("release", Release),
    ]
    empty_message = "A job runs only under a profile that its class's owner or an approver has approved."
    watches = "profile"
    list_select_related = ["profile", "workload_class", "region", "release", "approved_by"]

    def approval(self, approval: ProfileApproval) -> str:
        if approval.ended_at is None:
            return cells.link(approval, cells.label("In force", Colour.SUCCESS))
        return cells.with_note(cells.link(approval, cells.label("Ended")), approval.end_reason.replace("_", " "))

    @admin.display(description="Class")
    def for_class(self, approval: ProfileApproval) -> str:
        return cells.link(approval.workload_class)

    def get_sections(self, user: User, approval: ProfileApproval) -> Iterator[Section]:
        ended_at = approval.ended_at and cells.timestamp(approval.ended_at)
        facts = {
            "Profile": cells.link(approval.profile),
            "Class": cells.link(approval.workload_class),
            "Region": cells.link(approval.region),
            "Release": cells.link(approval.release),
            "State": self.approval(approval),
            "Approved by": cells.with_note(cells.link(approval.approved_by), cells.timestamp(approval.approved_at)),
            "Ended by": cells.with_note(cells.link(approval.ended_by), ended_at),
        }
        yield Facts("Approval", facts)

    def list_view(self, request: HttpRequest) -> HttpResponse:
        """Show the approval matrix of the class in the query, or else of one that the user owns."""
        user, name = get_user(request), request.GET.get("class")
        classes = list(WorkloadClass.objects.select_related("owner").defer("representative").order_by("name"))
        chosen = min(classes, key=lambda row: (row.name != name, row.owner != user))
        back = cells.filtered_url(ProfileApproval, {"class": chosen})
        return render(
            request,
            "approvals",
            "Profile approvals",
            classes=classes,
            section=approval_matrix.build_matrix(user, chosen, f"Profiles that {chosen} may use", back),
            buttons=[Button("Every decision", cells.url(ProfileApproval, "decisions"))],
            watches="profile class release",
        )

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("The matrix", cells.url(ProfileApproval))
        if _can_approve_any(user):
            yield Button("Approve a profile", cells.url(ProfileApproval, "add"), style="primary")

    def get_buttons(self, user: User, approval: ProfileApproval) -> Iterator[Button]:
        if approval.ended_at is None and permissions.can_approve(user, approval.workload_class):
            yield Button("Revoke", cells.object_url(approval, "revoke"), style="danger")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("decisions/", "decisions", super().list_view, READ_METHODS),
            self.path("add/", "add", self.approve),
            self.path("<pk>/revoke/", "revoke", self.revoke),
        ]

    def approve(self, request: HttpRequest) -> HttpResponse:
        user = get_user(request)
        permissions.require(_can_approve_any(user), "Only a class's owner or an approver approves profiles.")

        def approve(form: ApprovalForm) -> HttpResponse:
            approval = profile_approvals.approve(user, **form.cleaned_data)
            if back := get_next_url(request):
                return redirect_to(request, back)
            return redirect_to(request, approval, f"Approved {approval}.")

        form = ApprovalForm(request, initial={"release": _get_initial_release(request.GET), **request.GET.dict()})
        return handle_form(request, form, approve, title="Approve a profile", button="Approve", crumbs=self.crumbs())

    def revoke(self, request: HttpRequest, approval: ProfileApproval) -> HttpResponse:
        allowed = permissions.can_approve(get_user(request), approval.workload_class)
        permissions.require(allowed, "Only the class's owner or an approver revokes an approval.")
        text = "New jobs that need it are refused, and queued ones fail."
        notice = Banner("Revoke this approval?", text, Colour.WARNING)
        page = {"title": "Revoke", "notice": notice, "success_url": get_next_url(request)}
        return handle_action(request, approval, ReasonForm(request), profile_approvals.revoke, **page)

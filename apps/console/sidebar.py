"""The sidebar's links: the most used pages first, and the rest in collapsible groups."""

from functools import cache
from typing import Any, NamedTuple

from django.http import HttpRequest
from django.urls import reverse


class SidebarLink(NamedTuple):
    title: str
    name: str
    """The URL name, in the admin namespace."""
    about: str = ""
    """A sentence that the page shows under its title, for someone who does not know the term."""
    icon: str = ""

    @property
    def url(self) -> str:
        return _cached_reverse(self.name)


def _changelist_link(title: str, model: str, about: str, icon: str = "") -> SidebarLink:
    return SidebarLink(title, f"{model}_changelist", about, icon)


MAIN_LINKS = [
    SidebarLink("Overview", "index", icon="dashboard"),
    SidebarLink(
        "Fleet", "fleet_host_map", "A host runs groups. A group is one browser, with a context for each job.", "dns"
    ),
    _changelist_link("Jobs", "jobs_job", "What was submitted, the newest first.", "task_alt"),
    SidebarLink("Try a job", "jobs_job_try", "It is admitted and run like any other job.", "play_circle"),
    _changelist_link(
        "Classes", "policies_workloadclass", "A class is a kind of work, with an owner and a limit.", "category"
    ),
    _changelist_link(
        "Incidents", "incidents_incident", "What Loadline contained, and how it recovered.", "emergency_home"
    ),
    SidebarLink("Readiness", "readiness", icon="checklist"),
]
LINK_GROUPS = {
    "Capacity": [
        _changelist_link(
            "Measurements", "capacity_measurement", "Load tests of one class, on one release and host shape."
        ),
        _changelist_link(
            "Limit requests", "capacity_limitrequest", "A limit changes on a measurement, with an approver."
        ),
        _changelist_link("Limits", "fleet_limit", "How many jobs of a class a host runs at once."),
        SidebarLink("Planner", "fleet_peak_plan", "Whether the fleet carries a peak, also after losing hosts."),
        _changelist_link("Peaks", "fleet_peak", "Times of high demand, for which hosts open their groups ahead."),
        SidebarLink("Hosts needed", "fleet_peak_autoscale"),
    ],
    "Upgrades": [
        _changelist_link("Releases", "policies_release", "A release is a browser build with its launch options."),
        _changelist_link(
            "Comparisons", "rollouts_comparison", "A candidate against the active release, on a class's own work."
        ),
        _changelist_link("Canaries", "rollouts_canary", "A candidate on a few groups, with live jobs."),
        _changelist_link(
            "Promotions", "rollouts_promotion", "Each change of a class's active release, and who reviewed it."
        ),
    ],
    "Policy": [
        _changelist_link(
            "Profiles", "policies_profile", "What a page sees of the device: locale, time zone, viewport."
        ),
        _changelist_link(
            "Profile approvals", "policies_profileapproval", "Which profile a class may use, by region and release."
        ),
        _changelist_link(
            "Isolation policies", "policies_isolationpolicy", "What keeps a class's jobs apart from others."
        ),
        _changelist_link("Routes", "policies_route", "A region's way out, and the destinations that it allows."),
        _changelist_link("Regions", "policies_region", "Where hosts are. Each has routes of its own."),
        _changelist_link(
            "Identities", "identities_identity", "Authorised accounts, each with its stored session and secrets."
        ),
        _changelist_link("Recurring jobs", "jobs_recurringjob", "Jobs that Loadline submits on a schedule."),
    ],
    "Notifications": [
        _changelist_link("Subscriptions", "notifications_subscription", "Who is told of which events, and how."),
        _changelist_link(
            "Deliveries", "notifications_delivery", "A delivery is one event for one receiver, the newest first."
        ),
        SidebarLink("Undelivered", "notifications_delivery_undelivered", "Receivers that fail, and what was given up."),
    ],
    "Records": [
        _changelist_link("Event log", "core_event", "Every change of state and of policy."),
        _changelist_link("Alerts", "incidents_alert", "Trends that lead towards trouble, each with what to do."),
        _changelist_link("Hosts", "fleet_host", "The machines and containers that run groups."),
        _changelist_link("Groups", "fleet_group", "A group is one browser process, from launch to exit."),
        _changelist_link(
            "Leases", "jobs_lease", "An attempt's right to a slot, and to its identity, until a deadline."
        ),
    ],
    "People": [
        _changelist_link("Users", "auth_user", "People and service accounts, with their roles."),
        _changelist_link(
            "Provider groups", "policies_providergroup", "The roles that groups at the sign-on provider give."
        ),
        _changelist_link("Tokens", "core_token", "For the API. A token has its user's rights."),
    ],
}


@cache
def _cached_reverse(name: str) -> str:
    return reverse(f"admin:{name}")


def get_context(request: HttpRequest) -> dict[str, Any]:
    """Return the sidebar's template context. URLs nest, so the current link is the longest prefix of the path."""
    links = [*MAIN_LINKS, *(link for group in LINK_GROUPS.values() for link in group)]
    current = max(
        (link for link in links if request.path.startswith(link.url)), key=lambda link: len(link.url), default=None
    )
    about = current.about if current and current.url == request.path else ""
    return {"sidebar": {"daily": MAIN_LINKS, "folds": LINK_GROUPS.items(), "current": current, "about": about}}

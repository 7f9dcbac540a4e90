"""The sidebar's links: the most used pages first, and the rest in collapsible groups."""

from typing import Any, NamedTuple

from django.http import HttpRequest
from django.urls import reverse


class NavLink(NamedTuple):
    title: str
    name: str
    """The URL name, in the admin namespace."""
    about: str = ""
    """A sentence that the page shows under its title, for someone who does not know the term."""
    icon: str = ""

    @property
    def url(self) -> str:
        return reverse(f"admin:{self.name}")


def _list(title: str, model: str, about: str, icon: str = "") -> NavLink:
    return NavLink(title, f"{model}_changelist", about, icon)


MAIN_LINKS = [
    NavLink("Overview", "index", icon="dashboard"),
    NavLink(
        "Fleet", "fleet_host_map", "A host runs groups. A group is one browser, with a context for each job.", "dns"
    ),
    _list("Jobs", "jobs_job", "What was submitted, the newest first.", "task_alt"),
    NavLink("Try a job", "jobs_job_try", "It is admitted and run like any other job.", "play_circle"),
    _list("Classes", "policies_workloadclass", "A class is a kind of work, with an owner and a limit.", "category"),
    _list("Incidents", "incidents_incident", "What Loadline contained, and how it recovered.", "emergency_home"),
    NavLink("Readiness", "readiness", icon="checklist"),
]
LINK_GROUPS = {
    "Capacity": [
        _list("Measurements", "capacity_measurement", "Load tests of one class, on one release and host shape."),
        _list("Limit requests", "capacity_limitrequest", "A limit changes on a measurement, with an approver."),
        _list("Limits", "fleet_limit", "How many jobs of a class a host runs at once."),
        NavLink("Planner", "fleet_peak_plan", "Whether the fleet carries a peak, also after losing hosts."),
        _list("Peaks", "fleet_peak", "Times of high demand, for which hosts open their groups ahead."),
        NavLink("Hosts needed", "fleet_peak_autoscale"),
    ],
    "Upgrades": [
        _list("Releases", "policies_release", "A release is a browser build with its launch options."),
        _list("Comparisons", "rollouts_comparison", "A candidate against the active release, on a class's own work."),
        _list("Canaries", "rollouts_canary", "A candidate on a few groups, with live jobs."),
        _list("Promotions", "rollouts_promotion", "Each change of a class's active release, and who reviewed it."),
    ],
    "Policy": [
        _list("Profiles", "policies_profile", "What a page sees of the device: locale, time zone, viewport."),
        _list("Profile approvals", "policies_profileapproval", "Which profile a class may use, by region and release."),
        _list("Isolation policies", "policies_isolationpolicy", "What keeps a class's jobs apart from others."),
        _list("Routes", "policies_route", "A region's way out, and the destinations that it allows."),
        _list("Regions", "policies_region", "Where hosts are. Each has routes of its own."),
        _list("Identities", "identities_identity", "Authorised accounts, each with its stored session and secrets."),
        _list("Recurring jobs", "jobs_recurringjob", "Jobs that Loadline submits on a schedule."),
    ],
    "Notifications": [
        _list("Subscriptions", "notifications_subscription", "Who is told of which events, and how."),
        _list("Deliveries", "notifications_delivery", "A delivery is one event for one receiver, the newest first."),
        NavLink("Undelivered", "notifications_delivery_undelivered", "Receivers that fail, and what was given up."),
    ],
    "Records": [
        _list("Event log", "core_event", "Every change of state and of policy."),
        _list("Alerts", "incidents_alert", "Trends that lead towards trouble, each with what to do."),
        _list("Hosts", "fleet_host", "The machines and containers that run groups."),
        _list("Groups", "fleet_group", "A group is one browser process, from launch to exit."),
        _list("Leases", "jobs_lease", "An attempt's right to a slot, and to its identity, until a deadline."),
    ],
    "People": [
        _list("Users", "auth_user", "People and service accounts, with their roles."),
        _list("Provider groups", "policies_providergroup", "The roles that groups at the sign-on provider give."),
        _list("Tokens", "core_token", "For the API. A token has its user's rights."),
    ],
}


def get_context(request: HttpRequest) -> dict[str, Any]:
    """Return the sidebar's template context. URLs nest, so the current link is the longest prefix of the path."""
    links = [*MAIN_LINKS, *(link for group in LINK_GROUPS.values() for link in group)]
    prefixes = [link for link in links if request.path.startswith(link.url)]
    current = max(prefixes, key=lambda link: len(link.url), default=None)
    about = current.about if current and current.url == request.path else ""
    sidebar = {"main_links": MAIN_LINKS, "link_groups": LINK_GROUPS.items(), "current": current, "about": about}
    return {"sidebar": sidebar}

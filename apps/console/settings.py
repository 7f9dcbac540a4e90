"""Unfold's settings."""

from typing import Any

from django.http import HttpRequest
from django.urls import reverse, reverse_lazy

_SIDEBAR: dict[str, list[tuple[str, ...]]] = {
    "": [("Overview", "dashboard", "index"), ("Jobs", "task_alt", "jobs_job"), ("Event log", "history", "core_event")],
    "Fleet": [
        ("Hosts", "dns", "fleet_host"),
        ("Groups", "tab_group", "fleet_group"),
        ("Leases", "timer", "jobs_lease"),
    ],
    "Upgrades": [
        ("Releases", "deployed_code", "policies_release"),
        ("Comparisons", "compare", "rollouts_comparison"),
        ("Canaries", "science", "rollouts_canary"),
        ("Promotions", "upgrade", "rollouts_promotion"),
    ],
    "Capacity": [
        ("Measurements", "monitoring", "capacity_measurement"),
        ("Limit requests", "approval", "capacity_limitrequest"),
        ("Limits", "speed", "fleet_limit"),
        ("Planner", "calculate", "fleet_peak", "plan"),
        ("Peaks", "trending_up", "fleet_peak"),
        ("Hosts needed", "swap_vert", "fleet_peak", "autoscale"),
    ],
    "Policy": [
        ("Classes", "category", "policies_workloadclass"),
        ("Isolation policies", "shield", "policies_isolationpolicy"),
        ("Profiles", "devices", "policies_profile"),
        ("Profile approvals", "verified", "policies_profileapproval"),
        ("Routes", "alt_route", "policies_route"),
        ("Regions", "public", "policies_region"),
        ("Identities", "badge", "identities_identity"),
        ("Recurring jobs", "event_repeat", "jobs_recurringjob"),
    ],
    "People": [("Users", "group", "auth_user"), ("Tokens", "key", "core_token")],
}
_SEA = {
    "50": "#eff8fd",
    "100": "#dbeefa",
    "200": "#bae0f5",
    "300": "#88cbee",
    "400": "#4eaee2",
    "500": "#3aa0d8",
    "600": "#146fa8",
    "700": "#135a88",
    "800": "#154c70",
    "900": "#17405d",
    "950": "#0f293e",
}


def _item(title: str, icon: str, page: str, view: str = "changelist") -> dict[str, Any]:
    return {
        "title": title,
        "icon": icon,
        "link": reverse_lazy("admin:index" if page == "index" else f"admin:{page}_{view}"),
        **({"active": _is_on_peaks} if (page, view) == ("fleet_peak", "changelist") else {}),
    }


def _is_on_peaks(request: HttpRequest) -> bool:
    """The planner's other pages have addresses under that of the peaks, which Unfold would light up too."""
    others = tuple(reverse(f"admin:fleet_peak_{it}") for it in ("plan", "autoscale"))
    return request.path.startswith(reverse("admin:fleet_peak_changelist")) and request.path not in others


def _own_password(request: HttpRequest) -> str:
    return reverse("admin:auth_user_password", args=[request.user.pk])


UNFOLD = {
    "SITE_TITLE": "Loadline",
    "SITE_HEADER": "Loadline",
    "SITE_SYMBOL": "directions_boat",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": "/static/console/icon.svg"}],
    "STYLES": ["/static/console/console.css"],
    "COLORS": {"primary": _SEA},
    "ACCOUNT": {
        "navigation": [
            {"title": "Change password", "link": _own_password},
            {"title": "API reference", "link": "/api/v1/docs"},
        ]
    },
    "SIDEBAR": {
        "navigation": [{"title": title, "items": [_item(*it) for it in items]} for title, items in _SIDEBAR.items()]
    },
}

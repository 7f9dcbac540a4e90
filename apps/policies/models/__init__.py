"""Models for classes, routes, profiles, releases and roles."""

from apps.policies.models.classes import (
    WARM_POLICY,
    Boundary,
    ClassRoute,
    IsolationPolicy,
    QueuedInIncident,
    Storage,
    WorkloadClass,
)
from apps.policies.models.grants import Grant, ProviderGroup, Role
from apps.policies.models.profiles import Profile, ProfileApproval
from apps.policies.models.releases import ClassRelease, Release, ReleaseState
from apps.policies.models.routes import Region, Route

__all__ = [
    "WARM_POLICY",
    "Boundary",
    "ClassRelease",
    "ClassRoute",
    "Grant",
    "IsolationPolicy",
    "Profile",
    "ProfileApproval",
    "ProviderGroup",
    "QueuedInIncident",
    "Region",
    "Release",
    "ReleaseState",
    "Role",
    "Route",
    "Storage",
    "WorkloadClass",
]

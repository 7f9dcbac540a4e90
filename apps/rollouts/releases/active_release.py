"""The only writer of which release a class is on. Callers hold the lock on policy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models.functions import Now

from apps.capacity import conditions
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.policies.models import ClassRelease, ClassRoute, Region, Release, ReleaseState, WorkloadClass


@dataclass(frozen=True)
class ClassRegion:
    """A class in a region: what a release is active for."""

    workload_class: WorkloadClass
    region: Region

    def __str__(self) -> str:
        return f"{self.workload_class} in {self.region}"

    @property
    def lookup(self) -> dict[str, Any]:
        return {"workload_class": self.workload_class, "region": self.region}

    def reload(self) -> "ClassRegion":
        """As it is now, for a caller that has just taken the lock."""
        if not (found := get_class_regions(self.workload_class, self.region)):
            raise Conflict(f"The class {self.workload_class} has no route in the region {self.region}.")
        return found[0]

    def get_active_release(self) -> Release:
        release = Release.objects.active_for(self.workload_class, self.region)
        assert release is not None, "there is a release, so there is a default"
        return release


def get_class_regions(workload_class: WorkloadClass | None = None, region: Region | None = None) -> list[ClassRegion]:
    related = ("region", "workload_class__owner", "workload_class__isolation", "workload_class__profile")
    chosen = {name: it for name, it in {"workload_class": workload_class, "region": region}.items() if it}
    class_routes = ClassRoute.objects.filter(**chosen).select_related(*related)
    return [
        ClassRegion(it.workload_class, it.region)
        for it in class_routes.order_by("workload_class__name", "region__name")
    ]


def require_class_regions(workload_class: WorkloadClass | None, region: Region | None) -> list[ClassRegion]:
    if not (found := get_class_regions(workload_class, region)):
        raise Conflict(f"No class{f' named {workload_class}' if workload_class else ''} runs in the region {region}.")
    return found


def get_class_and_region(name: str | None, region: str | None) -> tuple[WorkloadClass | None, Region | None]:
    return (
        None if name is None else get_by_name(WorkloadClass.objects.all(), name, "class"),
        None if region is None else get_by_name(Region.objects.all(), region, "region"),
    )


def get_class_regions_with_hosts() -> list[ClassRegion]:
    """A class that no host runs cannot be promoted, and must not keep the others' old release the default."""
    return [it for it in get_class_regions() if conditions.get_hosts_in_use(it.workload_class, it.region)]


def _set_state(place: ClassRegion, release: Release, state: ReleaseState, hosts: Sequence[int] = ()) -> None:
    values = {"state": state, "canary_hosts": list(hosts), "since": Now()}
    values |= {"rolled_back_at": Now()} if state == ReleaseState.ROLLED_BACK else {}
    ClassRelease.objects.update_or_create(**place.lookup, release=release, defaults=values)


def mark_canary_started(place: ClassRegion, release: Release, hosts: Sequence[int]) -> None:
    _set_state(place, release, ReleaseState.CANARY, hosts)
    _update_overall_states([release])


def mark_canary_ended(place: ClassRegion, release: Release, *, has_failed: bool) -> None:
    _set_state(place, release, ReleaseState.ROLLED_BACK if has_failed else ReleaseState.CANDIDATE)
    _update_overall_states([release])


def activate(place: ClassRegion, to: Release, *, is_rollback: bool) -> None:
    """Limits are by release, so this one row changes them too."""
    # Every class is written down as it stands, so that a change of the default moves none of them.
    for it in get_class_regions():
        if not ClassRelease.objects.filter(**it.lookup, state=ReleaseState.ACTIVE).exists():
            _set_state(it, it.get_active_release(), ReleaseState.ACTIVE)
    before = place.get_active_release()
    _set_state(place, before, ReleaseState.ROLLED_BACK if is_rollback else ReleaseState.RETIRED)
    _set_state(place, to, ReleaseState.ACTIVE)
    if (
        Release.objects.default() == before
        if is_rollback
        else all(it.get_active_release() == to for it in get_class_regions_with_hosts())
    ):
        default = Release.objects.default()
        Release.objects.filter(is_default=True).update(is_default=False)
        Release.objects.filter(pk=to.pk).update(is_default=True)
        _update_overall_states([default] if default else [])
    _update_overall_states([before, to])


def _update_overall_states(releases: Iterable[Release]) -> None:
    order = (ReleaseState.ACTIVE, ReleaseState.CANARY, ReleaseState.ROLLED_BACK, ReleaseState.CANDIDATE)
    for release in releases:
        release.refresh_from_db()
        states = {*release.uses.values_list("state", flat=True), *([ReleaseState.ACTIVE] if release.is_default else [])}
        state = next((it for it in order if it in states), ReleaseState.RETIRED)
        if state != release.state:
            release.state = state
            release.save(update_fields=["state"])
            event_log.record(f"release.{state}", release.name, version=release.version)

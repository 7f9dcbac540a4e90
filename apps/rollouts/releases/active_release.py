"""Read and change which release each class runs on. This is the only writer, and callers hold the policy lock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from django.db.models.functions import Now

from apps.capacity import conditions
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.policies.models import ClassRelease, ClassRoute, Region, Release, ReleaseState, WorkloadClass
from apps.rollouts.models import Promotion, ReleaseRecord


@dataclass(frozen=True)
class ClassRegion:
    """A class in one region: the scope of an active release, and so of every comparison, canary and promotion."""

    workload_class: WorkloadClass
    region: Region

    @classmethod
    def from_row(cls, row: ReleaseRecord | ClassRoute) -> Self:
        return cls(row.workload_class, row.region)

    def __str__(self) -> str:
        return f"{self.workload_class} in {self.region}"

    @property
    def lookup(self) -> dict[str, Any]:
        """The keyword arguments that select or create a row for this class and region."""
        return {"workload_class": self.workload_class, "region": self.region}

    def reload(self) -> "ClassRegion":
        """Return a copy read from the database, for a caller that has just taken the policy lock."""
        if not (current := get_class_regions(self.workload_class, self.region)):
            raise Conflict(f"The class {self.workload_class} has no route in the region {self.region}.")
        return current[0]

    def get_active_release(self) -> Release:
        release = Release.objects.active_for(self.workload_class, self.region)
        assert release is not None, "there is a release, so there is a default"
        return release

    def get_undoable_promotion(self) -> Promotion | None:
        """Return the latest promotion, unless it is a rollback, which cannot be rolled back in turn."""
        latest = Promotion.objects.filter(**self.lookup).order_by("pk").last()
        return latest if latest and latest.undoes_id is None else None


def get_class_regions(workload_class: WorkloadClass | None = None, region: Region | None = None) -> list[ClassRegion]:
    related = ("region", "workload_class__owner", "workload_class__isolation", "workload_class__profile")
    chosen = {name: value for name, value in {"workload_class": workload_class, "region": region}.items() if value}
    class_routes = ClassRoute.objects.filter(**chosen).select_related(*related)
    return list(map(ClassRegion.from_row, class_routes.order_by("workload_class__name", "region__name")))


def require_class_regions(workload_class: WorkloadClass | None, region: Region | None) -> list[ClassRegion]:
    if not (class_regions := get_class_regions(workload_class, region)):
        raise Conflict(f"No class{f' named {workload_class}' if workload_class else ''} runs in the region {region}.")
    return class_regions


def get_class_and_region(name: str | None, region: str | None) -> tuple[WorkloadClass | None, Region | None]:
    return (
        None if name is None else get_by_name(WorkloadClass.objects.all(), name, "class"),
        None if region is None else get_by_name(Region.objects.all(), region, "region"),
    )


def get_class_regions_with_hosts() -> list[ClassRegion]:
    """Return those that some host runs. The others cannot be promoted, so they must not hold back the default."""
    return [scope for scope in get_class_regions() if conditions.get_hosts_in_use(scope.workload_class, scope.region)]


def _set_state(scope: ClassRegion, release: Release, state: ReleaseState, hosts: Sequence[int] = ()) -> None:
    values = {"state": state, "canary_hosts": list(hosts), "since": Now()}
    values |= {"rolled_back_at": Now()} if state == ReleaseState.ROLLED_BACK else {}
    ClassRelease.objects.update_or_create(**scope.lookup, release=release, defaults=values)


def set_canary_state(scope: ClassRegion, release: Release, state: ReleaseState, hosts: Sequence[int] = ()) -> None:
    """Record the release's state for a class when its canary starts or ends."""
    _set_state(scope, release, state, hosts)
    _update_overall_states([release])


def activate(scope: ClassRegion, to: Release, *, is_rollback: bool) -> None:
    """Make a release active for a class. Limits are stored by release, so the class's limits change with it."""
    # First record every class's current release, so that changing the default release moves none of them.
    for other in get_class_regions():
        if not ClassRelease.objects.filter(**other.lookup, state=ReleaseState.ACTIVE).exists():
            _set_state(other, other.get_active_release(), ReleaseState.ACTIVE)
    before = scope.get_active_release()
    _set_state(scope, before, ReleaseState.ROLLED_BACK if is_rollback else ReleaseState.RETIRED)
    _set_state(scope, to, ReleaseState.ACTIVE)
    default = Release.objects.default()
    if is_rollback:
        changes_default = default == before
    else:
        changes_default = all(other.get_active_release() == to for other in get_class_regions_with_hosts())
    if changes_default:
        Release.objects.filter(is_default=True).update(is_default=False)
        Release.objects.filter(pk=to.pk).update(is_default=True)
        _update_overall_states([default] if default else [])
    _update_overall_states([before, to])


def _update_overall_states(releases: Iterable[Release]) -> None:
    """Set each release's own state to the most advanced state that it has for any class."""
    order = (ReleaseState.ACTIVE, ReleaseState.CANARY, ReleaseState.ROLLED_BACK, ReleaseState.CANDIDATE)
    for release in releases:
        release.refresh_from_db()
        states = {*release.uses.values_list("state", flat=True), *([ReleaseState.ACTIVE] if release.is_default else [])}
        state = next((state for state in order if state in states), ReleaseState.RETIRED)
        if state != release.state:
            release.state = state
            release.save(update_fields=["state"])
            event_log.record(f"release.{state}", release.name, version=release.version)

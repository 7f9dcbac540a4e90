"""Detecting policy changes that leave a class less isolated than it was."""

from collections.abc import Iterator, Mapping

from apps.policies.models import Boundary, IsolationPolicy, WorkloadClass

IsolationByClass = Mapping[str, IsolationPolicy]
"""Each class's policy, by the class's name."""


def get_isolation_by_class() -> IsolationByClass:
    classes = WorkloadClass.objects.select_related("isolation").only("name", "isolation")
    return {workload_class.name: workload_class.isolation for workload_class in classes}


def find_downgrades(before: IsolationPolicy, after: IsolationPolicy) -> Iterator[tuple[str, str]]:
    """Yield the field and a description, to follow the class's name, of each way in which `after` is weaker."""
    if Boundary.values.index(after.boundary) < Boundary.values.index(before.boundary):
        yield "boundary", f"would have its boundary lowered from {before.boundary} to {after.boundary}"
    if before.require_sandbox and not after.require_sandbox:
        yield "require_sandbox", "would no longer require the sandbox"
    if after.reuse and not before.reuse:
        yield "reuse", "would reuse browser contexts between jobs"


def describe_new_sharing(name: str, before: IsolationByClass, after: IsolationByClass) -> str | None:
    """Describe the classes that this class would start to share browsers with, or return None."""
    was, now = before[name].shared_pool, after[name].shared_pool
    if not now or now == was:
        return None
    others = [other for other in before if other != name and after[other].shared_pool == now]
    newcomers = sorted(other for other in others if not was or before[other].shared_pool != was)
    return f"would begin to share browsers with: {', '.join(newcomers)}" if newcomers else None

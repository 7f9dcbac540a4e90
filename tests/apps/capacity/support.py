from apps.core.models import Event
from apps.fleet import limits_in_force
from apps.policies.models import WorkloadClass
from tests.support.factories.records import submit


def default_class():
    return WorkloadClass.objects.get(name="default")


def queue_jobs(count, workload_class="default", **fields):
    return [submit(workload_class, **fields) for _ in range(count)]


def in_force(host, workload_class=None):
    return limits_in_force.load(host.region_id).get_configured_limit(host, (workload_class or default_class()).pk)


def logged(kind):
    return list(Event.objects.filter(kind=kind).order_by("pk").values_list("data", flat=True))

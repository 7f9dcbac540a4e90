"""Create the records that a new system starts with."""

import dataclasses

from django.contrib.auth.models import User
from django.db import transaction

from apps.core.events import event_log
from apps.fleet import encryption_keys
from apps.incidents import monitor
from apps.jobs.trials.services import BUNDLED_JOB
from apps.jobspec.attempt import ReuseLimits
from apps.policies import admin_password
from apps.policies.models import (
    WARM_POLICY,
    Boundary,
    ClassRoute,
    IsolationPolicy,
    Profile,
    Region,
    Route,
    WorkloadClass,
)


@transaction.atomic
def bootstrap() -> None:
    """Create the first records, unless they exist. The admin has no password unless the environment gives one."""
    if not Region.objects.exists():
        _create_first_records()
    admin_password.set_from_environment()


def _create_first_records() -> None:
    admin = User.objects.create_superuser(admin_password.USERNAME)
    region = Region.objects.create(name="local")
    policies = {name: IsolationPolicy.objects.create(name=name, boundary=name) for name in Boundary.values}
    IsolationPolicy.objects.create(name=WARM_POLICY, reuse=dataclasses.asdict(ReuseLimits()))
    workload_class = WorkloadClass.objects.create(
        name="default",
        owner=admin,
        isolation=policies[Boundary.CONTEXT],
        profile=Profile.objects.create(name="default"),
        representative=BUNDLED_JOB,
    )
    route = Route.objects.create(name="default", region=region)
    ClassRoute.objects.create(workload_class=workload_class, region=region, route=route)
    encryption_keys.create_installation()
    monitor.create_watch_row()
    event_log.record("system.created", "loadline")

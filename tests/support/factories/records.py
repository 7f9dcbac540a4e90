"""Factories for a system's rows, without its processes. They call the same services as the processes."""

import os
from datetime import timedelta
from functools import partial

import pytest
from django.contrib.auth.models import User
from django.db.models.functions import Now
from django.test import Client

from apps.configuration.bootstrap import bootstrap
from apps.core.auth import tokens
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.fleet import groups, hosts, limits
from apps.fleet.group_planning import GroupKind
from apps.fleet.models import Group
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import Upload
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.queue import wait_reasons
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import AttemptOutcome
from apps.machine.resources import Resources
from apps.policies import profile_approvals, releases
from apps.policies.models import ClassRoute, Grant, IsolationPolicy, Profile, Release, Route, WorkloadClass

PAGE = "https://site.example/page"
"""For jobs that no browser runs."""


def create_system():
    """Create the records of a first start, with an active release, and return the admin."""
    bootstrap()
    releases.register("156.0.1", "digest-of-156", "A test image")
    return User.objects.get(username="admin")


@pytest.fixture
def admin(db, settings):
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # the real one takes a second
    return create_system()


@pytest.fixture
def host(admin):
    return add_host("one")


def _keep_answering(row):
    """Set the heartbeat in the future. No process sends one, and a test must not depend on finishing in time."""
    type(row).objects.filter(pk=row.pk).update(heartbeat_at=Now() + timedelta(days=1))


def add_host(name, *, limit=4, **declared):
    resources = Resources(limit / 2, 64_000 * MB, 64_000 * MB)
    host, _ = hosts.register(
        hosts.HostOptions(name, **declared), hosts.MachineInfo("machine", resources), ProcessRef.of(os.getpid())
    )
    host.releases.add(Release.objects.default())
    hosts.mark_starting(host)
    hosts.mark_ready(host, {})
    _keep_answering(host)
    return host


def ask_for_group(host, pool="context", *, release=None, reservation=None):
    kind = GroupKind((release or Release.objects.default()).pk, pool, reservation and reservation.pk)
    return groups.create_pending(host, kind, limits.build_provisional(host.provisional_limit).per_group)


def add_group(host, pool="context", *, sandboxed=True, **kind):
    group = ask_for_group(host, pool, **kind)
    groups.start(group, ProcessRef(0, 0))
    groups.activate(group, {"worker": ProcessRef(0, 0)}, sandboxed=sandboxed, sandbox_note="")
    _keep_answering(group)
    return Group.objects.select_related("host").get(pk=group.pk)


def add_class(name, *, isolation="context", routes=("default",), owner="admin", **fields):
    workload_class = WorkloadClass.objects.create(
        name=name,
        owner=User.objects.get(username=owner),
        isolation=IsolationPolicy.objects.get(name=isolation),
        profile=Profile.objects.get(name="default"),
        **fields,
    )
    for position, route in enumerate(Route.objects.get(name=route) for route in routes):
        ClassRoute.objects.create(workload_class=workload_class, region=route.region, route=route, position=position)
    profile_approvals.approve_default(workload_class.owner, workload_class)
    return workload_class


def add_user(name, *roles, submits_to=()):
    user = User.objects.create_user(name)
    for role in roles:
        Grant.objects.create(user=user, role=role)
    for workload_class in WorkloadClass.objects.filter(name__in=submits_to):
        Grant.objects.create(user=user, role="submitter", workload_class=workload_class)
    return user


def submit(workload_class="default", *, user=None, key="", **fields):
    source = {} if {"html", "url"} & fields.keys() else {"url": PAGE}
    user = user or User.objects.get(username="admin")
    job = admission.submit(user, Upload({"class": workload_class, **source, **fields}), idempotency_key=key)
    job.refresh_from_db()
    return job


def claim_all(group, claim=claims.claim_job):
    return list(iter(partial(claim, group), None))


def waits_for(job):
    job.refresh_from_db()
    return wait_reasons.get_wait_reasons([job]).get(job.pk)


def finish(claim, **outcome):
    """Finish an attempt as a worker does, and return the refreshed job."""
    outcome = AttemptOutcome(**outcome)
    assert attempt_finish.finish(claim, outcome, artifact_storage.save_files(claim.lease.attempt, outcome))
    claim.lease.job.refresh_from_db()
    return claim.lease.job


class Api(Client):
    """Calls /api/v1/ as a user, in this process. Requests that wait for a job need a running system."""

    def __init__(self, user):
        super().__init__(headers={"Authorization": f"Bearer {tokens.issue(user, user)[1]}"})

    def call(self, method, path, body=None, **headers):
        data = "" if body is None else self._encode_json(body, "application/json")
        return self.generic(method, f"/api/v1/{path}", data, "application/json", headers=headers)

"""Every released version's backup must keep restoring. Each version adds a sample file, which is never replaced."""

import importlib.metadata
from pathlib import Path

import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from apps.capacity.models import Measurement
from apps.capacity.schemas import serialize_measurement
from apps.identities import secrets
from apps.identities.models import Identity
from apps.jobs.models import Artifact, Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.attempt import ReuseLimits
from apps.policies.models import IsolationPolicy
from tests.apps.configuration.backups.support import (
    add_identity,
    back_up,
    finish_job_with_artifact,
    read_stored_file,
    restore,
)
from tests.apps.notifications.support import subscribe
from tests.support.factories import evidence
from tests.support.factories.records import add_group, add_host, submit

SAMPLES = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def _keys(settings):
    settings.SECRET_KEY, settings.ENCRYPTION_KEYS = "the key of the samples", list


def test_this_version_has_left_a_sample(move_to, admin, host):
    sample = SAMPLES / f"{importlib.metadata.version('loadline-control-plane')}.backup"
    if not sample.exists():
        identity = add_identity(admin, "shop")
        evidence.approved(identity.workload_class, host)
        subscribe()
        finish_job_with_artifact(add_group(host))
        submit(identity="shop")
        SAMPLES.mkdir(exist_ok=True)
        sample.write_bytes(back_up()[0])
        pytest.fail(f"There was no {sample}. It has been written: commit it with the release.")


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.backup")), ids=lambda path: path.stem)
def test_a_released_backup_restores_and_its_queue_goes_on(move_to, sample):
    move_to("new")
    restore(sample.read_bytes(), takes_over=True)
    assert secrets.get_values(Identity.objects.get().pk) == {"password": "password of shop"}
    assert [len(read_stored_file(artifact.key)) for artifact in Artifact.objects.filter(job__trial_host=None)] == [100]
    assert Job.objects.get(state="succeeded", trial_host=None).result == {"text": "tab\t line\n nul\0 \\. 日本語"}
    Job.objects.filter(state="queued").update(start_by="3000-01-01T00:00Z")
    assert claim_job(add_group(add_host("new"))).spec.reuse is None
    assert IsolationPolicy.objects.get(name="warm").reuse_limits == ReuseLimits()
    assert [serialize_measurement(row)["recommended_limit"] for row in Measurement.objects.all()] == [6]


def test_the_upgrade_leaves_a_user_s_policy_named_warm_as_it_is(move_to):
    move_to("released")
    models = MigrationExecutor(connection).migrate([("policies", "0001_initial")]).apps
    models.get_model("policies", "IsolationPolicy").objects.create(name="warm", pool="shared")
    MigrationExecutor(connection).migrate([("policies", "0004_context_reuse")])
    assert IsolationPolicy.objects.values_list("name", "pool", "reuse").get() == ("warm", "shared", None)

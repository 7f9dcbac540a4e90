"""Secrets that hold a TOTP seed: the checks on them, and the record of used codes."""

from datetime import UTC, datetime, timedelta

import pytest

from apps.core.errors import Invalid
from apps.identities import credentials, secrets
from apps.identities.models import Identity, Secret
from apps.jobs.lifecycle import attempt_finish, attempt_progress
from apps.jobs.models import Lease
from apps.jobs.scheduling.claims import claim_job
from tests.support.factories.recordings import change, export, navigate
from tests.support.factories.records import PAGE, add_class, add_group, submit

SEED = "KRUGKIDTMVSWIIDPMYQHI2DFEA"
CODE = {"do": "fill", "selector": "#code", "totp": "otp"}
TYPES_SEED = {"do": "fill", "selector": "#code", "secret": "otp"}
YEAR_S = 365 * 24 * 3600


@pytest.fixture
def identity(admin, host):
    login = {"url": PAGE, "logged_out": "#code", "steps": [CODE]}
    identity = Identity.objects.create(name="shop", workload_class=add_class("reports", login=login))
    credentials.set_secret(admin, identity, "otp", SEED)
    credentials.set_secret(admin, identity, "password", "hunter2!")
    return identity


def test_a_code_stays_used_when_its_worker_dies_and_the_next_job_s_lease_covers_the_wait(admin, host, identity):
    submit("reports", identity="shop", steps=[CODE])
    first = claim_job(group := add_group(host))
    used = attempt_progress.claim_code(first, "otp", YEAR_S, 100)
    assert used.wait_s == 0
    attempt_finish.close_group(group, "worker_died")
    with pytest.raises(attempt_progress.LeaseLost):
        attempt_progress.claim_code(first, "otp", YEAR_S, 100)
    credentials.set_secret(admin, identity, "otp", SEED.lower())

    submit("reports", identity="shop", steps=[CODE])
    second = claim_job(add_group(host))
    waiting = attempt_progress.claim_code(second, "otp", YEAR_S, 100)
    assert (waiting.starts_at, waiting.wait_s > 0) == (used.ends_at, True)
    assert Secret.objects.get(key="otp").totp_used_until.timestamp() == used.ends_at
    extension = Lease.objects.get(pk=second.lease.pk).deadline_at - second.lease.deadline_at
    assert extension == timedelta(seconds=min(100, waiting.wait_s))


def recorded(*steps, **secrets):
    return {"url": None, "recording": export(navigate(PAGE), *steps), "secrets": secrets}


@pytest.mark.parametrize(
    ("fields", "field", "message"),
    [
        ({"steps": [CODE], "identity": None}, "identity", "needs the identity"),
        ({"steps": [CODE | {"value": "1"}]}, "steps[0]", "exactly one of `value`, `secret`, `totp`"),
        ({"steps": [CODE, CODE | {"totp": "pin"}]}, "steps[1].totp", "no secret named 'pin'"),
        ({"steps": [CODE | {"totp": "password"}]}, "steps[0].totp", "`password` is not a TOTP seed"),
        ({"steps": [TYPES_SEED]}, "steps[0].secret", "never sent to a site"),
        ({"auth": {"username": "buyer", "secret": "otp"}}, "auth.secret", "never sent to a site"),
        (recorded(change("481516", "input"), input={"totp": "pin"}), "recording.steps[1].totp", "no secret named"),
        (recorded(change("481516", "input"), input={"totp": 7}), "secrets.input.totp", "Must be text"),
        (recorded(change("481516", "input"), input=7), "secrets.input", "Must be text"),
        (recorded(change("4", "input"), input={"totp": "otp"}), "recording.steps[1]", "a code has 6 to 8"),
    ],
)
def test_a_bad_use_of_a_seed_is_refused_at_submission(identity, fields, field, message):
    with pytest.raises(Invalid, match=message) as refusal:
        submit("reports", **{"identity": "shop"} | fields)
    assert [fault.field for fault in refusal.value.faults] == [field]
    assert "hunter2" not in str(refusal.value)


def test_a_seed_that_no_login_uses_is_not_sent_if_it_is_a_url_or_has_given_a_code(admin, identity):
    def type_secret(value):
        credentials.set_secret(admin, identity, "other", value)
        return submit("reports", identity="shop", steps=[TYPES_SEED | {"secret": "other"}])

    with pytest.raises(Invalid, match="never sent to a site"):
        type_secret(f"otpauth://totp/shop?secret={SEED}")
    assert type_secret(SEED)  # it may be a password
    secrets.claim_code(identity.pk, "other", 30, datetime(2030, 1, 1, tzinfo=UTC))
    with pytest.raises(Invalid, match="never sent to a site"):
        type_secret(SEED)
    assert type_secret("hunter2!")


def test_a_secret_that_a_login_types_cannot_be_set_to_a_seed_s_url(admin):
    login = {"url": PAGE, "logged_out": "#code", "steps": [TYPES_SEED]}
    identity = Identity.objects.create(name="shop", workload_class=add_class("reports", login=login))
    with pytest.raises(Invalid, match="would send `otp` to the site"):
        credentials.set_secret(admin, identity, "otp", f"otpauth://totp/shop?secret={SEED}")
    assert not Secret.objects.exists()


def test_the_secret_that_a_login_makes_codes_from_must_be_set_to_a_seed(admin, identity):
    with pytest.raises(Invalid, match="looks like one code"):
        credentials.set_secret(admin, identity, "otp", "481516")

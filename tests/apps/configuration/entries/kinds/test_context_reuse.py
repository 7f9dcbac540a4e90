"""`reuse` on isolation policies, and the built-in policy `warm`."""

import pytest

from apps.capacity import conditions
from apps.capacity.limits import staleness
from apps.capacity.models import Measurement
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file import export
from apps.configuration.readiness import checklist
from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, Invalid
from apps.policies import audit
from apps.policies.models import IsolationPolicy, Region, WorkloadClass
from tests.apps.capacity.support import default_class, in_force
from tests.apps.configuration.support import apply, faults, get_entry, refusal, save
from tests.support.factories.evidence import approved
from tests.support.factories.records import Api, add_class, add_user

KEY = "isolation_policies"
DEFAULTS = {"max_jobs": 200, "max_age_s": 600, "max_memory_mb": 256}


def test_warm_exists_from_the_start_and_is_not_the_default(admin):
    assert (get_entry(KEY, "warm")["boundary"], get_entry(KEY, "warm")["reuse"]) == ("context", DEFAULTS)
    assert save(admin, "classes", "new").isolation.reuse is None
    assert "default policy never reuses" in refusal(Invalid, admin, KEY, "context", True, reuse=True)
    with pytest.raises(Conflict, match="built in"):
        ENTRY_KINDS[KEY].delete(admin, IsolationPolicy.objects.get(name="warm"))


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("true", DEFAULTS),
        ("{}", DEFAULTS),
        ("{max_jobs: 5, max_age_s: null}", DEFAULTS | {"max_jobs": 5}),
        ("false", None),
        ("null", None),
    ],
)
def test_each_form_of_reuse_is_stored_and_survives_an_export(admin, given, stored):
    apply(admin, f"isolation_policies: [{{name: it, reuse: {given}}}]")
    assert get_entry(KEY, "it")["reuse"] == stored
    assert not any(change.changed for change in apply(admin, export.to_yaml(export.get_policy(admin))))


def test_a_limit_that_is_left_out_keeps_its_value_and_null_resets_it(admin):
    save(admin, KEY, "it", reuse={"max_jobs": 5, "max_age_s": 6})
    for unchanged in ({"pool": "p"}, {"reuse": True}, {"reuse": {}}, {"boundary": "context"}):
        assert save(admin, KEY, "it", **unchanged).reuse == DEFAULTS | {"max_jobs": 5, "max_age_s": 6}
    assert save(admin, KEY, "it", reuse={"max_jobs": None}).reuse == DEFAULTS | {"max_age_s": 6}
    assert save(admin, KEY, "it", reuse=False).reuse is None


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ("reuse: {max_jobs: 0}", "reuse.max_jobs: Must be at least 1."),
        ("reuse: {max_jobs: true}", "reuse.max_jobs: Must be a whole number."),
        ("reuse: {max_age_s: 86401}", "reuse.max_age_s: Must be at most 86400."),
        ("reuse: {max_job: 5}", "reuse.max_job: Unknown field. Did you mean `max_jobs`?"),
        ("reuse: 200", "reuse: Must be true, false or an object"),
        ("reuse: true, boundary: instance", "reuse: Reuse needs the `context` boundary."),
        ("reuse: {}, boundary: host", "reuse: Reuse needs the `context` boundary."),
    ],
)
def test_a_bad_reuse_is_refused_with_its_path(admin, fields, fault):
    [message] = faults(admin, f"isolation_policies: [{{name: it, {fields}}}]")
    assert f"isolation_policies[0].{fault}" in message


def test_moving_a_class_to_reuse_needs_an_admin_s_confirmation(admin):
    owner = add_user("owner")
    add_class("shop", owner="owner")
    assert "Only an admin" in refusal(Forbidden, owner, "classes", "shop", True, isolation="warm")
    [message] = faults(admin, "classes: [{name: shop, isolation: warm}]", ConfirmationRequired)
    assert "The class shop would reuse browser contexts between jobs." in message
    api = Api(admin)
    assert api.call("PATCH", "classes/shop", {"isolation": "warm"}).status_code == 409
    assert api.call("PATCH", "classes/shop?confirm=true", {"isolation": "warm"}).status_code == 200

    message = refusal(ConfirmationRequired, admin, "classes", "default", isolation="warm")
    assert "would reuse browser contexts" in message and "share browsers with: shop" in message
    save(admin, KEY, "own", pool="own")
    assert save(admin, "classes", "shop", isolation="own").isolation.reuse is None


def test_adding_reuse_to_a_policy_needs_confirmation_and_changing_or_removing_it_does_not(admin):
    save(admin, KEY, "it")
    api, path = Api(admin), "isolation-policies/it"
    assert api.call("PATCH", path, {"reuse": True}).status_code == 409
    assert api.call("PATCH", f"{path}?confirm=true", {"reuse": True}).json()["reuse"] == DEFAULTS
    assert api.call("PATCH", path, {"reuse": {"max_jobs": 500}}).json()["reuse"]["max_jobs"] == 500
    assert api.call("PATCH", path, {"boundary": "instance"}).status_code == 400
    assert api.call("PATCH", path, {"reuse": None}).json()["reuse"] is None


@pytest.mark.parametrize("boundary", ["context", "instance"])
def test_a_file_that_defines_its_own_warm_gets_no_reuse(admin, boundary):
    text = f"isolation_policies: [{{name: warm, boundary: {boundary}}}]\nclasses: [{{name: shop, isolation: warm}}]"
    assert "replaces the built-in policy" in apply(admin, text)[0].notes[0]
    policy = WorkloadClass.objects.get(name="shop").isolation
    assert (policy.boundary, policy.reuse) == (boundary, None)
    assert not any(change.changed or change.notes for change in apply(admin, text))

    save(admin, KEY, "warm", boundary="host")
    save(admin, "classes", "shop", isolation="host")
    ENTRY_KINDS[KEY].delete(admin, policy)
    assert not IsolationPolicy.objects.filter(name="warm").exists()


def test_warm_keeps_its_reuse_when_it_is_edited(admin):
    assert save(admin, KEY, "warm", require_sandbox=True).reuse == DEFAULTS
    add_class("shop", isolation="warm")
    assert save(admin, KEY, "warm", boundary="context").reuse == DEFAULTS


def test_reuse_makes_evidence_stale_even_in_the_same_pool_and_the_limit_stays(admin, host):
    approved(default_class(), host, limit=8)
    save(admin, KEY, "reusing", pool="context", reuse=True)
    save(admin, "classes", "default", True, isolation="reusing")
    assert [change.cause for change in conditions.find_changes(Measurement.objects.get())] == ["isolation"]
    staleness.update_staleness()
    assert (in_force(host).per_host, in_force(host).basis) == (8, "stale")
    save(admin, KEY, "reusing", reuse=None)
    assert conditions.find_changes(Measurement.objects.get()) == []


def test_a_policy_without_reuse_has_the_digest_that_stored_measurements_hold(admin):
    current = conditions.get_current_conditions(default_class(), Region.objects.get())
    assert current["isolation"]["digest"] == audit.fingerprint("isolation of default", ["context", "context", False])


def test_readiness_says_that_a_class_reuses_contexts(admin, host):
    save(admin, "classes", "shop", isolation="warm")
    [item] = [item for item in checklist.build_checklist().items if item.key == "boundary"]
    assert any("reuse a context and its cache" in finding.message for finding in item.findings)

"""Tests of the readiness checklist."""

import json
from datetime import timedelta

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext

from apps.capacity import conditions
from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.readiness import checklist, policy_checks
from apps.configuration.readiness.findings import IN_USE_JOBS
from apps.core.db import clock
from apps.core.errors import Conflict, Forbidden
from apps.core.events import event_log
from apps.fleet.models import Breach, Host
from apps.jobspec.work import Work
from apps.policies import profile_approvals
from apps.policies.models import Release
from apps.rollouts.promotion import services as promotion_services
from tests.support.commands import command
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, begun, measured, requested
from tests.support.factories.records import PAGE, add_host, add_user, submit
from tests.support.factories.rollouts import candidate, evidenced

JOB = {"url": PAGE, "wait_for": "#total"}
CLICK, EXPECT = {"do": "click", "selector": "#buy"}, {"do": "expect", "text": "Thanks"}
SEEN = {"type": "waitForElement", "selectors": [["text/Thanks"]]}


def save(admin, key="classes", name="shop", **fields):
    return save_entry(key, admin, {"name": name, **fields}, confirmed=True)


def ready_class(admin, host, name="shop"):
    save(admin, "users", "admin", email="admin@site.example")
    row = save(admin, name=name, isolation="instance", representative=JOB)
    approved(row, host)
    return row


@pytest.fixture
def shop(admin, host):
    return ready_class(admin, host)


def item(key):
    return next(entry for entry in checklist.build_checklist().items if entry.key == key)


def summary():
    result = checklist.build_checklist()
    return result.done, len(result.items), str(result.next_step or "")


def unmet():
    """Return the message and first fix of each unmet finding about a class, by the item's key."""
    return {
        entry.key: f"{finding.message} {finding.fixes[0].what if finding.fixes else finding.status}"
        for entry in checklist.build_checklist().items
        for finding in entry.findings
        if finding.status != "done" and finding.workload_class
    }


def assert_only(key, *parts):
    messages = unmet()
    assert messages.keys() == {key}, messages
    assert all(part in messages[key] for part in parts), messages[key]


def test_a_new_system_begins_with_its_representative_job(host):
    assert unmet().keys() == {"representative", "completion", "boundary", "owner", "capacity"}
    assert summary()[::2] == (4, "Set a representative job (class default)")
    assert [item(key).status for key in ("completion", "capacity")] == ["waiting", "waiting"]


def test_without_a_host_it_says_how_to_start_one(admin):
    assert item("capacity").findings[0].fixes[0].how == "loadline worker --host NAME --region local"
    assert item("rollback").status == "waiting"


@pytest.mark.parametrize(
    ("fields", "key", "said"),
    [
        ({"queue": {"max_age_s": 3 * 86_400}}, "queue", "may wait 3 days"),
        ({"queue": {"max_jobs": 5000, "max_age_s": 60}}, "queue", "at the measured 12 jobs/s only 720 start"),
        ({"attempts": 6}, "retries", "6 times the load"),
        ({"retry": {"backoff_s": 0}}, "retries", "at once"),
        ({"retry": {"max_age_s": 2 * 86_400}}, "retries", "2 days after"),
        ({"representative": {"url": PAGE}}, "completion", "only loads the page"),
        ({"representative": JOB | {"steps": [CLICK]}, "safe_to_rehearse": True}, "completion", "last action"),
        ({"representative": JOB | {"steps": [CLICK, EXPECT]}}, "representative", "safe to rehearse"),
        ({"representative": JOB | {"url": "http://10.0.0.1/secret"}}, "representative", "route default does not allow"),
    ],
)
def test_one_fault_opens_one_item(admin, shop, fields, key, said):
    assert unmet() == {}
    save(admin, **fields)
    assert_only(key, said)
    assert "secret" not in json.dumps(checklist.to_dict(checklist.build_checklist()))


@pytest.mark.parametrize(
    ("job", "has_one"),
    [
        ({"wait_for": {"text": "Total"}}, True),
        ({"wait_for": {"script": "window.done"}}, True),
        ({"recording": {"steps": [SEEN, {"type": "keyDown", "key": "Enter"}]}}, False),
        ({"recording": {"steps": [{"type": "navigate", "url": PAGE}, SEEN]}}, True),
        ({"wait_for": {"ms": 500}}, False),
        ({"wait_for": "body"}, False),
        ({"wait_for": {"selector": ".spinner", "state": "hidden"}}, False),
        ({"wait_for": {"text": "Loading", "state": "detached"}}, False),
        ({"steps": [CLICK, {"do": "expect", "selector": ".error", "count": 0}]}, False),
        ({"steps": [CLICK, EXPECT, {"do": "expect", "selector": ".error", "count": 0}]}, True),
        ({"url": "https://site.example/cart", "wait_for": {"url": "/cart"}}, False),
        ({"url": "https://site.example/cart", "steps": [CLICK, {"do": "expect", "url": "/paid"}]}, True),
        ({"recording": {"steps": [SEEN | {"visible": False}]}}, False),
        ({"recording": {"steps": [SEEN | {"operator": "<=", "count": 3}]}}, False),
        ({"recording": {"steps": [SEEN | {"operator": "==", "count": 0}]}}, False),
        ({"wait_until": "networkidle"}, False),
        ({"wait_for": "#a", "steps": [{"do": "screenshot"}]}, True),
        ({"steps": [EXPECT, CLICK]}, False),
        ({"steps": [{"do": "extract", "selector": "td", "as": "a", "optional": True}]}, False),
        ({"steps": [CLICK | {"optional": True}, EXPECT]}, True),
        ({"steps": [EXPECT, CLICK | {"optional": True}]}, False),
        ({"steps": [CLICK, EXPECT, {"do": "screenshot"}]}, True),
        ({"steps": [CLICK, {"do": "wait_for", "ms": 9}]}, False),
        ({"steps": [{"do": "extract", "selector": "td", "as": "a"}]}, True),
        ({"steps": [{"do": "extract", "selector": "td", "as": "a", "all": True}]}, False),
        ({"steps": [CLICK, {"do": "download", "selector": "a"}]}, True),
    ],
)
def test_what_counts_as_a_completion_condition(job, has_one):
    assert policy_checks.has_completion_condition(Work.model_validate(job)) == has_one


@pytest.mark.parametrize(("path", "named"), [("allow", "other.example"), ("deny", "site.example")])
def test_the_fix_for_a_refused_address_is_the_list_that_refuses_it(admin, shop, path, named):
    save(admin, "routes", "default", **{"deny": ["third.example"], path: [named]})
    assert item("representative").findings[0].fixes[0].initial == {"field": path}


def test_an_owner_can_be_reached(admin, shop):
    add_user("kim")
    save(admin, owner="kim")
    assert_only("owner", "no e-mail address")
    User.objects.filter(username="kim").update(is_active=False)
    assert_only("owner", "is disabled", "Choose another owner")


def test_the_default_boundary_counts_once_someone_chooses_it(admin, host):
    shop, other = save(admin), save(admin, name="other", isolation="instance")
    with pytest.raises(Conflict):
        policy_checks.keep_boundary(admin, other)
    with pytest.raises(Forbidden):
        policy_checks.keep_boundary(add_user("approver", "approver"), shop)
    save(admin, name="other", isolation="context")
    assert [finding.status for finding in item("boundary").findings] == ["done", "to_do"]
    assert "share a browser with those of other" in unmet()["boundary"]
    policy_checks.keep_boundary(admin, shop)
    assert item("boundary").status == "done"
    ENTRY_KINDS["classes"].delete(admin, shop)
    save(admin)
    assert item("boundary").status == "to_do"
    save(admin, name="told", isolation="context")
    assert [finding.status for finding in item("boundary").findings] == ["done", "to_do", "done"]


def test_capacity_leads_from_a_measurement_to_its_approval_and_opens_again(admin, shop, host):
    shop = save(admin, representative=JOB | {"wait_for": "#other"})
    staleness.update_staleness()
    assert_only("capacity", "is stale: the representative job has changed", "Measure again")
    measurement = measured(shop, host)
    assert_only("capacity", "recommends 6", "Request the limit")
    request = requested(measurement)
    assert_only("capacity", "Decide on the limit")
    limit_services.approve(admin, request)
    assert unmet() == {}
    begun(shop, larger := add_host("larger", limit=8))
    assert_only("capacity", "provisional limit on 156.0.1, on hosts with 4 CPUs", "under way")
    Host.objects.filter(pk=larger.pk).update(heartbeat_at=Now() - timedelta(hours=2))
    assert (unmet(), conditions.get_hosts_in_use(shop, host.region)) == ({}, [host])


def test_a_limit_needs_its_margin(shop, host):
    breach = Breach.objects.create(host=host, workload_class=shop, action="reduce")
    assert_only("capacity", "lost now on one")
    breach.delete()
    Host.objects.update(emergency_memory=0.75)
    assert_only("capacity", "too near the emergency threshold of 75%")


def test_a_rollback_needs_a_host_and_a_profile_on_the_earlier_release(admin, shop, host):
    before, release = Release.objects.default(), candidate("157.0.1", host)
    evidenced(release, shop, host)
    promotion_services.promote(admin, release, shop)
    assert "returns it to 156.0.1" in item("rollback").findings[0].message
    assert unmet() == {}
    host.releases.remove(before)
    assert_only("rollback", "no ready host holds that")
    host.releases.add(before)
    profile_approvals.revoke(admin, shop.approvals.get(release=before))
    assert_only("rollback", "profile is not approved")
    profile_approvals.revoke(admin, shop.approvals.get(release=release))
    assert "is not approved on the release 157.0.1" in unmet()["representative"]


def test_the_system_is_ready_once_someone_gets_every_classs_alerts(admin, shop):
    assert item("backup").status == "to_do"
    event_log.record("system.backed_up", "loadline", as_of=clock.now(), key_source="passphrase", key_fingerprints=[])
    assert summary() == (10, 11, "Add a subscription")
    save(admin, "subscriptions", "ops", events=["job.failed"], webhook=PAGE)
    assert summary() == (10, 11, "Review the subscriptions")
    save(admin, "subscriptions", "ops", events=["alert.*"])
    assert summary() == (11, 11, "")
    assert checklist.build_checklist().is_ready
    save(admin, "subscriptions", "ops", enabled=False)
    assert not checklist.build_checklist().is_ready


def test_the_built_in_class_is_judged_once_it_is_used(shop):
    assert "default is left out" in checklist.build_checklist().left_out
    for _ in range(IN_USE_JOBS):
        submit()
    assert checklist.build_checklist().left_out == ""
    assert "bundled sample page" in unmet()["representative"]


def test_the_command_prints_what_is_left_and_keeps_a_boundary(host):
    output = command("readiness")
    assert "Keep the default: loadline readiness --keep-boundary default" in output
    assert "Next: Set a representative job (class default)" in output
    result = json.loads(command("readiness", "--keep-boundary", "default", "--json"))
    assert (result["ready"], result["done"], result["next_step"]["item"]) == (False, 5, "representative")


def test_queries_do_not_grow_with_the_system(admin, shop):
    def count():
        with CaptureQueriesContext(connection) as captured:
            checklist.build_checklist()
        return len(captured)

    few = count()
    requested(measured(ready_class(admin, other := add_host("two", limit=8), "second"), other))
    assert count() == few <= 19

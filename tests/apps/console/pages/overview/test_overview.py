"""The overview page."""

from datetime import timedelta

from django.contrib.auth.models import User
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext

from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.console.pages.overview.views import MAX_ITEMS
from apps.incidents.metrics import histograms
from apps.incidents.models import Reading
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.apps.console.incident_records import add_alert, add_incident
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.factories.evidence import approved, measured, requested
from tests.support.factories.records import add_class, add_group, add_host, add_user, claim_all, submit


def overview(user):
    return page_text(ConsoleClient(user).get("/admin/"))


def test_a_healthy_new_system_points_to_the_checklist_until_a_limit_is_approved(admin, host):
    add_group(host)
    shown = overview(admin)
    assert "Healthy 1 host available, with no alert and no incident. Nothing waits for you." in shown
    assert "Open the checklist" in shown
    approved(add_class("shop"), host)
    assert "Open the checklist" not in overview(admin)


def test_a_class_shows_its_load_its_figures_and_why_its_jobs_wait(admin, host):
    for _ in range(7):
        submit()
    claim_all(add_group(host))
    Job.objects.update(queued_at=Now() - timedelta(minutes=10), due_at=Now() - timedelta(minutes=10))
    counts = {"completed:succeeded": 30, "completed:failed": 2, "refused:queue_full": 5}
    # Ahead of the clock, so that no idle time is averaged in however slowly this runs.
    at, phases = Now() + timedelta(hours=1), {"total": {histograms.get_bucket(1500): 30}}
    Reading.objects.create(scope="class", subject="default", at=at, span_s=5, counts=counts, phases=phases)
    shown = overview(admin)
    assert "1 of 1 hosts available 4 running 3 queued 6 jobs/s" in shown
    assert "default 2 failed or expired 5 refused 4 of 4 Provisional 3 oldest 10 min 6 jobs/s 1.5 s" in shown
    assert "100% of the wait is for a slot; more hosts would help" in shown
    assert "loadline measure default" in shown

    WorkloadClass.objects.update(objective_p95_s=2, representative={"html": "<p>"})
    request = requested(measured(WorkloadClass.objects.get(name="default"), host))
    shown = overview(admin)
    assert f"more hosts would help. Measured: {request} waits for approval." in shown
    assert "1.5 s objective 2 s" in shown
    WorkloadClass.objects.update(objective_p95_s=1)
    assert "1.5 s over its 1 s objective" in overview(admin)


def test_nobody_is_asked_to_decide_on_stale_evidence(admin, host):
    shop = add_class("shop")
    old = requested(measured(shop, host))
    staleness.update_staleness()
    assert f"Decide {old}:" in overview(admin)
    shop.representative = {"html": "Another"}
    shop.save()
    new = requested(measured(shop, host))
    staleness.update_staleness()
    assert [f"Decide {request}:" in overview(admin) for request in (old, new)] == [False, True]


def test_nobody_is_asked_to_decide_on_an_overtaken_request(admin, host):
    request = requested(measured(shop := add_class("shop"), host))
    assert f"Decide {request}:" in overview(admin)
    limit_services.lower_limits(admin, shop, per_host=2)
    assert f"Decide {request}:" not in overview(admin)


def test_each_person_is_asked_only_for_what_they_can_decide(admin, host):
    add_group(host)
    for role in ("viewer", "operator", "approver"):
        add_user(role, role)
    owner = add_user("owner")
    shop = add_class("shop", owner="owner")
    requested(measured(shop, host), by=owner)
    add_incident(add_host("held"), state="held")
    add_incident(add_host("mended"), state="verified").affected.add(shop)
    add_alert(shop)

    def asked(name):
        shown = overview(User.objects.get(username=name))
        assert "Needs attention 2 incidents open; 1 alert open." in shown
        assert "Alert Queue age keeps growing: class shop" in shown
        return [text for text in ("Review Short", "Authorise Short", "Decide Request") if text in shown]

    assert asked("viewer") == []
    assert asked("owner") == ["Authorise Short"]
    assert asked("approver") == ["Authorise Short", "Decide Request"]
    assert asked("operator") == ["Review Short", "Authorise Short"]


def test_much_trouble_takes_no_more_room_and_no_more_queries(admin, host):
    approver, group = ConsoleClient(add_user("approver", "approver")), add_group(host)

    def grow(number):
        workload_class = add_class(f"class-{number}")
        requested(measured(workload_class, host))
        add_incident(add_host(f"host-{number}"))
        add_alert(workload_class)

    def look():
        with CaptureQueriesContext(connection) as captured:
            return page_text(approver.get("/admin/")), len(captured)

    submit()
    claim_job(group)
    grow(0)
    _, few = look()
    for number in range(MAX_ITEMS):
        grow(number + 1)
    shown, many = look()
    assert many == few <= 27
    assert (shown.count("Decide Request"), "6 things wait for you" in shown) == (MAX_ITEMS, True)
    assert "And 7 more." in shown

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.capacity.evidence import Miss
from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import LimitRequest, Measurement
from apps.console.components import cells
from apps.fleet import limits_in_force, memory_margins
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Host, Limit
from apps.jobs.scheduling import claims
from apps.jobs.trials import reservations
from apps.jobs.trials import services as trials
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text
from tests.support.commands import command
from tests.support.factories.evidence import approved, begun, evidence, measured, measured_together, requested, step
from tests.support.factories.records import PAGE, add_class, add_group, add_host, add_user, submit

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def shop(host):
    return add_class("shop", representative={"url": f"{PAGE}/private-words"}, objective_p95_s=2)


def assert_shows(response, *facts):
    shown = page_text(response)
    assert [fact for fact in facts if fact not in shown] == [], shown


def test_nothing_starts_under_notices_that_the_person_has_not_seen(console, shop):
    page = console.open(shop, "measure")
    assert_shows(page, "The host one will take no other work for about 10 minutes", "refused with 503")
    again = console.send(page, length="quick")
    assert_shows(again, "Nothing has started yet", "no other work for 2 minutes at most")
    assert not Measurement.objects.exists()

    started = console.send(again)
    measurement = Measurement.objects.get(quick=True, workload_class=shop)
    assert started.url == cells.object_url(measurement)
    assert_shows(console.get(started.url), "Waiting for the host", "No step has finished")


def test_the_form_says_why_a_class_cannot_be_measured(console, shop, host):
    assert_shows(console.open(add_class("bare"), "measure"), "no `representative` job")
    other = add_class("other", representative={"url": PAGE})
    assert_shows(console.fill(shop, "measure", together_with=["other"]), "Measure it alone first")
    page = console.open(shop, "measure")
    begun(other, host)
    assert "is reserved for a measurement of other" in field_errors(console.send(page, host="one"))["host"]
    assert field_errors(console.send(page, host="\0", length="long")).keys() == {"host", "length"}


def test_a_running_measurement_shows_its_steps_so_far_and_can_be_cancelled(console, shop, host):
    measurement = begun(shop, host)
    so_far = measurement.evidence
    so_far.steps = [step(1, 2), step(4, 0, missed=Miss.SUCCESS_RATE, failures={"network": 9})]
    measurement_services.save_progress(measurement, so_far, "Running 2 at once.")
    page = console.open(measurement)
    assert_shows(page, "Running 2 at once.", "9 network", "Failed: missed the objective for success", "Failing step: 4")
    assert "Request this limit" not in page.text
    after = console.post(cells.object_url(measurement, "cancel"), form_values(page), follow=True)
    assert_shows(after, "Cancelled: it recommends nothing admin cancelled it.")


def test_the_page_and_the_html_file_hold_the_whole_report(console, shop, host):
    measurement = measured(shop, host, bottleneck="site", quick=True)
    viewer = ConsoleClient(add_user("viewer", "viewer"))
    file = viewer.open(measurement, "html")
    for page in (viewer.open(measurement), file):
        assert_shows(
            page,
            "Limit per host 6 Limit per group 6 Ceiling for the whole fleet 6",
            "Suggested timeout of a job 5 s",
            "It is 33% below the step of 9",
            "Cause The site More hosts do not help",
            "Recommended limit: 6",
            "The idle period was 2 s.",
            "6 9.60 jobs/s 144 144 144 0",
            "1 4 3 Released 40 38 52 60 68",
            "Launch of a browser 1.4 s",
            "Layout of 3 per group",
            "Step of 6 500 475 650 750 850",
            f"Host shape {host.shape}",
        )
        assert "private-words" not in page.text
    assert file["Content-Disposition"] == f'attachment; filename="measurement-{measurement.pk}.html"'
    assert not re.search(r"<script|<link|src=|href=|url\(", file.text)
    assert viewer.open(measurement, "json").json()["recommended_limit"] == 6


def test_the_page_the_html_file_and_the_terminal_show_the_same_outcome_and_steps(console, shop, host, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    measurement = measured(shop, host, bottleneck="site")
    pages = [page_text(console.open(measurement)), page_text(console.open(measurement, "html"))]
    for text in (*pages, " ".join(command("measurement", "show", measurement.pk).split())):
        assert "6 per host, 6 per group, 6 in the whole fleet, for 12.00 jobs/s" in text
        assert "12.00 0.47 s 0.65 s — 20%" in text
        assert "MB Recommended 9" in text


def test_an_inconclusive_measurement_recommends_nothing(console, shop, host):
    measurement = begun(shop, host)
    measurement_services.conclude(measurement, evidence(begun=measurement.evidence), "It was too noisy.")
    for page in (console.open(measurement), console.open(measurement, "html")):
        assert_shows(page, "Inconclusive: it recommends nothing It was too noisy.")
        assert "Recommend" not in page.text
    assert_shows(console.open(measurement, "request"), "recommends no limit")


def test_classes_confirmed_together_each_have_a_row(console, shop, host):
    classes = [shop, add_class("other", weight=3)]
    for workload_class in classes:
        measured(workload_class, host)
    together = measured_together(classes, host)
    for page in (console.open(together), console.open(together, "html")):
        assert_shows(page, "shop 25% 6", "other 75% 6")


def test_a_request_is_prefilled_and_refused_above_its_evidence(console, shop, host):
    page = console.open(measured(shop, host), "request")
    assert form_values(page).items() >= {"per_host": "6", "per_group": "6", "emergency_memory": "0.1"}.items()
    assert field_errors(console.send(page, per_host=7)) == {"per_host": "The evidence supports 6 per host at most."}
    assert field_errors(console.send(page, emergency_memory="nan", per_group="")).keys() == {
        "emergency_memory",
        "per_group",
    }
    assert not LimitRequest.objects.exists()


def test_a_second_person_sees_the_evidence_and_both_limits_and_approves(console, shop, host):
    approver = ConsoleClient(add_user("second", "approver"))
    console.fill(measured(shop, host), "request", on_margin_lost="drain")
    request = LimitRequest.objects.get()
    assert_shows(console.open(request), "You cannot approve this admin asked for this, so another approver decides")
    assert_shows(approver.get("/admin/"), f"Decide Request {request.pk}: shop, 4 → 6 per host")
    assert_shows(
        approver.open(request),
        "Old limit Provisional New limit Limit per host 4 6",
        "Drain the host",
        "Throughput against concurrency",
    )
    approver.fill(request, "approve", comment="Looks right.")
    assert_shows(console.open(request), "State Approved", "Comment Looks right.", "in force", "Limit per host 4 6")
    assert "Own approval" not in console.open(request).text
    assert_shows(console.open(shop), "6 per host, 6 per group Approved")
    assert approver.open(request, "reject").status_code == 409


def test_a_waiting_request_is_set_against_the_limit_of_today(console, shop, host):
    request = requested(measured(shop, host))
    console.fill(shop, "lower", per_host=2)
    assert_shows(console.open(request), "Limit per host 2 6")


def test_a_sole_approvers_approval_is_shown_as_their_own(console, shop, host):
    request = requested(measured(shop, host))
    page = console.open(request, "approve")
    assert_shows(page, "recorded as your own approval")
    console.send(page)
    for target in (request, LimitRequest, Limit, Limit.objects.get()):
        assert_shows(console.open(target), "admin Own approval")


def test_a_rejection_needs_a_comment_and_peoples_text_stays_text(console, shop, host):
    measurement = measured(shop, host)
    request = requested(measurement, reason=MARKUP)
    assert field_errors(console.fill(request, "reject")) == {"comment": "Say why, for the requester."}
    console.fill(request, "reject", comment=MARKUP)
    Host.objects.update(os_image=MARKUP, network_class=MARKUP)
    noisy = measured(shop, Host.objects.get(), inconclusive=MARKUP)
    for page in (console.open(request), console.open(noisy), console.open(noisy, "html"), console.open(Host)):
        assert MARKUP not in page.text
        assert MARKUP in page_text(page)


def test_stale_evidence_says_what_changed_and_supports_no_approval(console, shop, host):
    first = approved(shop, host, terms={"per_host": 5})
    request = requested(first.measurement)
    form = console.open(request, "approve")
    shop.representative = {"url": PAGE}
    shop.save()
    staleness.update_staleness()
    changed = "The representative job has been edited."
    for page in (*map(console.open, (shop, first.limit, first.measurement, request)), console.send(form)):
        assert_shows(page, changed)
    assert_shows(console.open(first.measurement, "html"), changed)
    assert_shows(console.get("/admin/"), "The limit of shop is stale", "shop 0 of 5 Stale")
    assert cells.object_url(request, "approve") not in console.open(request).text


def test_lowering_takes_effect_at_once_and_never_raises(console, shop, host):
    limit = approved(shop, host).limit
    assert_shows(console.fill(shop, "lower", per_host=9), "Raising one takes a measurement")
    assert "per_host" in field_errors(console.fill(shop, "lower", per_host=0))
    after = console.get(console.fill(shop, "lower", per_host=2).url)
    assert_shows(after, "2 per host, 2 per group Approved", "per host 6 → 2")
    assert_shows(console.open(limit), "lowered since it was approved")


def test_a_host_shows_each_class_against_its_own_limit(console, shop, host):
    approved(shop, host, terms={"emergency_memory": 0.2})
    group = add_group(host)
    for name in ("shop", "shop", "default"):
        submit(name)
        assert claims.claim_job(group)
    assert_shows(console.open(Host), "shop 2 of 6 Approved default 1 of 4 Provisional", host.shape)
    assert_shows(console.open(host), "default 1 of 4 Provisional", "shop 2 of 6 Approved", f"Shape {host.shape}")

    Host.objects.update(memory_available_bytes=host.memory_bytes * 15 // 100)
    host.refresh_from_db()
    memory_margins.update_breaches(host, [shop], limits_in_force.load(host.region_id))
    assert_shows(console.open(Host), "Ready Margin lost shop 2 of 0 Approved")
    assert_shows(console.open(host), "The class shop has lost its margin here", "Reduce admission")


def test_a_host_of_another_shape_is_provisional_on_the_classes_page(console, shop, host):
    approved(shop, host)
    add_host("small", limit=2)
    assert_shows(console.open(shop), f"6 per group Approved {host.shape} one", "2 per host, 2 per group Provisional")


def test_a_reserved_host_and_its_trial_jobs_lead_to_the_measurement(console, shop, host):
    measurement = begun(shop, host)
    assert_shows(console.open(Host), "Ready Finishing its work")
    reservations.hold_when_idle(measurement.reservation, 60)
    reservations.set_trial_limits(measurement.reservation, measurement.release, {shop.pk: EffectiveLimit(9, 3, 9)})
    assert_shows(console.open(Host), "Ready Reserved shop 0 of 9 Trial local")
    turn = trials.TrialJobSpec(timezone.now(), 10, 10, None)
    [job] = trials.submit_reserved(measurement.reservation, trials.build_workload(shop), [turn])
    for page in (console.open(host), console.open(job)):
        assert_shows(page, "for a measurement of shop")
        assert cells.object_url(measurement) in page.text


def test_pages_keep_their_budgets_of_queries(console, shop, host):
    for limit in range(2, 8):
        first = approved(shop, host, limit=limit + 1, terms={"per_host": limit})
        request = requested(first.measurement)
    for row, most in ((first.measurement, 18), (request, 24), (first.limit, 15), (shop, 36), (host, 14)):
        with CaptureQueriesContext(connection) as captured:
            assert console.open(row).status_code == 200
        assert len(captured) <= most, row


def test_a_requests_charts_mark_the_old_limit_and_the_new(console, host):
    page = console.open(requested(measured(add_class("marked"), host), per_host=5))
    assert_shows(page, "Old limit: 4 New limit: 5 Recommended limit: 6 Failing step: 9", "Old New Recommended Fails")


def test_marks_at_one_place_share_a_label(console, host):
    page = console.open(requested(measured(add_class("marked"), host, limit=4)))
    assert_shows(page, "Old, recommended Fails")


def test_a_measurement_leads_to_its_pending_request_until_that_is_overtaken(console, shop, host):
    measurement = approved(shop, host, terms={"per_host": 4}).measurement
    request = requested(measurement)
    shown = console.open(measurement).text
    assert (f"See request {request.pk}" in shown, "Request this limit" in shown) == (True, False)
    limit_services.lower_limits(shop.owner, shop, per_host=2)
    assert "Request this limit" in console.open(measurement).text

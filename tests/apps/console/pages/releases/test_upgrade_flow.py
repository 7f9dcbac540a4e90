"""Taking a release from candidate to promotion and rollback in the console."""

import html
import re

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags

from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.capacity.models import LimitRequest
from apps.console.components import cells
from apps.fleet import hosts
from apps.fleet.models import Limit
from apps.policies.models import ProfileApproval, Release
from apps.rollouts import gate_schemas
from apps.rollouts.comparison import interval_chart, verdicts
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.evidence import Figure
from apps.rollouts.models import Acceptance, Canary, Comparison, Promotion
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from tests.apps.console.pages.capacity.test_measurements_and_limits import MARKUP, assert_shows
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text
from tests.support.factories.evidence import approved, measured, requested
from tests.support.factories.records import PAGE, add_class, add_host, add_user
from tests.support.factories.rollouts import (
    PICTURE,
    blocks,
    candidate,
    compared,
    comparing,
    conclude,
    evidenced,
    place_of,
    ran,
)

SHOP = {"class": "shop"}


@pytest.fixture
def shop(host):
    return add_class("shop", representative={"url": PAGE})


@pytest.fixture
def release(host):
    return candidate("157.0.1", host)


def take_next(console, release, text):
    """Follow the primary button that the release's page shows for the class shop."""
    row = re.search('<tr data-key="shop in local">.*?</tr>', console.open(release).text)[0]
    [(url, shown)] = re.findall('<a class="ll-button primary" href="(.*?)">(.*?)</a>', row)
    assert shown.startswith(text)
    return console.get(html.unescape(url))


def test_the_next_step_leads_from_a_candidate_to_its_promotion_and_back(console, shop, host, release):
    before = place_of(shop).get_active_release()
    approved(shop, host, limit=5)
    assert_shows(console.get("/admin/"), "Release “157.0.1” is waiting")
    form = take_next(console, release, "Compare")
    assert_shows(form, "157.0.1 against 156.0.1, on the host one", "will take no other work for up to 10 minutes")
    again = console.send(form, length="quick")
    assert_shows(again, "Nothing is done yet", "up to 2 minutes")
    assert not Comparison.objects.exists()
    console.send(again)
    assert_shows(take_next(console, release, "Watch comparison"), "Waiting for the host")
    conclude(Comparison.objects.get(quick=True))

    form = take_next(console, release, "Measure")
    assert (form_values(form)["release"], form_values(form)["host"]) == ("157.0.1", "one")
    measured(shop, host, release=release)
    console.send(take_next(console, release, "Approve the profiles"))
    console.send(take_next(console, release, "Request the limit"))
    assert_shows(take_next(console, release, "Decide on the limit"), "For the release “157.0.1”")
    console.fill(LimitRequest.objects.get(measurement__release=release), "approve")

    console.send(take_next(console, release, "Start a canary"), slowdown=0.25)
    canary = Canary.objects.get(slowdown=0.25, workload_class=shop)
    assert_shows(console.open(shop), f"local 156.0.1 {canary} , of 157.0.1")
    assert_shows(console.get("/admin/"), "“157.0.1” is being rolled out", f"{canary} Running")
    form = take_next(console, release, "Promote")
    assert_shows(form, "moves from 156.0.1 to 157.0.1, with 6 per host", "You, admin, are recorded as the reviewer")
    record = console.get(console.send(form, reason="A fix.").url)
    assert_shows(record, "Reviewer admin", "A fix.", "passed.", "6 per host, 6 per group", "a p95 25% longer")
    assert place_of(shop).get_active_release() == release
    assert form_values(console.open(ProfileApproval, "add", workload_class="shop"))["release"] == "157.0.1"
    assert form_values(console.open(ProfileApproval, "add"))["release"] == "156.0.1"
    staleness.update_staleness()
    assert (
        "stale"
        not in (page_text(console.open(shop)).partition("History")[0] + page_text(console.get("/admin/"))).lower()
    )

    form = console.open(release, "rollback")
    assert_shows(console.open(Limit), "5 per group Not in use")
    assert_shows(form, "returns from 157.0.1 to 156.0.1, with 5 per host")
    assert_shows(console.get(console.send(form).url), "A rollback needs none")
    assert place_of(shop).get_active_release() == before
    assert_shows(console.open(release), "shop in local Rolled back", "has been rolled back since")


def test_the_page_puts_forward_the_step_that_the_commands_do(console, shop, host, release):
    def assert_both(shown):
        step = gate_schemas.serialize_gate(shop.owner, release, shop)["next_step"]
        row = re.search('<tr data-key="shop in local">.*?</tr>', console.open(release).text)[0]
        assert step["what"] == shown
        assert shown in " ".join(strip_tags(row.replace("<", " <")).split())

    compared(release, shop, "blocked")
    assert_shows(console.open(release), "of shop in local: blocked Figure Baseline", "Output — — — — — — No fault seen")
    assert_both("To ship it anyway: Measure")
    approved(shop, host, release=release)
    promotion_services.approve_profiles(shop.owner, release, shop)
    assert "To ship it anyway: Accept the regression" in page_text(console.open(release))
    compared(release, shop)
    assert_both("Start a canary")
    canaries.start(shop.owner, place_of(shop), release)
    ran(place_of(shop).get_active_release(), shop, host, 20)
    ran(release, shop, host, 10, failed=10)
    assert_both("Stop the canary")


def test_classes_with_evidence_go_ahead_and_the_others_are_named(console, shop, host, release):
    evidenced(release, shop, host)
    held = "Held: default in local. It has not been compared with 156.0.1."
    form = console.open(release, "promote")
    assert_shows(form, "shop in local moves", "stay as they are Class Why default in local It has not been compared")
    assert held in html.unescape(console.get(console.send(form).url).text)
    assert [promotion.workload_class for promotion in Promotion.objects.all()] == [shop]


def test_a_reason_for_holding_a_class_stays_text(console, shop, host, release):
    evidenced(release, shop, host)
    Comparison.objects.filter(pk=compared(release, add_class("slow"), "blocked").pk).update(progress=MARKUP)
    form = console.open(release, "promote")
    for page in (form, console.get(console.send(form).url), console.open(release)):
        assert html.escape(MARKUP) in page.text
        assert MARKUP not in page.text


def test_a_class_that_passes_only_after_the_form_was_read_is_not_promoted_unseen(console, shop, host, release):
    evidenced(release, shop, host)
    form = console.open(release, "promote")
    evidenced(release, add_class("late"), host)
    assert_shows(console.send(form), "Nothing is done yet", "late in local moves")
    assert not Promotion.objects.exists()


@pytest.mark.parametrize("view", ["canary", "evidence", "promote"])
@pytest.mark.parametrize("fault", ["blocked", "stale"])
def test_no_form_gets_past_the_gate(console, shop, host, release, view, fault):
    evidenced(release, shop, host)
    form = console.open(release, view, **SHOP)
    if fault == "blocked":
        compared(release, shop, "blocked")
    else:
        shop.representative = {"html": "Another"}
        shop.save()
    refused = console.send(form, confirmed="on", for_evidence="on")
    assert refused.status_code == 409
    assert_shows(refused, fault)
    assert not Canary.objects.exists()
    assert not Promotion.objects.exists()


def test_leaving_hosts_behind_takes_a_confirmation_and_a_standby_host_says_what_it_lacks(console, shop, host, release):
    other = add_host("two")
    evidenced(release, shop, host)
    form = console.open(release, "promote", **SHOP)
    assert_shows(form, "2 hosts serve shop in local, and 1 of its hosts holds 157.0.1")
    assert field_errors(console.send(form)).keys() == {"confirmed"}
    assert console.send(form, confirmed="on").url == cells.object_url(Promotion.objects.get())
    hosts.update_standby(other, is_missing_release=True)
    assert_shows(console.open(other), "lacks the release “157.0.1”", "active for shop", "loadline release add 157.0.1")


def test_bad_input_is_named(console, shop, host, release):
    evidenced(release, shop, host)
    form = console.open(release, "canary", **SHOP)
    for field, value in (("groups", 2), ("groups", 0), ("failure_rise", 0.9), ("slowdown", "nan"), ("reason", "\0")):
        assert field_errors(console.send(form, {field: value})).keys() == {field}
    for query in ({"class": "nobody"}, {"region": "\0"}):
        assert console.open(release, "canary", **query).status_code == 404
    assert_shows(console.open(shop, "measure", host="\0"), "a host or a release that there is not")
    assert_shows(console.open(candidate("158.0.1")), "No ready host", "Give a host the release")


def test_a_regression_is_accepted_only_with_a_limit_and_a_reason(console, shop, host, release):
    comparison = compared(release, shop, "blocked")
    assert_shows(take_next(console, release, "See what is worse"), "Blocked Its throughput is")
    assert cells.object_url(comparison, "accept") not in console.open(release).text + console.open(comparison).text
    assert_shows(console.fill(comparison, "accept", reason="Urgent."), "First measure the class")
    approved(shop, host, release=release)
    assert "reason" in field_errors(console.fill(comparison, "accept", reason=" "))
    assert not Acceptance.objects.exists()
    console.fill(comparison, "accept", reason=MARKUP)
    promotion_services.approve_profiles(shop.owner, release, shop)
    promotion = promotion_services.promote(shop.owner, release, shop, reason=MARKUP).done[0]
    for page in map(console.open, (comparison, promotion)):
        assert MARKUP in page_text(page)
        assert MARKUP not in page.text


def test_a_running_comparison_shows_its_figures_so_far_and_can_be_cancelled(console, shop, release):
    [comparison] = comparing(release, shop)
    comparison_services.mark_running(comparison)
    findings = comparison.findings
    findings.blocks = blocks(2, noise=0.2)
    findings.figures = verdicts.compare_metrics(findings.blocks, findings.tolerances)
    comparison_services.report_progress(comparison, "Round 5.", findings)
    page = console.open(comparison)
    assert_shows(page, "Round 5.", "Not clear yet", "4 Baseline", "still gathering outputs")
    assert page.text.count("is tolerated.</title>") == len(verdicts.METRICS)
    assert_shows(console.get(console.fill(comparison, "cancel").url), "Cancelled admin cancelled it.")


@pytest.mark.parametrize(("low", "high", "tolerated", "arrows"), [(1, 4, 5, 0), (-99, 99, 5, 2), (0, 0, 0, 0)])
def test_an_interval_is_drawn_against_its_tolerance(low, high, tolerated, arrows):
    numbers = {"baseline": 1, "candidate": 1, "worse_by": (low + high) / 2, "low": low, "high": high}
    svg = interval_chart.render_interval(Figure(name="p95", unit="ms", tolerated=tolerated, verdict="pass", **numbers))
    left, right = map(float, re.search(r'"M([\d.]+) 12H([\d.]+)"', svg).groups())
    line = float(re.search(r'"M([\d.]+) 0V24" stroke="#ef4444"', svg)[1])
    assert 0 < left <= right < interval_chart.WIDTH
    assert ((right < line), svg.count("v12")) == (high < tolerated, arrows)


def test_outputs_are_side_by_side_for_the_owner_and_never_a_page_of_ours(console, shop, release):
    comparison = compared(release, shop, "blocked", differs=True, files=True)
    key = default_storage.save("comparisons/page", ContentFile(MARKUP.encode()))
    captured = comparison.files.create(
        side="baseline", sample=0, name=MARKUP, content_type="text/html", bytes=len(MARKUP), key=key, is_shown=True
    )
    page = console.open(comparison)
    pictures = comparison.files.filter(name=PICTURE, is_shown=True)
    assert re.findall('<img src="(/admin/[^"]*)"', page.text) == [
        cells.object_url(comparison, "file", picture.pk) for picture in pictures
    ]
    assert [picture.side for picture in pictures] == ["baseline", "candidate", "marked"]
    assert page_text(page).count('"title": "Prices"') == 2
    assert_shows(page, f"{PICTURE} pixels Differs", f"156.0.1 {MARKUP}", "This job gave no such file.")
    assert MARKUP not in page.text
    download = console.open(comparison, "file", captured.pk)
    assert download.content == MARKUP.encode()
    assert download["Content-Disposition"].startswith("attachment")
    assert download["Content-Security-Policy"].startswith("sandbox")
    assert console.open(compared(release, shop), "file", captured.pk).status_code == 404

    hidden = ConsoleClient(add_user("approver", "approver")).open(comparison)
    assert_shows(hidden, "Output 1 pixels Differs")
    assert [text for text in (PICTURE, "Prices", "onerror", "/files/") if text in hidden.text] == []


def test_a_canary_for_evidence_shows_its_figures_and_why_it_ended(console, shop, host, release):
    shop.representative = None
    shop.save()
    console.send(take_next(console, release, "Approve the profiles"))
    console.send(take_next(console, release, "Authorise a canary"), reason=MARKUP)
    canary = Canary.objects.get(for_evidence=True)
    ran(canary.baseline, shop, host, 20)
    ran(release, shop, host, 10, seconds=1.2)
    assert_shows(console.open(canary), "within the threshold", "Jobs 20 10", "p95 1 s 1.2 s 50% longer", "10 of 30")
    assert_shows(console.open(release), "has run 10 of the 30 live jobs")
    ran(release, shop, host, 10, failed=10)
    assert_shows(console.open(release), "past the rollback threshold")
    canaries.roll_back_failing_canaries()
    page = console.open(canary)
    assert_shows(page, "Rolled back 10 of its 20 jobs failed", MARKUP)
    assert MARKUP not in page.text
    assert console.fill(canary, "stop").status_code == 409


def test_a_discarded_candidate_leaves_the_overview(console, release):
    console.fill(release, "discard")
    assert Release.objects.get(pk=release.pk).state == "retired"
    assert "157.0.1" not in page_text(console.get("/admin/"))


def test_queries_do_not_grow_with_history(console, shop, host, release):
    def grow():
        evidenced(release, shop, host)
        promotion = promotion_services.promote(shop.owner, release, shop).done[0]
        roll_back(shop.owner, release, shop)
        comparison = evidenced(release, shop, host)
        canary = canaries.start(shop.owner, place_of(shop), release)
        ran(release, shop, host, 3)
        counts = []
        for target in (release, comparison, canary, promotion, shop, Comparison, Canary, Promotion):
            with CaptureQueriesContext(connection) as captured:
                assert console.open(target).status_code == 200
            counts.append(len(captured))
        canaries.stop(shop.owner, canary)
        return counts

    few = grow()
    assert grow() == few
    assert [count <= most for count, most in zip(few, (60, 25, 20, 10, 41, 9, 9, 9), strict=True)] == [True] * 8, few


def test_a_request_that_a_lowering_has_overtaken_says_so_and_offers_no_approval(console, shop, host):
    request = requested(approved(shop, host, terms={"per_host": 4}).measurement)
    limit_services.lower_limits(shop.owner, shop, per_host=2)
    page = console.open(request)
    assert_shows(page, "it has been overtaken")
    assert cells.object_url(request, "approve") not in page.text
    assert console.open(request, "approve").status_code == 409


def test_a_limits_label_agrees_with_its_banner_before_the_next_review(console, shop, host):
    limit = approved(shop, host).limit
    shop.representative = {"html": "Another"}
    shop.save()
    assert_shows(console.open(limit), "is stale", "Basis Stale changed: representative")
    assert_shows(console.open(shop), "is stale", "6 per group Stale")

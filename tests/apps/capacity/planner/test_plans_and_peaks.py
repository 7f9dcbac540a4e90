"""Plans and peaks, through the API."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from apps.capacity.limits import services as limit_services
from apps.capacity.planner import peaks
from apps.core.models import Event
from apps.fleet import hosts, limits_in_force
from apps.fleet.models import Host, Peak
from apps.identities.models import Identity
from apps.policies.models import Route
from apps.runner.agent import group_demand
from tests.support.factories.evidence import approved
from tests.support.factories.records import Api, add_class, add_host, submit

TYPED = {"per_host_rate": 220, "peak_rate": 440, "hosts": 4, "lose_hosts": 1}


@pytest.fixture
def api(admin):
    return Api(admin)


@pytest.fixture
def reports(host):
    """A class of which one host runs 12 jobs a second, 6 at once."""
    workload_class = add_class("reports")
    approved(workload_class, host, limit=6, rate=12, per_group=2)
    return workload_class


def plan(api, **typed):
    answer = api.call("POST", "capacity/plan", {"class": "reports", "peak_rate": 20} | typed)
    assert answer.status_code == 200, answer.text
    return answer.json()


def peak_of(name, rate, in_s=7200, for_s=600, **more):
    starts_at = timezone.now() + timedelta(seconds=in_s)
    times = {"starts_at": starts_at.isoformat(), "ends_at": (starts_at + timedelta(seconds=for_s)).isoformat()}
    return {"class": name, "rate": rate, **times, **more}


def schedule(api, *figures, **more):
    answer = api.call("POST", "capacity/peaks", peak_of(*figures, **more))
    assert answer.status_code == 201, answer.text
    return answer.json()


def outlook(api, peak):
    return next(
        row["outlook"] for row in api.call("GET", "capacity/peaks").json()["results"] if row["id"] == peak["id"]
    )


def test_typed_figures_need_no_fleet(api):
    result = api.call("POST", "capacity/plan", TYPED).json()
    assert (result["nominal_rate"], result["surviving_rate"], result["headroom_ratio"]) == (880, 660, 1.5)


def test_bad_figures_are_refused_by_name(api):
    bad = [
        ({name: value}, name) for name in ("per_host_rate", "peak_rate", "hosts") for value in (0, -1, 1e308, "2", True)
    ]
    bad += [({"lose_hosts": value}, "lose_hosts") for value in (5, -1, 0.5)]
    bad += [({"peak_rate": float(text)}, "peak_rate") for text in ("nan", "inf", "1e-320")]
    bad += [({"p95_s": 1}, "p95_s"), ({"identities": 3}, "mean_s"), ({"per_host_rate": None}, "per_host_rate")]
    bad += [({"stages_s": [1, -1]}, "stages_s[1]"), ({"class": "no\0such"}, "class"), ({"region": "local"}, "region")]
    responses = [api.call("POST", "capacity/plan", TYPED | typed) for typed, _ in bad]
    assert [(response.status_code, response.json().get("field")) for response in responses] == [
        (400, field) for _, field in bad
    ]


def test_a_class_without_approved_evidence_has_no_plan(api, host):
    answer = api.call("POST", "capacity/plan", {"class": "default", "peak_rate": 1})
    assert (answer.status_code, answer.json()["code"]) == (409, "evidence_missing")


def test_a_class_is_planned_on_its_real_fleet(api, admin, host, reports):
    add_host("two", zone="a")
    add_host("small", limit=2, zone="a")
    Host.objects.filter(name="one").update(stages_s={"join": 60, "browser": 30})
    Host.objects.filter(name="two").update(stages_s={"join": 5, "browser": 90})
    result = plan(api)
    assert (result["hosts"], result["nominal_rate"], result["surviving_rate"], result["hosts_needed"]) == (3, 28, 16, 4)
    assert (result["largest_domain"]["name"], result["largest_domain"]["surviving_rate"]) == ("zone a", 12)
    assert (result["lead_time_s"], result["stale"]) == (150, False)
    assert result["busy_slots"] == pytest.approx(20 * result["mean_s"])
    assert "unmeasured" in result["notes"][0]
    assert plan(api, hosts=5)["nominal_rate"] == 52
    assert plan(api, per_host_rate=10)["nominal_rate"] == 30

    limit_services.lower_limits(admin, reports, per_host=3)
    assert plan(api)["nominal_rate"] == 16


def test_real_ceilings_and_stale_evidence(api, reports):
    database = plan(api)["ceilings"][0]
    assert database["name"] == "database"
    assert "at 12 each" in database["what"]  # the host's own, and three groups
    Identity.objects.create(name="only", workload_class=reports)
    assert plan(api)["first_ceiling"] == "identities"
    submit("reports")
    assert plan(api)["first_ceiling"] == "database"  # its jobs turn out to need none

    Route.objects.update(max_starts_per_minute=60)
    result = plan(api, lose_hosts=0)
    assert (result["first_ceiling"], result["surviving_rate"], result["stale"]) == ("route", 1, True)
    assert "route has been edited" in result["notes"][0]


def test_a_site_that_is_the_bottleneck_gains_nothing_from_hosts(api, host):
    approved(add_class("reports"), host, limit=3, rate=5, bottleneck="site")
    result = plan(api, hosts=10)
    assert (result["first_ceiling"], result["surviving_rate"], result["verdict"]) == ("class", 5, "short")


def test_groups_are_asked_for_from_one_lead_time_before_the_peak(api, host, reports):
    def groups():
        need = group_demand.calculate(
            host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id), None
        )
        return sum(need.groups.values())

    Host.objects.update(stages_s={"join": 60, "workers": 90, "browser": 30, "first_job": 30})
    assert schedule(api, "reports", 5, in_s=3600, provisioning_s=1000)["lead_time_s"] == 1210
    assert groups() == 0
    Peak.objects.update(
        **{field: F(field) - timedelta(seconds=3600 - 1210) for field in ("warm_from", "starts_at", "ends_at")}
    )
    assert groups() == 3
    Peak.objects.update(ends_at=timezone.now())
    assert groups() == 0


def test_the_periodic_task_follows_the_lead_time_and_removes_old_peaks(api, reports):
    later, warm, old = (
        schedule(api, "reports", 5, in_s=seconds, provisioning_s=100)["id"] for seconds in (7200, 50, 60)
    )
    Peak.objects.filter(pk=old).update(ends_at=timezone.now() - peaks.RETENTION)
    Host.objects.update(stages_s={"join": 20})
    for _ in range(2):
        peaks.refresh_peaks()
    assert {peak.pk: (peak.starts_at - peak.warm_from).seconds for peak in Peak.objects.all()} == {
        later: 120,
        warm: 100,
    }
    logged = Event.objects.filter(kind__startswith="peak.", actor="").values_list("kind", flat=True)
    assert sorted(logged) == ["peak.lead_time_changed", "peak.removed"]


def test_overlapping_peaks_share_the_hosts_by_fractions(api, host, reports):
    approved(add_class("heavy"), host, limit=2, rate=1)
    peak = schedule(api, "reports", 8)
    assert (peak["outlook"]["available_rate"], peak["outlook"]["holds_without_a_host"]) == (12, False)
    schedule(api, "heavy", 1, in_s=9000)
    assert outlook(api, peak)["verdict"] == "reserve"

    rival = schedule(api, "heavy", 0.5, in_s=7500)
    forecast = outlook(api, peak)
    assert (forecast["holds"], forecast["available_rate"], forecast["shares_with"]) == (False, 6, ["heavy"])
    assert api.call("DELETE", f"capacity/peaks/{rival['id']}?reason=moved").status_code == 204
    assert Event.objects.get(kind="peak.deleted").data["reason"] == "moved"
    assert outlook(api, peak)["holds"]

    Route.objects.update(max_starts_per_minute=60)
    assert (outlook(api, peak)["holds"], outlook(api, peak)["limited_by"]) == (False, "route")


def test_a_peak_of_a_class_that_has_never_run_is_unknown(api, host):
    assert schedule(api, "default", 1)["outlook"]["holds"] is None


def test_bad_peaks_are_refused_by_name(api):
    bad = [
        (peak_of("default", 0), "rate"),
        (peak_of("default", 1, for_s=0), "ends_at"),
        (peak_of("default", 1, in_s=-700), "ends_at"),
        (peak_of("default", 1, starts_at="2027-01-01T09:00:00"), "starts_at"),
        (peak_of("default", 1, starts_at="0001-01-01T00:00:00+10:00"), "starts_at"),
        (peak_of("default", 1, ends_at="9999-12-31T23:59:59-10:00"), "ends_at"),
        (peak_of("default", 1, provisioning_s=1e308), "provisioning_s"),
        (peak_of("default", 1, region="moon"), "region"),
    ]
    responses = [api.call("POST", "capacity/peaks", peak) for peak, _ in bad]
    assert [(response.status_code, response.json().get("field")) for response in responses] == [
        (400, field) for _, field in bad
    ]

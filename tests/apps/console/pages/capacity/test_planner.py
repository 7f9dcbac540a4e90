from datetime import timedelta

from django.utils import timezone

from apps.fleet.models import Peak
from controlplane import urls  # noqa: F401 (it registers the pages)
from tests.apps.console.support import field_errors, form_values, page_text
from tests.support.factories.evidence import approved
from tests.support.factories.records import add_class, submit


def ask(console, view, **typed):
    return console.open(Peak, view, **form_values(console.open(Peak, view)) | typed)


def test_a_plan_from_typed_figures(console):
    page = ask(console, "plan", per_host_rate=220, peak_rate=440, hosts=4, mean_s=0.15, stages_s="60, 90 30,30")
    for said in ("660 jobs/s: 1.5 times the peak", "is an estimate", "Busy slots 66", "Lead time 210 s"):
        assert said in page_text(page)
    assert form_values(page)["hosts"] == "4"


def test_a_fault_is_shown_beside_its_field(console):
    bad = {"peak_rate": "nan", "per_host_rate": "1e308", "lose_hosts": 3, "stages_s": "60, soon", "class": "default"}
    for name, value in bad.items():
        page = ask(console, "plan", **{"per_host_rate": 1, "peak_rate": 1, "hosts": 2, name: value})
        assert (page.status_code, list(field_errors(page))) == (409 if name == "class" else 400, [name])
    assert list(field_errors(ask(console, "autoscale", min_hosts=3, max_hosts=2))) == ["max_hosts"]


def test_a_peak_is_scheduled_judged_planned_for_and_deleted(console, host):
    approved(add_class("reports"), host, limit=6, rate=12)
    starts, ends = (f"{timezone.now() + timedelta(hours=hours):%Y-%m-%dT%H:%M}" for hours in (2, 3))
    typed = {"class": "reports", "rate": 20, "starts_at": starts, "provisioning_s": 210}
    assert list(field_errors(console.fill(Peak, "add", typed, ends_at=starts))) == ["ends_at"]
    page = console.get(console.fill(Peak, "add", typed, ends_at=ends).url)
    assert "room for about 12 jobs/s, against 20" in page_text(page)
    assert "Lead time 210 s" in page_text(page)
    assert "Will not hold" in page_text(console.open(Peak))
    assert "The peak needs 3 hosts" in page_text(ask(console, "plan", peak_rate=20, **{"class": "reports"}))

    assert console.fill(Peak.objects.get(), "delete").status_code == 302
    assert not Peak.objects.exists()


def test_each_class_with_work_has_a_row_of_what_it_needs(console, host):
    add_class("idle")
    submit()
    text = page_text(console.open(Peak, "autoscale"))
    assert "Slots needed default under 0.1 jobs/s 0 1 5 s a guess under 0.1 With a reserve of 20%" in text


def test_the_hosts_that_are_needed_now(console, host):
    text = page_text(console.open(Peak, "autoscale"))
    assert "The region local should have 1 host" in text
    assert "one Not yet No other host is there to run the jobs of default. Add a host" in text

"""The commands `measure`, `measurement` and `limit`. Where a command waits, the test acts as the host."""

import io
import json
import os
import time
from types import SimpleNamespace

import pytest
from django.core.management import call_command
from django.db.models.functions import Now

from apps.capacity import schemas as capacity_schemas
from apps.capacity.management.commands import measure
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import Measurement
from apps.core.errors import AboveEvidence, ConfirmationRequired, Invalid, NotFound, Refusal
from apps.fleet.models import Reservation
from apps.jobs.trials import reservations
from apps.policies.models import WorkloadClass
from tests.support.commands import command
from tests.support.factories.evidence import begun, evidence, measured, measured_together, step
from tests.support.factories.records import add_class, add_user


@pytest.fixture
def default(host):
    return WorkloadClass.objects.get(name="default")


@pytest.fixture
def while_waiting(monkeypatch, default):
    """Each time that `measure` sleeps, the next of the given functions is called with its measurement."""

    def script(*turns):
        left = iter(turns)
        clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: next(left)(Measurement.objects.get()))
        monkeypatch.setattr(measure, "time", clock)
        monkeypatch.setattr(measure, "_CLEANUP_INTERVAL_S", 0)

    return script


def first_step(measurement):
    measurement_services.mark_running(measurement)
    so_far = measurement.evidence
    so_far.steps.append(step(1, 2.5))
    measurement_services.save_progress(measurement, so_far, "Running 2 at once.")


def conclude(measurement):
    measurement_services.conclude(measurement, evidence(6, begun=measurement.evidence.model_copy(update={"steps": []})))


def test_measure_prints_each_step_as_it_finishes_and_prints_one_document(while_waiting, tmp_path):
    out, err = io.StringIO(), io.StringIO()

    def look_and_conclude(measurement):
        assert "  1 at once: 2.50 jobs/s" in err.getvalue()
        assert (err.getvalue().splitlines()[-1], out.getvalue()) == ("Running 2 at once.", "")
        conclude(measurement)

    while_waiting(first_step, look_and_conclude)
    html = tmp_path / "report.html"
    call_command("measure", "default", "--quick", "--yes", "--json", "--html", html, stdout=out, stderr=err)
    document = json.loads(out.getvalue())
    assert document == capacity_schemas.serialize_measurement(Measurement.objects.get())
    assert document["recommended_limit"] == 6
    assert {"concurrency", "jobs_per_s"} < document["steps"][0].keys()
    assert err.getvalue().startswith("The host one will take no other work for 2 minutes at most.\n")
    assert "</html>" in html.read_text()


def test_without_a_terminal_measure_needs_yes(default, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    out = io.StringIO()
    with pytest.raises(ConfirmationRequired, match="Add --yes"):
        command("measure", "default", "--json", out=out)
    assert json.loads(out.getvalue())["error"]["code"] == "confirmation_required"
    assert not Measurement.objects.exists()


def test_at_a_terminal_only_a_yes_starts_it(while_waiting, monkeypatch):
    while_waiting(first_step, conclude)
    keys, terminal = os.openpty()
    with os.fdopen(keys, "wb", 0) as keyboard, os.fdopen(terminal) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        keyboard.write(b"\ny\n")
        with pytest.raises(ConfirmationRequired, match="Nothing was measured"):
            command("measure", "default")
        assert "Recommended limit: 6 per host" in command("measure", "default")


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_an_interruption_cancels_the_measurement(while_waiting, interruption):
    def interrupt(_):
        raise interruption

    while_waiting(first_step, interrupt)
    out = io.StringIO()
    with pytest.raises(interruption):
        command("measure", "default", "--yes", "--json", out=out)
    assert json.loads(out.getvalue())["state"] == "cancelled"
    assert not reservations.live().exists()


def test_measure_ends_and_fails_when_its_host_is_gone_and_nothing_else_runs(while_waiting):
    while_waiting(lambda _: Reservation.objects.update(lapses_at=Now()), lambda _: None)
    out = io.StringIO()
    with pytest.raises(Refusal, match="ended as inconclusive"):
        command("measure", "default", "--yes", "--json", out=out)
    document = json.loads(out.getvalue())
    assert (document["state"], document["recommended_limit"]) == ("inconclusive", None)


@pytest.mark.parametrize("option", ["--host", "--region", "--release", "--with", "--html"])
def test_a_bad_option_is_named_before_anything_starts(default, option):
    with pytest.raises(Invalid, match=f"^{option}: "):
        command("measure", "default", "--yes", option, "missing/name")
    assert not Measurement.objects.exists()


def test_the_report_marks_the_failing_step_and_the_recommended_one(default, host, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    measurement = measured(default, host, limit=6, bottleneck="site", quick=True)
    text = command("measurement", "show", measurement.pk)
    steps = {row.split()[0]: row for row in text.partition("Steps\n")[2].partition("\n\n")[0].splitlines()[2:]}
    assert [at for at, row in steps.items() if "Recommended" in row] == ["6"]
    assert [at for at, row in steps.items() if "Failed: added too little throughput" in row] == ["9"]
    for part in ("Cause: The site", "whole fleet: 6", "It gives 98%", "timeout of a job: 5 s", "The idle period was"):
        assert part in text
    assert text.startswith(f"Measurement {measurement.pk} of default: conclusive (quick)\n")
    assert text.endswith(f"Next: loadline limit request {measurement.pk}\n")


def test_the_reports_tables_fit_in_80_columns_without_breaking_a_word(default, host, monkeypatch):
    measurement = measured(default, host)

    def words(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        return sorted(command("measurement", "show", measurement.pk).replace("─", "").split())

    assert words(80) == words(200)


def test_text_is_neither_markup_nor_an_escape(default, host):
    measurement = measured(default, host, inconclusive="[/bold] [red]a[/red] :smile: \x1b[2J")
    text = command("measurement", "show", measurement.pk)
    assert "Inconclusive: it recommends nothing\n  [/bold] [red]a[/red] :smile: \\x1b[2J\n" in text
    assert "Recommended" not in text


def test_earlier_measurements_are_listed_shown_and_cancelled(default, host):
    other = add_class("other")
    ids = [measured(default, host).pk, measured(other, host).pk, measured_together([default, other], host).pk]
    assert "The classes hold together" in command("measurement", "show", ids[2])
    running = begun(default, host)
    assert json.loads(command("measurement", "cancel", running.pk, "--json"))["state"] == "cancelled"
    listed = json.loads(command("measurement", "list", "default", "--json"))["results"]
    assert [row["id"] for row in listed] == [running.pk, ids[2], ids[0]]
    assert command("measurement", "list").count("conclusive") == 3
    with pytest.raises(NotFound, match="There is no measurement"):
        command("measurement", "show", 10**30)


def test_a_limit_is_requested_decided_on_and_lowered(default, host):
    def limit(*args):
        return json.loads(command("limit", *args, "--json"))

    add_user("approver", "approver")
    measurement = measured(default, host, limit=6)
    assert limit("list") == {"limits": [], "requests": [], "provisional": ["default"]}
    with pytest.raises(AboveEvidence, match=r"^--per-host: "):
        limit("request", measurement.pk, "--per-host", 7)
    assert limit("withdraw", limit("request", measurement.pk)["id"])["state"] == "withdrawn"
    assert limit("reject", limit("request", measurement.pk)["id"], "--comment", "No.")["state"] == "rejected"

    text = command("limit", "request", measurement.pk, "--on-margin-lost", "divert", "--reason", "[/b] peak")
    (asked,) = limit("list")["requests"]
    assert "[/b] peak" in text
    assert f"Next, one of approver: loadline limit approve {asked['id']} --as USER" in text
    assert "The limit is in force." in command("limit", "approve", asked["id"], "--as", "approver")
    assert "6 per host, 6 per group; divert below 10% of memory" in command("limit", "list")
    assert [row["per_host"] for row in limit("lower", "default", "--per-host", 2)["results"]] == [2]

    WorkloadClass.objects.update(representative={"html": "<p>"})
    (stale,) = limit("list")["limits"]
    assert (stale["basis"], [change["cause"] for change in stale["stale"]]) == ("stale", ["representative"])

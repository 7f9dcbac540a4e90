"""`loadline release`. Where it waits, the test does what the host would."""

import io
import itertools
import json
import shlex
from types import SimpleNamespace

import pytest
from django.core.management import call_command

from apps.core.errors import ConfirmationRequired, Conflict, EvidenceMissing, Invalid, NotFound, Refusal
from apps.jobs.trials import reservations
from apps.policies.models import Release, WorkloadClass
from apps.rollouts.management import polling
from apps.rollouts.models import OPEN_STATES, Canary, Comparison, Promotion
from apps.rollouts.promotion import gate
from tests.support.commands import command
from tests.support.factories.evidence import approved, measured
from tests.support.factories.records import PAGE, add_class, add_host, add_user
from tests.support.factories.rollouts import candidate, compared, comparing, conclude, evidenced, ran


@pytest.fixture
def default(host):
    return WorkloadClass.objects.get(name="default")


@pytest.fixture
def new(host):
    return candidate("157", host)


@pytest.fixture
def while_waiting(monkeypatch):
    """Call the next of the given functions each time the command sleeps, and speed up its clock."""

    def script(*turns):
        left = iter(turns)
        clock = SimpleNamespace(monotonic=itertools.count(step=3).__next__, sleep=lambda _: next(left)())
        monkeypatch.setattr(polling, "time", clock)
        monkeypatch.setattr(polling, "_CLEANUP_INTERVAL_S", 0)

    return script


def ends(verdict, **options):
    return lambda: conclude(Comparison.objects.filter(state__in=OPEN_STATES).earliest("pk"), verdict, **options)


def next_command(*more):
    return command("release", "status", "157", *more).splitlines()[-1].strip()


def run(line):
    return command(*shlex.split(line)[1:])


def test_following_each_next_command_leads_to_the_promotion(default, host, new, while_waiting):
    assert (line := next_command()) == "loadline release compare 157 --class default"
    while_waiting(ends("pass"))
    assert run(f"{line} --yes").endswith("  loadline measure default --release 157 --host one\n")
    measurement = measured(default, host, release=new)
    typed = []
    while (line := next_command()).startswith("loadline"):
        typed.append(line)
        assert len(typed) < 6
        if " promote " in line:
            ran(new, default, host, 12, failed=1)
            assert "157: 12 live jobs, 1 failed, p50 1.0" in command("release", "status", "157")
        run(line)
    assert typed == [
        "loadline release approve-profiles 157 --class default",
        f"loadline limit request {measurement.pk}",
        f"loadline limit approve {measurement.requests.get().pk}",
        "loadline release canary 157 --class default",
        "loadline release promote 157 --class default",
    ]
    assert Release.objects.default() == new
    assert "Rolled back, default in local: 156.0.1 is active, in place of 157." in command("release", "rollback")
    assert command("release", "list").split("\n")[3].split()[:4] == ["157", "157", "rolled", "back"]


def test_a_class_that_cannot_be_rehearsed_is_led_to_a_canary_for_evidence(host, new):
    add_user("olga")
    add_class("orders", owner="olga")
    run(next_command("--class", "orders"))
    line = next_command("--class", "orders")
    assert line == "loadline release canary 157 --class orders --for-evidence --as olga"
    assert "Wait for the canary's live jobs" in run(line)
    ran(new, WorkloadClass.objects.get(name="orders"), host, gate.MIN_LIVE_JOBS)
    assert next_command("--class", "orders") == "loadline release promote 157 --class orders"


def test_a_regression_is_offered_for_acceptance_last_and_its_reason_stays_text(default, host, new):
    blocked = compared(new, default, "blocked")
    assert "To ship it anyway: Measure:" in command("release", "status", "157")
    approved(default, host, release=new)
    run(next_command())
    assert next_command() == f"loadline release accept {blocked.pk} --reason WHY"
    with pytest.raises(Invalid, match="--reason: Say why"):
        command("release", "accept", blocked.pk)
    assert "Accepted by admin: [bold]CVE[/x]\n" in command("release", "accept", blocked.pk, "--reason", "[bold]CVE[/x]")
    assert "accepted that: [bold]CVE[/x]\n" in command("release", "status", "157")


def test_compare_follows_each_in_turn_and_prints_one_document(default, new, while_waiting):
    add_class("reports", representative={"url": PAGE})
    while_waiting(ends("pass"), ends("pass"))
    out, err = io.StringIO(), io.StringIO()
    call_command("release", "compare", "157", "--yes", "--json", stdout=out, stderr=err)
    document = json.loads(out.getvalue())
    assert (document["verdict"], [result["class"] for result in document["results"]]) == (
        "pass",
        ["default", "reports"],
    )
    assert err.getvalue().startswith("The host one will take no other work")
    assert "reports in local: Waiting for the host.\n" in err.getvalue()


@pytest.mark.parametrize(("ending", "verdict"), [("blocked", "blocked"), ("pass", "inconclusive")])
def test_only_a_pass_for_every_class_succeeds(default, new, while_waiting, ending, verdict):
    add_class("orders")
    while_waiting(ends(ending))
    with pytest.raises(Refusal, match=f"The verdict on 157 is {verdict}"):
        command("release", "compare", "157", "--yes", out=(out := io.StringIO()))
    assert all(text in out.getvalue() for text in ("Tolerated", "Skipped, orders in local: ", f"Verdict: {verdict}"))


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_stopping_the_command_cancels_them_all(default, new, while_waiting, stop):
    def interrupt():
        raise stop

    add_class("reports", representative={"url": PAGE})
    while_waiting(interrupt)
    with pytest.raises(stop):
        command("release", "compare", "157", "--yes", "--json", out=(out := io.StringIO()))
    assert [result["state"] for result in json.loads(out.getvalue())["results"]] == ["cancelled"] * 2
    assert not reservations.live().exists()


def test_without_a_terminal_compare_needs_yes(default, new, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    with pytest.raises(ConfirmationRequired, match="Add --yes"):
        command("release", "compare", "157", "--json", out=(out := io.StringIO()))
    assert json.loads(out.getvalue())["verdict"] is None
    assert not Comparison.objects.exists()


def test_a_comparison_under_way_is_waited_for_or_cancelled(default, new):
    (comparison,) = comparing(new, default)
    assert f"Wait for comparison {comparison.pk}" in command("release", "status", "157")
    assert command("release", "comparison", comparison.pk, "--cancel").endswith("compare 157 --class default\n")


def test_promote_says_which_classes_are_held_and_why(host, new, monkeypatch):
    with pytest.raises(EvidenceMissing, match="`loadline release status 157`"):
        command("release", "promote", "157")
    evidenced(new, add_class("reports"), host)
    add_host("two")
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with pytest.raises(ConfirmationRequired, match="Add --yes"):
        command("release", "promote", "157")
    assert not Promotion.objects.exists()
    output = command("release", "promote", "157", "--yes")
    assert "Promoted, reports in local: 157 is active" in output
    assert "Held, default in local: It has not been compared" in output
    assert output.endswith("  loadline release compare 157 --class default\n")


def test_a_canary_takes_its_threshold_and_stops(default, host, new):
    evidenced(new, default, host)
    assert "rise by 10% of jobs, or p95 by 50%" in command("release", "canary", "157", "--failure-rise", "0.1")
    command("release", "canary", "157", "--stop", "--reason", "Later.")
    assert Canary.objects.get().why == "admin stopped it. Later."
    assert json.loads(command("release", "discard", "157", "--json"))["state"] == "retired"


def test_add_says_which_hosts_hold_it_and_how_to_give_it_to_the_others(host, chromium_path, while_waiting):
    add_host("two")
    while_waiting(lambda: host.releases.add(Release.objects.get(name="next")))
    output = command("release", "add", "next", chromium_path, "--option=--disable-gpu")
    assert "Held by: one\nNot held by: two\n" in output
    assert "  loadline release add next BROWSER_PATH --option=--disable-gpu\n" in output
    assert output.endswith("  loadline release compare next --class default\n")


def test_bad_input_names_what_was_typed(default, new):
    for line, kind, message in [
        ("status 15", Invalid, "There is no release named '15'. Did you mean '157'"),
        ("promote 157 --class defalt", Invalid, "--class: There is no"),
        ("rollback --region mars", Invalid, "--region: There is no"),
        ("canary 157 --slowdown nan", Invalid, "--slowdown: Must be above 0"),
        ("canary 157 --failure-rise 0", Invalid, "--failure-rise: Must be above 0"),
        ("canary 157 --stop --groups 0", Invalid, "--groups: This is for starting"),
        ("canary 157 --stop", Conflict, "No canary of 157 is running"),
        ("add next /nowhere --option=--no-sandbox", Invalid, "--option: '--no-sandbox' is not"),
        (f"comparison {10**30}", NotFound, "There is no comparison"),
        ("rollback", Conflict, "no promotion to roll back"),
    ]:
        with pytest.raises(kind, match=message):
            run(f"loadline release {line}")

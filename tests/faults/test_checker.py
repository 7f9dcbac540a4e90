"""The checker can fail: each rule is handed a record that breaks it."""

import contextlib
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest

from apps.core.system.processes import ProcessRef
from tests.faults import invariants, leftovers
from tests.faults.record import DriverFault, Event, Job, Lease, Record, Request, Sent, read
from tests.faults.storm import KINDS, plan
from tests.support.servers.sites import Reply
from tests.support.waiting import until


def sound():
    """`one` is fenced and runs again, `two` follows it on its identity, `buy` acts beside them, and `late` expires."""

    def lease(number, job, attempt, group, started, ended, **fields):
        limits = {"host_limit": 2, "group_limit": 2}
        return Lease(number, job, attempt, "a", group, started, ended + 5, ended, ended, **limits, **fields)

    def run(key, name, at, shown="", given="", call="beat"):
        return [Request(key, name, "page", at, shown, given), Request(key, name, call, at + 1)]

    logs = {
        "one": "queued running queued running succeeded",
        "two": "queued running succeeded",
        "buy": "queued running succeeded",
        "late": "queued expired",
    }
    kinds = {"one": "identity", "two": "identity", "buy": "acting", "late": "hurried"}
    return Record(
        sent=[*(Sent(key, kind, key) for key, kind in kinds.items()), Sent("refused", "plain")],
        requests=[
            *run("one", "r1", 1, "t0", "t1"),
            *run("buy", "r2", 3, call="act"),
            *run("one", "r3", 11, "t0", "t2"),
            *run("two", "r4", 21, "t2", "t3"),
        ],
        jobs=[
            Job("one", "one", "succeeded", warnings=["session_uncertain"]),
            Job("two", "two", "succeeded"),
            Job("buy", "buy", "succeeded", repeatable=False),
            Job("late", "late", "expired"),
        ],
        leases=[
            lease(1, "one", 1, 1, 0, 9, identity="shop", fenced=True, error_code="worker_lost"),
            lease(2, "buy", 1, 1, 2, 8),
            lease(3, "one", 2, 2, 10, 19, identity="shop"),
            lease(4, "two", 1, 2, 20, 29, identity="shop"),
        ],
        events=[Event(f"job.{state}", job) for job, states in logs.items() for state in states.split()],
    )


def change(table, index, **fields):
    return lambda record: vars(getattr(record, table)[index]).update(fields)


def add(table, row):
    return lambda record: getattr(record, table).append(row)


def both(*damages):
    return lambda record: [damage(record) for damage in damages]


DRIVER_FAULT = add("driver_faults", DriverFault(group=2, direct_leases=[4]))
DAMAGES = [
    ("lost", lambda record: record.jobs.pop()),
    ("misreported", add("jobs", Job("other", "refused", "expired"))),
    ("misreported", add("jobs", Job("other", "late", "expired"))),
    ("misreported", change("sent", 1, reported="cancelled")),
    ("misreported", change("jobs", 3, state="cancelled")),
    ("finished_twice", add("events", Event("job.succeeded", "two"))),
    ("finished_twice", add("events", Event("job.queued", "late"))),
    ("log_differs", lambda record: record.events.pop()),
    ("log_differs", change("leases", 3, ended=None)),
    ("log_leaks", add("events", Event("job.noted", "one", '{"url": "/page?key=one"}'))),
    ("leases_overlap", change("leases", 3, started=18)),
    ("leases_overlap", change("leases", 0, ended=11, identity=None)),
    ("lapsed_lease_wrote", change("leases", 3, expires=28)),
    ("lapsed_lease_wrote", change("leases", 3, fenced=True)),
    ("lost_group_took_work", change("leases", 2, group=1)),
    ("lost_group_took_work", change("leases", 2, error_code="browser_lost")),
    ("lost_group_took_work", both(DRIVER_FAULT, change("leases", 2, error_code="worker_lost"))),
    (
        "lost_group_took_work",
        both(DRIVER_FAULT, change("leases", 2, error_code="browser_lost"), change("sent", 0, kind="direct_identity")),
    ),
    ("driver_fault_failed_direct_job", both(DRIVER_FAULT, change("leases", 3, error_code="timeout"))),
    ("over_limit", change("leases", 1, group_limit=1)),
    ("over_limit", both(change("leases", 0, released=15), change("leases", 1, released=15))),
    ("boundary_lowered", change("sent", 2, kind="instance")),
    ("assignment_changed", change("leases", 2, assignment={"route": "other"})),
    ("request_without_lease", add("requests", Request("one", "r1", "beat", 9.001))),
    ("request_without_lease", change("leases", 0, expires=1.5)),
    ("request_without_lease", add("requests", Request("late", "r5", "page", 30))),
    ("expired_job_ran", change("jobs", 1, state="expired")),
    ("identity_overlaps", add("requests", Request("one", "r3", "beat", 21.5))),
    ("session_lost_silently", both(change("requests", 6, token_shown="t1"), change("jobs", 0, warnings=[]))),
    ("session_lost_silently", change("jobs", 0, warnings=[])),
    ("acted_twice", add("requests", Request("buy", "r2", "act", 5))),
    ("outcome_untrue", change("requests", 3, what="beat")),
    ("outcome_untrue", change("jobs", 2, state="failed", error_kind="infrastructure", error_code="worker_lost")),
    ("unfinished", change("jobs", 3, state="queued")),
    ("slots_leaked", change("leases", 3, released=None)),
]


def test_a_sound_record_passes_and_every_rule_has_a_way_to_fail():
    assert invariants.broken(sound(), at_rest=True) == {}
    assert {rule for rule, _ in DAMAGES} == set(invariants.RULES)


@pytest.mark.parametrize(("rule", "damage"), DAMAGES)
def test_a_damaged_record_breaks_its_rule(rule, damage):
    record = sound()
    damage(record)
    assert rule in invariants.broken(record, at_rest=True)


def test_a_group_may_work_again_after_a_lapsed_lease():
    record = sound()
    both(change("leases", 0, error_code="lease_lapsed"), change("leases", 2, group=1))(record)
    assert invariants.broken(record, at_rest=True) == {}


def test_a_group_may_work_again_after_it_has_lost_its_driver():
    record = sound()
    both(DRIVER_FAULT, change("leases", 2, error_code="browser_lost"))(record)
    assert invariants.broken(record, at_rest=True) == {}


def test_a_plan_follows_from_its_seed_and_has_every_kind():
    faults = plan(7, len(KINDS), KINDS)
    assert faults == plan(7, len(KINDS), KINDS) != plan(8, len(KINDS), KINDS)
    assert {(fault.how, fault.what) for fault in faults} == set(KINDS)


@contextlib.contextmanager
def python(code):
    with subprocess.Popen([sys.executable, "-c", f"import os, time; {code}; time.sleep(200)"]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_an_orphan_a_zombie_a_frozen_process_and_a_folder_are_found(tmp_path):
    with python("os.fork() or os._exit(0)") as eldest, python("pass") as orphan:
        ours = [ProcessRef.of(eldest.pid), ProcessRef.of(orphan.pid)]
        until(
            lambda: [child for child in psutil.Process(eldest.pid).children() if child.status() == psutil.STATUS_ZOMBIE]
        )
        orphan.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, orphan.pid, os.WSTOPPED)
        (tmp_path / "left").mkdir()
        machine = SimpleNamespace(processes=lambda: ours, sql=lambda _: [], tmp=tmp_path)
        messages = [" ".join(message.split()[:2]) for message in leftovers.on_machine(machine, eldest)]
        assert messages == ["a zombie", "the orphan", "the frozen", "the temporary"]

        closed = SimpleNamespace(sql=lambda _: [(7, ours, tmp_path)])
        assert list(leftovers.of_closed_groups(closed)) == [
            f"process {orphan.pid} of the closed group 7",
            f"{tmp_path} of the closed group 7",
        ]


def test_a_stray_a_missing_and_a_broken_file_are_found(site):
    database = SimpleNamespace(sql=lambda _: [("kept",), ("missing",)])
    assert list(leftovers.in_storage(database, {"kept", "stray"})) == [
        "the file stray, which no artifact names",
        "the artifact missing, which has no file",
    ]
    site.add("/jobs/one/artifacts/cut.png", Reply(b"\x89PNG\r\n"))
    with httpx.Client(base_url=site.url(), trust_env=False) as api:
        (fault,) = leftovers.unreadable(api, "one", "cut.png", 6)
    assert "does not open" in fault


def test_a_cancel_that_comes_while_the_record_is_read_is_known_to_it(monkeypatch):
    sent = Sent("doomed", "cancelled", "doomed")

    def cancelling_first(system):
        sent.cancelled, sent.reported = True, "cancelled"
        return [[], [], []]

    monkeypatch.setattr("tests.faults.record._tables", cancelling_first)
    # The answer is left out, since it may as well have come after the snapshot.
    assert read(None, [sent], []).sent == [Sent("doomed", "cancelled", "doomed", cancelled=True)]

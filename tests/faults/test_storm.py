"""Overload and failure lose nothing. FAULTS and FAULT_SEED choose the long form's count and seed."""

import os
import time
from collections import Counter

import pytest

from tests.faults import invariants
from tests.faults.producer import ATTEMPTS
from tests.faults.record import DIRECT_KINDS
from tests.faults.storm import fleet_in_a_storm, plan

SHORT_SEED = 138
"""With this seed, a frozen host and a partition each outlast the lease term, and the other faults are short."""


def repeatable_jobs(record):
    """Return the jobs that must succeed: those that the producer neither cancelled nor gave a short deadline."""
    keys = {sent.key for sent in record.sent if sent.kind in ("plain", "identity", "instance", *DIRECT_KINDS)}
    return [job for job in record.jobs if job.key in keys]


def share_succeeded(record):
    jobs = repeatable_jobs(record)
    return sum(job.state == "succeeded" for job in jobs) / len(jobs)


def given_up_early(record):
    """A retry goes to the head of the queue, so each of a job's attempts may meet a fault of its own."""
    attempts = Counter(lease.job for lease in record.leases)
    # A renderer that dies with its browser can look like a page that has crashed, which is not run again.
    return [
        (job, [lease for lease in record.leases if lease.job == job.id])
        for job in repeatable_jobs(record)
        if job.state != "succeeded" and job.error_code != "page_crashed" and attempts[job.id] != ATTEMPTS
    ]


def figures(storm):
    record = storm.record()
    broken = Counter({rule: len(violations) for rule, violations in invariants.broken(record, at_rest=True).items()})
    accepted = [job for job in record.jobs if job.key]
    return {
        "faults": f"{storm.done.total()} of {len(storm.done)} kinds. {storm.left_out}",
        "jobs accepted": f"{len(accepted)} of {len(record.sent)} sent",
        "ended as": _tally(f"{job.state} {job.error_code if job.state == 'failed' else ''}" for job in accepted),
        "attempts cut short": _tally(lease.error_code for lease in record.leases if lease.error_code),
        "repeatable succeeded": f"{share_succeeded(record):.2%} of {len(repeatable_jobs(record))}",
        "direct beside a driver": f"{sum(len(fault.direct_leases) for fault in record.driver_faults)} jobs, "
        f"{broken['driver_fault_failed_direct_job']} cut short",
        "lost": broken["lost"] + broken["unfinished"],
        "finished twice": broken["finished_twice"],
        "overlaps on an identity": broken["leases_overlap"] + broken["identity_overlaps"],
        "slots leaked": broken["slots_leaked"],
    }


def _tally(names):
    return ", ".join(f"{count} {name.strip()}" for name, count in Counter(names).most_common())


@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_breaks_no_invariant():
    with fleet_in_a_storm(SHORT_SEED) as storm:
        storm.inject(plan(SHORT_SEED, len(storm.kinds), storm.kinds))
        print(figures(storm))
        record = storm.record()
    assert set(storm.done) == set(storm.kinds)
    assert any(lease.fenced for lease in record.leases)
    assert invariants.leases_lost_with_driver(record)
    assert given_up_early(record) == []
    assert share_succeeded(record) > 0.5  # or a fleet that fails every attempt would pass


@pytest.mark.acceptance
@pytest.mark.timeout(0)  # every wait has a bound of its own
def test_random_faults_break_no_invariant_and_repeatable_jobs_succeed(capsys):
    count, seed = int(os.environ.get("FAULTS", 200)), int(os.environ.get("FAULT_SEED", 4))
    began = time.monotonic()
    with fleet_in_a_storm(seed) as storm, capsys.disabled():
        print(f"\n{count} faults, seed {seed}")
        try:
            storm.inject(plan(seed, count, storm.kinds, apart_s=3))
        finally:
            for name, value in (figures(storm) | {"minutes": f"{(time.monotonic() - began) / 60:.1f}"}).items():
                print(f"{name:<26}{value}")
        assert share_succeeded(storm.record()) >= 0.99

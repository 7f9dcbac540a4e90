"""A host's cumulative counters."""

import os
from dataclasses import replace

import psutil
import pytest

from apps.machine.counters import Counters, read_counters
from tests.apps.machine.test_resources import V1, V2
from tests.support.waiting import until

PRESSURE = "some avg10=0.00 avg60=0.00 avg300=0.00 total={}\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=7"


@pytest.fixture
def read(tmp_path):
    def read(mounts, cgroup, files):
        machine = {"proc/self/mountinfo": mounts, "proc/self/cgroup": cgroup}
        machine["proc/pressure/cpu"] = PRESSURE.format(9_000_000)
        for name, text in (machine | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        found = read_counters(tmp_path)
        return found.quota_s, found.cpu_stall_s

    return read


def test_this_machines_counters_grow():
    before = read_counters()
    until(lambda: read_counters().cpu_s > before.cpu_s)
    assert 0 < read_counters().cpu_since(before) <= 1


def test_what_the_system_does_not_tell_is_unknown(tmp_path):
    found = read_counters(tmp_path)
    assert (found.quota_s, found.cpu_stall_s) == (None, None)


def test_without_a_quota_the_machines_pressure_counts(read):
    files = {"cg/cpu.max": "max 100000", "cg/cpu.stat": "usage_usec 5", "cg/cpu.pressure": PRESSURE.format(1)}
    assert read(V2, "0::/", files) == (None, 9)


def test_v2_the_tightest_quota_counts_with_all_that_runs_under_it(read):
    own = {"cg/a/b/cpu.max": "400000 100000", "cg/a/b/cpu.stat": "usage_usec 1000000"}
    parent = {"cg/a/cpu.max": "50000 100000", "cg/a/cpu.stat": "usage_usec 3000000\nuser_usec 1"}
    assert read(V2, "0::/a/b", own | parent | {"cg/a/cpu.pressure": PRESSURE.format(2_500_000)}) == (6, 2.5)


@pytest.mark.parametrize(("usage", "quota_s"), [({"cg/cpu/cpuacct.usage": 8_000_000_000}, 4), ({}, None)])
def test_v1(read, usage, quota_s):
    files = {"cg/cpu/cpu.cfs_quota_us": 200_000, "cg/cpu/cpu.cfs_period_us": 100_000}
    assert read(V1.format("/"), "2:cpu,cpuacct:/\n1:memory:/", files | usage) == (quota_s, 9)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux has affinity.")
def test_cpus_that_the_container_is_shown_under_other_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {5000, 5001})
    assert read_counters(tmp_path).cpu_s > 0


@pytest.mark.parametrize(("cpu_s", "quota_s", "share"), [(5, None, 0.5), (1, 9, 0.9), (8, 2, 0.8), (1, 11, 1)])
def test_the_share_in_use_is_that_of_the_tighter(cpu_s, quota_s, share):
    before = Counters(at=100, cpu_s=0, quota_s=0, cpu_stall_s=None, disk_bytes=None, network_bytes=0)
    assert replace(before, at=110, cpu_s=cpu_s, quota_s=quota_s).cpu_since(before) == share

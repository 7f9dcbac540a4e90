"""`loadline measure --quick` on pages whose capacity is known. It needs an idle machine. RUNS sets the count."""

import json
import os
import time

import pytest

from apps.core.units import MB
from apps.machine.resources import read_resources
from tests.support.machine import cgroups
from tests.support.servers import known_sites
from tests.support.system import LOADLINE, System

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(0)]

RUNS = int(os.environ.get("RUNS", 5))
CORES = read_resources().cpus


def measurements(system, site, page, capsys, **job):
    representative = {"url": site.add("/page", page), **job}
    policy = {
        "routes": [{"name": "default", "allow_private": [site.address]}],
        "classes": [{"name": "known", "representative": representative}],
    }
    system.cli("apply", "-", input=json.dumps(policy))
    results = []
    for _ in range(RUNS):
        began = time.monotonic()
        report = json.loads(
            system.cli("measure", "known", "--quick", "--yes", "--json", check=False, timeout=300).stdout
        )
        steps = " ".join(f"{step['concurrency']}:{step['jobs_per_s']:.2f}" for step in report["steps"])
        cause = report["bottleneck"] and report["bottleneck"]["cause"]
        with capsys.disabled():
            took = f"{time.monotonic() - began:.0f} s"
            print(f"\n  limit {report['recommended_limit']}, {cause}, {took}; {steps} {report['progress']}", end="")
        results.append((report["recommended_limit"], cause, report))
    return results


@pytest.mark.parametrize("at_once", [3, 8])
def test_a_site_that_serves_only_so_many_gives_that_limit_and_is_blamed(at_once, site, capsys):
    with System() as system:
        results = measurements(system, site, known_sites.serving_only(at_once, 1.5), capsys)
    for limit, cause, report in results:
        assert (limit, cause) == (pytest.approx(at_once, abs=max(1, at_once / 4)), "site")
        assert report["recommendation"]["ceiling"] == limit


def test_a_page_that_only_computes_gives_at_most_twice_the_cores(site, capsys):
    with System() as system:
        results = measurements(system, site, known_sites.CPU_BOUND, capsys)
    for limit, cause, _ in results:
        assert cause == "cpu"
        assert limit <= 2 * CORES


def test_a_page_that_mostly_waits_gives_at_least_four_times_the_cores(site, capsys):
    with System() as system:
        results = measurements(system, site, known_sites.MOSTLY_WAITING, capsys, wait_for="#done")
    assert min(limit or 0 for limit, *_ in results) >= 4 * CORES


def test_a_hungry_page_under_a_cgroup_limit_stops_on_memory_with_nothing_killed(site, capsys):
    try:
        with cgroups.limited_to(2500 * MB) as cgroup, System(command=cgroup.around(LOADLINE)) as system:
            results = measurements(system, site, known_sites.MEMORY_HUNGRY, capsys, wait_for="#done")
            assert cgroup.killed == 0
            assert system.sql("SELECT id FROM jobs_job WHERE error_code IN ('page_crashed', 'browser_lost')") == []
            assert system.sql("SELECT id FROM core_event WHERE kind = 'host.starts_stopped'") == []
    except cgroups.NoCgroup as reason:
        pytest.skip(str(reason))
    for limit, cause, report in results:
        assert (bool(limit), cause) == (True, "memory")
        assert report["recommendation"]["memory_margin"] >= 0.2

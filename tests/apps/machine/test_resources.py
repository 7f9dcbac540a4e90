"""Reading a host's CPU, memory and process limits from cgroups."""

import psutil
import pytest

from apps.machine.resources import Pids, Resources, apply_cgroup_limits, count_refused_forks, read_resources

GB = 1 << 30
MACHINE = Resources(8, 64 * GB, 40 * GB)
NO_V1_LIMIT = 9223372036854771712
V2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw\n31 1 8:1 / / rw - ext4 /dev/sda rw"
V1 = "31 1 0:27 {0} /cg/memory rw - cgroup cgroup rw,memory\n32 1 0:28 {0} /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct"


@pytest.fixture
def read(tmp_path):
    def read(mounts, cgroup, files):
        for name, text in {"proc/self/mountinfo": mounts, "proc/self/cgroup": cgroup, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return apply_cgroup_limits(MACHINE, tmp_path)

    return read


def test_this_machine():
    resources = read_resources()
    assert 0 < resources.cpus <= psutil.cpu_count()
    assert 0 < resources.memory_available_bytes <= resources.memory_bytes <= psutil.virtual_memory().total


def test_without_cgroups_the_machine_counts(tmp_path):
    assert apply_cgroup_limits(MACHINE, tmp_path) == MACHINE


@pytest.mark.parametrize(("memory", "cpu"), [("max", "max 100000"), (128 * GB, "1600000 100000")])
def test_v2_without_a_limit_that_binds(read, memory, cpu):
    assert read(V2, "0::/a", {"cg/a/memory.max": memory, "cg/a/memory.current": GB, "cg/a/cpu.max": cpu}) == MACHINE


def test_v2_file_cache_is_available_and_shared_memory_is_not(read):
    stat = f"anon {GB}\nfile {4 * GB}\nshmem {GB}\nactive_file {GB}\ninactive_file {2 * GB}"
    files = {"cg/memory.max": 6 * GB, "cg/memory.current": 5 * GB, "cg/memory.stat": stat, "cg/cpu.max": "75000 50000"}
    assert read(V2, "0::/", files) == Resources(1.5, 6 * GB, 4 * GB)


def test_v2_limit_on_a_parent(read):
    files = {"cg/a/b:c/memory.max": "max", "cg/a/memory.max": 2 * GB, "cg/a/memory.current": GB}
    assert read(V2, "0::/a/b:c", {**files, "cg/a/cpu.max": "50000 100000"}) == Resources(0.5, 2 * GB, GB)


def test_a_roomy_parent_that_neighbours_have_filled(read):
    own = {"cg/a/b/memory.max": 4 * GB, "cg/a/b/memory.current": GB}
    assert read(V2, "0::/a/b", {**own, "cg/a/memory.max": 16 * GB, "cg/a/memory.current": 15 * GB}) == Resources(
        8, 4 * GB, GB
    )


def test_past_the_throttling_limit_nothing_is_available(read):
    files = {"cg/memory.max": 4 * GB, "cg/memory.high": 2 * GB, "cg/memory.current": 3 * GB}
    assert read(V2, "0::/", files) == Resources(8, 2 * GB, 0)


def test_v1_without_a_limit(read):
    files = {
        "cg/memory/a/memory.limit_in_bytes": NO_V1_LIMIT,
        "cg/cpu/a/cpu.cfs_quota_us": -1,
        "cg/cpu/a/cpu.cfs_period_us": 100000,
    }
    assert read(V1.format("/"), "4:memory:/a\n3:cpu,cpuacct:/a", files) == MACHINE


def test_v1_limit_on_a_parent_beside_an_empty_v2_tree(read):
    files = {
        "cg/memory/a/b/memory.limit_in_bytes": NO_V1_LIMIT,
        "cg/memory/a/memory.limit_in_bytes": 4 * GB,
        "cg/memory/a/memory.usage_in_bytes": 3 * GB,
        "cg/memory/a/memory.stat": f"inactive_file 0\ntotal_inactive_file {GB}",
        "cg/cpu/x/cpu.cfs_quota_us": 250000,
        "cg/cpu/x/cpu.cfs_period_us": 100000,
    }
    assert read(f"{V1.format('/')}\n{V2}", "4:memory:/a/b\n3:cpu,cpuacct:/x/y\n0::/", files) == Resources(
        2.5, 4 * GB, 2 * GB
    )


def test_v1_container_that_sees_only_its_own_cgroup(read):
    files = {
        "cg/memory/memory.limit_in_bytes": NO_V1_LIMIT,
        "cg/memory/memory.usage_in_bytes": GB,
        "cg/memory/memory.stat": f"hierarchical_memory_limit {3 * GB}",
    }
    assert read(V1.format("/docker/1"), "4:memory:/docker/1", files) == Resources(8, 3 * GB, 2 * GB)


def test_a_mount_point_with_a_space(read):
    assert read(V2.replace("/cg", r"/c\040g"), "0::/", {"c g/cpu.max": "100000 100000"}).cpus == 1


@pytest.mark.parametrize(
    ("mounts", "cgroup"), [(V2, "0::/a/b"), ("33 1 0:29 / /cg rw - cgroup cgroup rw,pids", "8:pids:/a/b")]
)
def test_the_pids_limit_with_the_least_headroom_counts(read, tmp_path, mounts, cgroup):
    own = {"cg/a/b/pids.max": "max", "cg/a/b/pids.current": 300, "cg/a/b/pids.events": "max 2"}
    assert read(mounts, cgroup, own).pids is None
    assert read(mounts, cgroup, {"cg/a/b/pids.max": 1000}).pids == Pids(1000, 700)
    parent = {"cg/a/pids.max": 4000, "cg/a/pids.current": 3900, "cg/a/pids.events": "max 5"}
    assert read(mounts, cgroup, parent).pids == Pids(4000, 100)
    assert read(mounts, cgroup, {"cg/a/b/pids.max": 200}).pids == Pids(200, 0)
    assert count_refused_forks(tmp_path) == 7


def test_forks_refused_by_another_services_limit_do_not_count(read, tmp_path):
    """Another service in the slice has hit its own limit 40 times, and the slice's limit has been hit once."""
    files = {"cg/slice/pids.events": "max 43", "cg/slice/pids.events.local": "max 1"}
    files |= {"cg/slice/worker/pids.events": "max 2", "cg/slice/worker/pids.events.local": "max 2"}
    read(V2, "0::/slice/worker", files)
    assert count_refused_forks(tmp_path) == 3

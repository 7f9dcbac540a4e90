"""When the OOM guard is needed, and which process it kills."""

import pytest

from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.machine.resources import Resources
from apps.runner.agent.oom_guard import KillCandidate, choose_victim, get_headroom_bytes, kernel_kills_whole_cgroup

V2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 1 0:27 / /cg rw - cgroup cgroup rw,memory"


@pytest.mark.parametrize(
    ("mounts", "cgroup", "files", "expected"),
    [
        (V2, "0::/", {"cg/memory.oom.group": 1}, True),
        (V2, "0::/", {"cg/memory.oom.group": 0}, False),
        (V2, "0::/pod/worker", {"cg/pod/memory.oom.group": 1, "cg/pod/worker/memory.oom.group": 0}, True),
        (V2, "0::/pod/worker", {"cg/pod/other/memory.oom.group": 1, "cg/pod/worker/memory.oom.group": 0}, False),
        (V1, "4:memory:/", {"cg/memory.limit_in_bytes": 1}, False),
    ],
    ids=["kubernetes", "singleProcessOOMKill", "a parent", "a neighbour", "cgroup v1"],
)
def test_memory_oom_group_is_read_from_this_cgroup_and_its_parents(tmp_path, mounts, cgroup, files, expected):
    for name, text in {"proc/self/mountinfo": mounts, "proc/self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert kernel_kills_whole_cgroup(tmp_path) is expected


@pytest.mark.parametrize(("limit_mb", "reserve_mb"), [(2000, 150), (4000, 300), (64000, 512)])
def test_the_reserve_is_below_the_margin_at_which_starts_stop(limit_mb, reserve_mb):
    assert get_headroom_bytes(Resources(2, limit_mb * MB, reserve_mb * MB), margin=0.1) == pytest.approx(0)


@pytest.mark.parametrize(
    ("renderers_mb", "others_mb", "victim_mb"),
    [([90, 300, 200], [900], 300), ([90], [2500, 300], 2500), ([], [300, 200], 300), ([], [200], None)],
)
def test_the_largest_renderer_is_chosen_unless_another_process_is_far_larger(renderers_mb, others_mb, victim_mb):
    candidates = [KillCandidate(ProcessRef(1, 0), size * MB, size in renderers_mb) for size in renderers_mb + others_mb]
    victim = choose_victim(candidates, 4000 * MB)
    assert (victim and victim.private_bytes // MB) == victim_mb

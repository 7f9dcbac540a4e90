"""Find a host's process to inject a fault into. All come from the fleet's own database, by PID and start time."""

import contextlib
from pathlib import Path

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.faults.leftovers import refs

ROLES = ("renderer", "busy worker", "driver", "browser", "idle worker", "queue reader")


def find(system, host, role):
    """The processes that have the role now, and are not frozen already. For Playwright's, see `find_driver`."""
    with contextlib.suppress(psutil.Error, OSError):
        if role in ("idle worker", "queue reader"):
            candidates = _idle_workers(system, host)[role]
        else:
            candidates = [process for group in _busy_groups(system, host) for process in _of_group(group, role)]
        return [process for process in candidates if process.status() != psutil.STATUS_STOPPED]
    return []


def find_driver(system, group_id):
    """Return the driver of an active group, if it has one and none of the group's processes is frozen."""
    for (recorded,) in system.sql("SELECT processes FROM fleet_group WHERE id = %s AND state = 'active'", [group_id]):
        group = refs(recorded)
        is_frozen = any(ref.status() == psutil.STATUS_STOPPED for ref in processes.get_process_tree(group))
        if len(group) == 3 and all(ref.status() for ref in group) and not is_frozen:
            return group[1].find()
    return None


def helpers(browser, kind):
    """The browser's child processes of one `--type`."""
    family = filter(None, map(ProcessRef.find, processes.get_process_tree([browser])))
    return [process for process in family if f"--type={kind}" in " ".join(process.cmdline())]


def _busy_groups(system, host):
    rows = system.sql(
        """
        SELECT grp.processes FROM fleet_group grp JOIN fleet_host host ON host.id = host_id
        WHERE host.name = %s AND EXISTS (SELECT FROM jobs_lease WHERE group_id = grp.id AND ended_at IS NULL)
        ORDER BY grp.id
        """,
        [host],
    )
    groups = [refs(recorded) for (recorded,) in rows]
    # The driver may be frozen: the clean-up after a worker or a browser has to kill that one too.
    return [group for group in groups if _is_awake(group[0]) and _is_awake(group[-1])]


def _is_awake(ref):
    return (process := ref.find()) and process.status() != psutil.STATUS_STOPPED


def _of_group(group, role):
    if role == "renderer":
        return helpers(group[-1], "renderer")
    return filter(None, [group[{"busy worker": 0, "browser": -1}[role]].find()])


def _idle_workers(system, host):
    """One idle worker holds the queue's lock and reads its pipe. The others wait for that lock."""
    ((recorded,),) = system.sql("SELECT processes FROM fleet_host WHERE name = %s", [host])
    clusters = filter(None, map(ProcessRef.find, refs(recorded)[1:2]))
    members = [member for cluster in clusters for sentinel in cluster.children() for member in sentinel.children()]
    waits = {
        member: _proc(member, "wchan") for member in members if member.num_threads() == 1 and not member.children()
    }
    # django-q2's monitor reads a pipe too: that of the results, which was made later and has the higher descriptor.
    readers = sorted((member for member in waits if "pipe" in waits[member]), key=_descriptor)
    return {"idle worker": [member for member in waits if "futex" in waits[member]], "queue reader": readers[:-1]}


def _proc(process, name):
    return Path(f"/proc/{process.pid}/{name}").read_text()


def _descriptor(process):
    """The first argument of the call that it waits in."""
    call = _proc(process, "syscall").split()
    if len(call) < 2:
        raise OSError("it has woken since")
    return int(call[1], 16)

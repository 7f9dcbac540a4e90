"""Find processes, folders and files that should have been cleaned up. Each function yields a message for each."""

import contextlib
import io
from pathlib import Path

import psutil
from PIL import Image

from apps.core.system import processes
from apps.core.system.processes import ProcessRef


def refs(recorded):
    return [ProcessRef(*process) for process in recorded]


def of_closed_groups(system):
    """Yield what closed groups have left. A worker closes its group just before it exits, so it is not checked."""
    for group, recorded, folder in system.sql("SELECT id, processes, folder FROM fleet_group WHERE state = 'closed'"):
        yield from (f"process {ref.pid} of the closed group {group}" for ref in refs(recorded)[1:] if ref.find())
        if Path(folder).exists():
            yield f"{folder} of the closed group {group}"


def on_machine(machine, eldest):
    """Yield leftovers of a machine at rest. Only open groups and non-browser descendants of `eldest` may run."""
    running = machine.processes()
    groups = machine.sql("SELECT processes FROM fleet_group WHERE state <> 'closed'")
    of_groups = set(processes.get_process_tree(ref for (recorded,) in groups for ref in refs(recorded)))
    descendants = set(processes.get_process_tree([ProcessRef.of(eldest.pid)]))
    for ref in running:
        with contextlib.suppress(psutil.Error):
            if not (process := ref.find()):
                continue
            name = f"{ref.pid} ({' '.join(process.cmdline())[:100]})"
            is_browsers = "/loadline-group-" in process.cwd() + process.environ().get("TMPDIR", "")
            if ref not in of_groups and (is_browsers or ref not in descendants):
                yield f"the orphan {name}"
            if process.status() == psutil.STATUS_STOPPED:
                yield f"the frozen process {name}"
            yield from (f"a zombie of {name}" for child in process.children() if child.status() == psutil.STATUS_ZOMBIE)
    yield from (f"the temporary file {path}" for path in machine.tmp.iterdir())


def in_storage(system, stored_keys):
    named = {key for (key,) in system.sql("SELECT key FROM jobs_artifact")}
    yield from (f"the file {key}, which no artifact names" for key in stored_keys - named)
    yield from (f"the artifact {key}, which has no file" for key in named - stored_keys)


def unreadable(api, job, name, size):
    """Download an artifact as its submitter would, and check that it is a complete picture."""
    response = api.get(f"jobs/{job}/artifacts/{name}")
    try:
        Image.open(io.BytesIO(response.content)).load()
    except OSError as error:
        yield f"{name} of {job} does not open, with status {response.status_code}: {error}"
    else:
        if len(response.content) != size:
            yield f"{name} of {job} has {len(response.content)} bytes, and not {size}"

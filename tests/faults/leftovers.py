"""What must not be left on a machine or in storage. Each function yields a sentence for each thing that is."""

import contextlib
import io
from pathlib import Path

import psutil
from PIL import Image

from apps.core.system import processes
from apps.core.system.processes import ProcessRef


def refs(recorded):
    return [ProcessRef(*it) for it in recorded]


def of_closed_groups(system):
    """Holds at any moment. A group's own worker closes it just before it exits, so that one is not judged here."""
    for group, recorded, folder in system.sql("SELECT id, processes, folder FROM fleet_group WHERE state = 'closed'"):
        yield from (f"process {ref.pid} of the closed group {group}" for ref in refs(recorded)[1:] if ref.find())
        if Path(folder).exists():
            yield f"{folder} of the closed group {group}"


def on_machine(machine, eldest):
    """At rest, all that runs is an open group, or descends from `eldest` and is no driver or browser."""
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
            yield from (f"a zombie of {name}" for it in process.children() if it.status() == psutil.STATUS_ZOMBIE)
    yield from (f"the temporary file {path}" for path in machine.tmp.iterdir())


def in_storage(system, stored_keys):
    named = {key for (key,) in system.sql("SELECT key FROM jobs_artifact")}
    yield from (f"the file {key}, which no artifact names" for key in stored_keys - named)
    yield from (f"the artifact {key}, which has no file" for key in named - stored_keys)


def unreadable(api, job, name, size):
    """Downloads an artifact as its submitter would. Every one of the load's is a picture."""
    answer = api.get(f"jobs/{job}/artifacts/{name}")
    try:
        Image.open(io.BytesIO(answer.content)).load()
    except OSError as error:
        yield f"{name} of {job} does not open, with status {answer.status_code}: {error}"
    else:
        if len(answer.content) != size:
            yield f"{name} of {job} has {len(answer.content)} bytes, and not {size}"

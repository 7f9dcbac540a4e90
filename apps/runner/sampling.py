"""Reading the host and its groups from outside."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress

import psutil
from django.conf import settings

from apps.browser.resources import read_resources
from apps.core import processes
from apps.core.processes import ProcessRef
from apps.fleet.models import Group, GroupState
from apps.fleet.pressure import Sample


def sample(groups: Iterable[Group]) -> Sample:
    return Sample(
        read_resources(),
        min(_free_bytes()),
        max((group.start_latency_s for group in groups if group.state == GroupState.ACTIVE), default=0),
    )


def _free_bytes() -> Iterator[int]:
    for folder in settings.WATCHED_FOLDERS:
        with suppress(OSError):  # a shared folder that has gone must not end every host's agent
            yield shutil.disk_usage(folder).free


def residual_bytes(group: Group, *, is_idle: bool) -> int:
    """The memory that no job's end gives back. Renderers end with their contexts, so they count only at rest."""
    total = 0
    for process in filter(None, map(ProcessRef.find, processes.family(group.process_refs))):
        with suppress(psutil.Error):
            if is_idle or "--type=renderer" not in " ".join(process.cmdline()):
                # PSS counts shared pages once. macOS has none.
                total += process.memory_full_info().pss if psutil.LINUX else process.memory_info().rss
    return total

"""The django-q2 task that runs one group. It imports Playwright, so only a cluster may import it."""

import asyncio
import gc
import os
import sys

from django.conf import settings
from django.db import connection

from apps.core import logs
from apps.core.system.processes import ProcessRef
from apps.fleet import groups
from apps.fleet.models import Group
from apps.runner.worker.loop import Worker


def run_group(group_id: int) -> None:
    """Run a pending group until it closes, unless another worker has started it."""
    group = Group.objects.select_related("host", "release").get(pk=group_id)
    logs.set_process_fields(host=group.host.name, group=group.pk)
    is_ours = groups.start(group, ProcessRef.of(os.getpid()))
    connection.close()
    if is_ours:
        sys.path.append(str(settings.FUNCTIONS))
        gc.freeze()  # a full collection would walk all of Django, and copy the pages that it shares with the cluster
        gc.set_threshold(10_000)  # most of a job's objects live until its context closes
        asyncio.run(Worker(group).run())

import os
from datetime import timedelta

import psutil
from django.db.models.functions import Now

from apps.notifications.models import Delivery, Lane, Term
from apps.notifications.queue import lane_supervisor, lanes
from tests.apps.notifications.support import happen, subscribe


def test_one_supervisor_runs_a_cluster_and_only_while_there_is_work(admin, monkeypatch):
    monkeypatch.setattr(lanes, "LEASE", timedelta())
    monkeypatch.setattr(lane_supervisor, "TERM_LEASE", timedelta(hours=1))
    me = psutil.Process(os.getpid())
    before, supervisors = (
        set(me.children()),
        [
            lane_supervisor.LaneSupervisor(start_delay_s=3600),
            lane_supervisor.LaneSupervisor(),
            lane_supervisor.LaneSupervisor(),
        ],
    )

    def clusters():
        for supervisor in supervisors * 2:
            supervisor.supervise()
        return len(set(me.children()) - before)

    subscribe()
    assert clusters() == 0
    happen()
    assert (clusters(), Term.objects.get().number) == (1, 1)
    Delivery.objects.all().delete()
    assert clusters() == 1
    Lane.objects.update(leased_until=Now() - lane_supervisor.IDLE_TIMEOUT)
    assert clusters() == 0

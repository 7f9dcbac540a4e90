"""The SQL form of "a live host" selects the same hosts as `hosts.live()`."""

from datetime import timedelta

from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.fleet import hosts, sql
from apps.fleet.models import HEARTBEAT_TIMEOUT, Host, HostState
from tests.support.factories.records import add_host

MARGIN = timedelta(seconds=5)


def test_live_host(admin):
    ages = {"recent": HEARTBEAT_TIMEOUT - MARGIN, "silent": HEARTBEAT_TIMEOUT}
    for state in HostState:
        for label in ages:
            Host.objects.filter(pk=add_host(f"{state}-{label}").pk).update(state=state)
    for label, age in ages.items():
        Host.objects.filter(name__endswith=label).update(heartbeat_at=Now() - age)

    by_sql = {name for (name,) in raw_sql.fetch_all(f"SELECT name FROM fleet_host host WHERE {sql.HOST_IS_LIVE}")}
    assert by_sql == {host.name for host in hosts.live()} == {"ready-recent", "standby-recent"}

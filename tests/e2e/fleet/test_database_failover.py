"""Web and a worker meet a PostgreSQL in recovery at the database's address, and resume once it is promoted."""

import httpx
import pytest

from tests.support.fleet import Fleet
from tests.support.system import PATIENCE_S, free_port, status_of
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

JOB = {"html": "<h1>Hello</h1>"}


def get(url, **options):
    return httpx.get(url, timeout=PATIENCE_S, trust_env=False, **options)


def test_a_fleet_reports_a_standby_and_resumes_after_its_promotion():
    with Fleet() as fleet:
        probe = f"127.0.0.1:{free_port()}"
        worker = fleet.start_worker("one", "--probe", probe)
        fleet.wait_ready("one")
        assert fleet.api.post("content", json=JOB).status_code == 200

        fleet.stop_database()
        (fleet.front.database.path / "postgres" / "standby.signal").touch()
        fleet.start_database()
        assert fleet.sql("SELECT pg_is_in_recovery()") == [(True,)]

        until(lambda: "read-only" in get(f"{fleet.url}/readyz").text, PATIENCE_S)
        responses = [
            get(f"{fleet.url}/readyz"),
            get(f"{fleet.url}/healthz"),
            get(f"{fleet.url}/admin/", cookies={"loadline_session": "x" * 32}),
            fleet.api.get("jobs"),
            fleet.api.post("content", json=JOB),
            get(f"http://{probe}/readyz"),
        ]
        assert [(response.status_code, "read-only" in response.text) for response in responses] == [(503, True)] * 6
        assert status_of(f"http://{probe}/healthz") == 200
        activities = [(fleet.front, "LISTEN loadline_events")]
        activities += [(worker, name) for name in ("The agent", "The task queue", "LISTEN loadline_work")]
        for machine, activity in activities:
            line = f"{activity} stopped on a database error, and will retry: The database server is read-only"
            until(lambda machine=machine, line=line: line in machine.output, PATIENCE_S)

        assert fleet.sql("SELECT pg_promote()") == [(True,)]
        for machine, activity in activities:
            until(lambda machine=machine, name=activity: f"{name} has resumed" in machine.output, PATIENCE_S)
        until(lambda: status_of(f"{fleet.url}/readyz") == 200, PATIENCE_S)
        assert "Hello" in fleet.api.post("content", json=JOB).text
        assert (fleet.web.poll(), worker.process.poll()) == (None, None)

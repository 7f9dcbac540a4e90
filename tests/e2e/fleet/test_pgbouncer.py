"""A fleet whose only way to PostgreSQL is Debian's PgBouncer."""

import pytest

from tests.support.fleet import Fleet
from tests.support.servers.pgbouncer import pgbouncer
from tests.support.system import free_port

pytestmark = pytest.mark.acceptance


def url_setting(port):
    return {"LOADLINE_DATABASE_URL": f"postgres://loadline@127.0.0.1:{port}/postgres"}


def test_a_fleet_works_in_session_mode_and_refuses_transaction_mode():
    with Fleet(web=False) as fleet, pgbouncer(fleet.front.database, default_pool_size=50) as port:
        with pgbouncer(fleet.front.database, pool_mode="transaction") as wrong_port:
            for command in (("web", "--bind", f"127.0.0.1:{free_port()}"), ("worker", "--host", "one"), ("migrate",)):
                refused = fleet.cli(*command, env=url_setting(wrong_port), check=False)
                assert (refused.returncode, len(refused.stderr.splitlines())) == (1, 1), refused.stderr
                assert "set pool_mode = session" in refused.stderr
        assert fleet.sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]

        fleet.front.env |= url_setting(port)
        fleet.front.relay.refuse()
        fleet.start_web()
        worker = fleet.start_worker("one", env=url_setting(port))
        worker.relay.refuse()
        fleet.wait_ready("one")
        for number in range(6):  # enough for psycopg to prepare the statements of a job
            assert f"Job {number}" in fleet.api.post("content", json={"html": f"<h1>Job {number}</h1>"}).text
        for name in ("first.backup", "second.backup"):  # the second needs the advisory locks that the first held
            fleet.cli("backup", name, "--without-browsers", env={"LOADLINE_BACKUP_PASSPHRASE": "correct horse battery"})
        assert "database error" not in fleet.output

        for process in (worker.process, fleet.web):
            process.terminate()
            assert process.wait() == 0

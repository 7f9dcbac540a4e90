"""Several machines on this one: an external PostgreSQL, S3, `loadline web`, and workers that share nothing else."""

import contextlib
import secrets
import signal
import tempfile
from pathlib import Path

import psutil

from apps.core.system import processes
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from tests.support import database_template
from tests.support.servers.aws import AWS_ENV
from tests.support.servers.relay import Relay
from tests.support.servers.s3 import S3
from tests.support.system import PATIENCE_S, System, status_of
from tests.support.waiting import until


class Machine(System):
    """A machine with its own data folder, temporary folder, and `relay` to the database."""

    def __init__(self, database, env):
        self.relay = Relay(database.sockets / ".s.PGSQL.5432")
        url = f"postgres://loadline@127.0.0.1:{self.relay.port}/postgres"
        super().__init__(env={"LOADLINE_DATABASE_URL": url, **env}, up=False)
        self.database = database
        self.process = None
        """The latest `loadline worker` here."""

    def __exit__(self, *failure):
        self.relay.heal()
        try:
            if not failure[0]:
                self.signal_all(signal.SIGCONT)
                if self.process and self.process.poll() is None:
                    self.process.terminate()
                    assert self.process.wait(PATIENCE_S) == 0, self.output
        except BaseException:
            self._clean_up()
            raise
        else:
            super().__exit__(*failure)
        finally:
            self.relay.close()

    def signal_all(self, number):
        """Signal every process of this machine, including orphans. SIGSTOP freezes it, and SIGCONT thaws it."""
        for ref in self.processes():
            with contextlib.suppress(psutil.Error):
                if process := ref.find():
                    process.send_signal(number)

    def power_off(self):
        while left := self.processes():
            processes.kill(left)


class Fleet:
    """`with Fleet() as fleet:` starts the database, S3 and web. On leaving, all must stop cleanly and leave nothing.

    `front` is web's machine, where `cli` runs too. `storage` is the S3 server, and `postgres` the database's.
    """

    def __init__(self, *, env=None, web=True):
        self.workers = {}
        self.web = None
        self._env = env or {}
        self._starts_web = web

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ll-db-", dir="/tmp"))).resolve()
            self._database = DataFolder(folder)
            self._database.create()
            if self._starts_web:
                database_template.copy_to(self._database)
            self.postgres = EmbeddedPostgres(self._database)
            self._database_in_use = stack.enter_context(contextlib.ExitStack())
            self.start_database()
            self.storage = stack.enter_context(S3())
            self.env = {
                **AWS_ENV,
                "LOADLINE_SECRET_KEY": secrets.token_urlsafe(48),
                "LOADLINE_STORAGE_URL": self.storage.url(),
                **self._env,
            }
            self.front = stack.enter_context(Machine(self._database, self.env))
            self.url, self.cli, self.sql = self.front.url, self.front.cli, self.front.sql
            self._machines = stack.enter_context(contextlib.ExitStack())
            if self._starts_web:
                self.start_web()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        if not failure[0]:
            self._stack.callback(self._repair)
        self._stack.__exit__(*failure)

    def _repair(self):
        """Restore the storage and the database, which the machines need for a clean stop."""
        self.storage.relay.heal()
        self.postgres.ensure_running()

    @property
    def api(self):
        return self.front.api

    def machine(self, env=None):
        """Return another machine with the fleet's settings, on which nothing runs yet."""
        return self._machines.enter_context(Machine(self._database, self.env | (env or {})))

    def start_web(self):
        """Start web, always on the same port, and wait until it responds."""
        self.web = self.front.spawn("web", "--bind", f"127.0.0.1:{self.front.port}")
        until(lambda: self.web.poll() is not None or self.health() == 200, PATIENCE_S)
        assert self.web.poll() is None, self.front.output_of(self.web)
        return self.web

    def health(self):
        return status_of(f"{self.url}/healthz")

    def start_worker(self, name, *flags, env=None):
        """Start a worker without waiting. A known name restarts on its machine. `env` is for this start."""
        if name not in self.workers:
            self.workers[name] = self.machine()
        worker = self.workers[name]
        worker.process = worker.spawn("worker", "--host", name, *flags, env=env)
        return worker

    def wait_ready(self, *names):
        """Wait until each host's latest agent has registered and completed its first job."""
        for name in names:
            until(lambda name=name: self._is_ready(name), PATIENCE_S)

    def _is_ready(self, name):
        worker = self.workers[name]
        assert worker.process.poll() is None, worker.output
        rows = self.sql("SELECT processes FROM fleet_host WHERE name = %s AND state = 'ready'", [name])
        return any(pid == worker.process.pid for (recorded,) in rows for pid, *_ in recorded)

    def start_database(self):
        self._database_in_use.enter_context(self.postgres.in_use())

    def stop_database(self):
        self._database_in_use.close()

    def restart_database(self):
        self.stop_database()
        self.start_database()

    def stored_keys(self):
        """The artifacts' keys, without the marker that says whose storage it is."""
        return self.storage.keys() - {"loadline-storage"}

    @property
    def output(self):
        machines = {"web": self.front, **self.workers}
        return "\n".join(f"=== {name}\n{machine.output}" for name, machine in machines.items())

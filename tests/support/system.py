"""Start a whole Loadline and use it as a user does: as processes, over HTTP and from the command line."""

import atexit
import contextlib
import functools
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import psycopg

from apps.core.system import files, processes
from apps.core.system.processes import ProcessRef
from controlplane.config.data_folder import DataFolder
from tests.support import database_template
from tests.support.waiting import until

CHECKOUT = Path(__file__).resolve().parents[2]
LOADLINE = (sys.executable, str(CHECKOUT / "manage.py"))
PATIENCE_S = 120


def free_port():
    """Return a port below the kernel's ephemeral range, so that no outgoing connection takes it during a restart.

    This process holds the UDP port of that number until it exits, which keeps other tests from choosing it too.
    """
    while True:
        address = "127.0.0.1", 15000 + secrets.randbelow(15000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(address)
            socket.create_server(address).close()
            atexit.register(stack.pop_all().close)
            return address[1]


def status_of(url):
    """Return the status of a GET, or None if nothing listens."""
    with contextlib.suppress(httpx.TransportError):
        # There is no TLS, and loading the authorities' certificates would cost more than the request.
        return httpx.get(url, timeout=PATIENCE_S, trust_env=False, verify=False).status_code
    return None


class System:
    """`with System() as system:` starts `loadline up`. On leaving, it must stop cleanly and leave nothing behind.

    `start` gives a new data folder a migrated database, unless the start is to be `from_nothing`, as a user's first is.
    """

    def __init__(self, *, env=None, command=LOADLINE, data="data", up=True, from_nothing=False):
        self.root = Path(tempfile.mkdtemp(prefix="ll-", dir="/tmp")).resolve()
        self.data = self.root / data
        self.database = DataFolder(self.data)
        self.tmp = self.root / "tmp"
        self.tmp.mkdir()
        # Under root the browser is another user, and needs a way to the temporary folders.
        self.root.chmod(0o711)
        self.tmp.chmod(0o1777)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            **{k: v for k, v in os.environ.items() if k == "LOADLINE_BROWSER" or not k.startswith("LOADLINE_")},
            "LOADLINE_DATA": str(self.data),
            "TMPDIR": str(self.tmp),
            **(env or {}),
        }
        self.launcher = None
        self.banner = ""
        self.command = command
        self._up = up
        self._from_nothing = from_nothing
        self._others = set(psutil.process_iter())
        self._logs = {}
        self._seen = set()
        self._group_folders = set()

    def __enter__(self):
        try:
            return self.start() if self._up else self
        except BaseException:
            self._clean_up()
            raise

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self._track_processes()
                for process in reversed(self._logs):
                    if process is not self.launcher and process.poll() is None:
                        process.terminate()
                        process.wait(PATIENCE_S)
                if self.launcher and self.launcher.poll() is None:
                    assert self.stop() == 0
                self.assert_nothing_left()
        finally:
            self._clean_up()

    def start(self):
        """Starts `loadline up` and waits for its banner."""
        if not (self._from_nothing or self.data.exists() or self.env.get("LOADLINE_DATABASE_URL")):
            database_template.copy_to(self.database)
        self.launcher = self.spawn("up", "--port", self.port)
        until(lambda: "Ctrl-C stops" in self.output_of(self.launcher) or self.launcher.poll() is not None, PATIENCE_S)
        self.banner = self.output_of(self.launcher)
        assert self.launcher.poll() is None, self.banner
        self._track_processes()
        return self

    def stop(self, number=signal.SIGTERM):
        """Signals the launcher, and returns its exit status."""
        self._track_processes()
        self.launcher.send_signal(number)
        return self.launcher.wait(PATIENCE_S)

    def kill(self, everything=False):
        """`kill -9` of the launcher alone, or of every process of this system."""
        self.stop(signal.SIGKILL)
        while everything and (left := self.processes()):
            processes.kill(left)

    def restart(self):
        assert self.stop() == 0
        return self.start()

    def spawn(self, *args, env=None):
        """Starts a command and does not wait for it. Its output is kept, and it is stopped on leaving."""
        log = self.root / f"{len(self._logs)}-{args[0]}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [*self.command, *map(str, args)],
                env=self.env | (env or {}),
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._logs[process] = log
        self._seen.add(ProcessRef.of(process.pid))
        return process

    def start_worker(self, name, *flags):
        return self.spawn("worker", "--host", name, *flags)

    def cli(self, *args, input=None, check=True, env=None, timeout=PATIENCE_S):
        """Runs a command in `root` and returns its CompletedProcess, with text. It must succeed, if `check`."""
        done = subprocess.run(
            [*self.command, *map(str, args)],
            env=self.env | (env or {}),
            cwd=self.root,
            input=input or "",
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, done.stderr
        return done

    def token(self, user="admin"):
        return self.cli("token", user).stdout.strip()

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        # A kept connection would not survive a restart.
        limits = httpx.Limits(max_keepalive_connections=0)
        return httpx.Client(
            base_url=f"{self.url}/api/v1/", headers=headers, timeout=PATIENCE_S, limits=limits, trust_env=False
        )

    @functools.cached_property
    def api(self):
        """The REST API as the admin: `system.api.post("jobs", json=...)`."""
        header = self.data / "authorization-header"  # `up` writes it, because its banner goes to a file
        return self.client(header.read_text().split()[-1] if header.name in self.banner else self.token())

    def shown(self, label):
        """A value of the latest banner, such as "Password" or "First job"."""
        return re.search(rf"^  {label}: +(.+?)( \(shown only this once\))?$", self.banner, re.MULTILINE)[1]

    def sql(self, query, params=None):
        """The rows, as tuples. The database must be running."""
        sockets = str(self.database.sockets)
        with psycopg.connect(host=sockets, port=5432, user="loadline", dbname="postgres", autocommit=True) as database:
            cursor = database.execute(query, params)
            return cursor.fetchall() if cursor.description else []

    def part(self, name):
        """The running "web", "worker" or "postgres" of `up`, as a psutil.Process, or None."""
        process = files.read_pid_file(
            self.data / "run" / ("postgres.json" if name == "postgres" else f"up-{name}.json")
        )
        return process and process.find()

    def output_of(self, process):
        return self._logs[process].read_text(errors="replace")

    @property
    def output(self):
        return "\n".join(f"--- {log.name}\n{self.output_of(process)}" for process, log in self._logs.items())

    def processes(self):
        """Every running process of this system, orphans too."""
        self._track_processes()
        return [ref for ref in self._seen if ref.find()]

    def assert_nothing_left(self):
        processes.wait_for_exit(self.processes(), 10)
        assert not [process.cmdline() for ref in self.processes() if (process := ref.find())]
        assert not list(self.tmp.iterdir())
        assert not [folder for folder in self._group_folders if folder.exists()]
        assert not DataFolder(self.data).sockets.exists()

    def _track_processes(self):
        # An orphan is recognised by this system's random folder, which is its TMPDIR or its working folder.
        for process in set(psutil.process_iter()) - self._others:
            with contextlib.suppress(psutil.Error, OSError):
                places = (process.environ().get("TMPDIR", "/"), process.cwd())
                if any(Path(place).is_relative_to(self.root) for place in places) and process.pid != os.getpid():
                    self._seen.add(ProcessRef.of(process.pid))
        self._seen = set(processes.get_process_tree(self._seen))
        for process in filter(None, map(ProcessRef.find, self._seen)):
            with contextlib.suppress(psutil.Error, OSError):
                if (folder := Path(process.environ().get("TMPDIR", "/"))).name.startswith("loadline-group-"):
                    self._group_folders.add(folder)

    def _clean_up(self):
        print(self.output)  # pytest shows it if the test has failed
        if "api" in vars(self):
            self.api.close()
        processes.kill(self.processes())
        for process in self._logs:
            process.wait()
        for folder in (DataFolder(self.data).sockets, *self._group_folders):
            shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(self.root)

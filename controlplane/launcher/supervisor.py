"""The process supervisor of `loadline up`: starts web and the worker, restarts them, and stops them in order."""

import contextlib
import os
import runpy
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apps.core.errors import Unavailable
from apps.core.system import files, processes
from apps.core.system.forking import ForkedProcess
from controlplane.launcher.embedded_postgres import EmbeddedPostgres

LOADLINE = (sys.executable, "-m", "controlplane")
# Children start in this folder, so that `-m` finds this Loadline and not an `apps` in the user's working folder.
ROOT = Path(__file__).resolve().parents[2]
_TICK_S = 0.05
_CHECK_S = 5
_DUPLICATE_SIGNAL_S = 0.5


def print_status(message: str) -> None:
    # The terminal may be gone, and that must not interrupt a stop.
    with contextlib.suppress(OSError):
        print(message, file=sys.stderr, flush=True)


@dataclass
class Backoff:
    """Exponential backoff, which resets after a minute without a failure."""

    delay_s: float = 0
    due: float = 0

    def failed(self, now: float) -> None:
        self.delay_s = 0.25 if now - self.due > 60 else min(max(self.delay_s * 2, 0.25), 15)
        self.due = now + self.delay_s


@dataclass
class Service:
    """A `loadline` command in a forked child. It has its own session, so that Ctrl-C reaches only the supervisor."""

    name: str
    arguments: Sequence[str]
    pid_file: Path
    stop_s: float
    child: ForkedProcess | None = None
    backoff: Backoff = field(default_factory=Backoff)
    # Its descendants are tracked, because they can no longer be found through it once it has died.
    tree: processes.ProcessTree = field(default_factory=processes.ProcessTree)

    def start(self) -> None:
        self.child = ForkedProcess(" ".join(["loadline", *self.arguments]), self._run_command)
        self.tree.add(files.write_pid_file(self.pid_file, self.child.pid))

    def _run_command(self) -> None:
        os.chdir(ROOT)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the banner
        sys.argv[1:] = self.arguments
        runpy.run_module("controlplane", run_name="__main__")

    def stop_leftover(self) -> None:
        if files.read_pid_file(self.pid_file):
            print_status(
                f"Stopping {self.name}, which an earlier start left running. That takes up to {self.stop_s:g} s."
            )
        self.stop()

    def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Stop the process in the PID file, which may be one that a killed supervisor left."""
        if process := files.read_pid_file(self.pid_file):
            self.tree.add(process)
            self.tree.refresh()
            process.kill(signal.SIGTERM)
            process.kill(signal.SIGCONT)
            deadline = time.monotonic() + self.stop_s
            hurried = False
            while not processes.wait_for_exit([process], _TICK_S) and time.monotonic() < deadline:
                if not hurried and (hurried := hurry()):
                    process.kill(signal.SIGTERM)
                    deadline = min(deadline, time.monotonic() + 10)
        processes.kill(self.tree.members)
        if self.child:
            self.child.poll()
        self.pid_file.unlink(missing_ok=True)


class Supervisor:
    """Keeps the services and the embedded database running. Services stop in the order given."""

    def __init__(self, services: Sequence[Service], database: EmbeddedPostgres | None) -> None:
        self._services = services
        self._database = database
        self._database_backoff = Backoff()
        self._stop_requested_at: float | None = None
        self._hurry = False

    def run(self, starting: Callable[[], bool]) -> None:
        """Run until a stop signal, restarting services that die. While `starting()`, a death is an error instead."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            signal.signal(signal.SIGHUP, self._on_signal)
        try:
            with _signal_socket() as signals:
                while self._stop_requested_at is None:
                    fatal = starting()
                    for service in self._services:
                        self._keep_running(service, fatal)
                    self._ensure_database()
                    for service in self._services:
                        service.tree.refresh()
                    self._sleep(signals)
            print_status("Stopping. Running jobs get up to 30 s to finish; Ctrl-C again stops sooner.")
        finally:
            for service in self._services:
                service.stop(lambda: self._hurry)

    def _on_signal(self, *_: object) -> None:
        # One signal can arrive twice: sent to the process group, and forwarded by make or timeout.
        if self._stop_requested_at is None:
            self._stop_requested_at = time.monotonic()
        elif time.monotonic() - self._stop_requested_at > _DUPLICATE_SIGNAL_S:
            self._hurry = True

    def _keep_running(self, service: Service, fatal: bool) -> None:
        if service.child is None:
            if time.monotonic() >= service.backoff.due and self._ensure_database():
                service.start()
        elif (status := service.child.poll()) is not None:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            if fatal:
                raise Unavailable(f"Could not start: {service.name} {how}.")
            service.child = None
            service.backoff.failed(time.monotonic())
            print_status(f"loadline: {service.name} {how}. Restarting it in {service.backoff.delay_s:g} s.")

    def _ensure_database(self) -> bool:
        if self._database is None or self._database.process():
            return True
        if time.monotonic() >= self._database_backoff.due:
            print_status("loadline: the database stopped. Restarting it.")
            try:
                self._database.ensure_running()
            except (Unavailable, OSError) as failure:
                print_status(f"loadline: {failure}")
            self._database_backoff.failed(time.monotonic())
        return self._database.process() is not None

    def _sleep(self, signals: socket.socket) -> None:
        """Sleep until a signal arrives, including SIGCHLD, or until the next check is due."""
        is_waiting = any(service.child is None for service in self._services)
        is_signalled = select.select([signals], [], [], _TICK_S if is_waiting else _CHECK_S)[0]
        if is_signalled and signal.SIGCHLD in signals.recv(4096):
            processes.reap_orphans({service.child.pid for service in self._services if service.child})


@contextlib.contextmanager
def _signal_socket() -> Iterator[socket.socket]:
    """Yield a socket that receives the number of each signal."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(-1)

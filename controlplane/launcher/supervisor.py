"""Keeps the parts of `loadline up` running, and stops them in order."""

import contextlib
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

import psutil

from apps.core.errors import Unavailable
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from controlplane import files
from controlplane.launcher.embedded_postgres import EmbeddedPostgres

# Children start here, so that `-m` finds this Loadline and not some `apps` in the folder that the user is in.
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
    """Waits longer after each failure, and forgets them after a minute without one."""

    delay_s: float = 0
    due: float = 0

    def failed(self, now: float) -> None:
        self.delay_s = 0.25 if now - self.due > 60 else min(max(self.delay_s * 2, 0.25), 15)
        self.due = now + self.delay_s


@dataclass
class Service:
    """A Loadline command in a session of its own, so that Ctrl-C reaches only the supervisor."""

    name: str
    command: Sequence[str]
    record: Path
    stop_s: float
    child: subprocess.Popen[bytes] | None = None
    backoff: Backoff = field(default_factory=Backoff)
    # What it started is remembered, because after its death nothing links those processes to it.
    family: processes.ProcessTree = field(default_factory=processes.ProcessTree)

    def start(self) -> None:
        self.child = subprocess.Popen(
            self.command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True
        )
        self.family.add(files.write_pid_file(self.record, self.child.pid))

    def stop_leftover(self) -> None:
        if (process := files.read_pid_file(self.record)) and process.find():
            print_status(
                f"Stopping {self.name}, which an earlier start left running. That takes up to {self.stop_s:g} s."
            )
        self.stop()

    def stop(self, hurry: Callable[[], bool] = lambda: False) -> None:
        """Also stops the one that a killed supervisor recorded."""
        if process := files.read_pid_file(self.record):
            self.family.add(process)
            self.family.refresh()
            _send_signal(process, signal.SIGTERM)
            _send_signal(process, signal.SIGCONT)
            deadline = time.monotonic() + self.stop_s
            hurried = False
            while not processes.wait_for_exit([process], _TICK_S) and time.monotonic() < deadline:
                if not hurried and (hurried := hurry()):
                    _send_signal(process, signal.SIGTERM)
                    deadline = min(deadline, time.monotonic() + 10)
        processes.kill(self.family.members)
        if self.child:
            self.child.poll()
        self.record.unlink(missing_ok=True)


class Supervisor:
    """Parts are given in the order in which they stop."""

    def __init__(self, parts: Sequence[Service], database: EmbeddedPostgres | None) -> None:
        self._parts = parts
        self._database = database
        self._database_backoff = Backoff()
        self._stop_requested_at: float | None = None
        self._hurry = False

    def run(self, starting: Callable[[], bool]) -> None:
        """Until a signal. While `starting()` a part's death is a failure to start; after that it is restarted."""
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup it stays ignored
            signal.signal(signal.SIGHUP, self._on_signal)
        try:
            with _signal_socket() as signals:
                while self._stop_requested_at is None:
                    fatal = starting()
                    for part in self._parts:
                        self._keep_running(part, fatal)
                    self._check_processes()
                    self._sleep(signals)
            print_status("Stopping. Running jobs get up to 30 s to finish; Ctrl-C again stops sooner.")
        finally:
            for part in self._parts:
                part.stop(lambda: self._hurry)

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        # One request can arrive twice: sent to the process group, and passed on by make or timeout.
        if self._stop_requested_at is None:
            self._stop_requested_at = time.monotonic()
        elif time.monotonic() - self._stop_requested_at > _DUPLICATE_SIGNAL_S:
            self._hurry = True

    def _keep_running(self, part: Service, fatal: bool) -> None:
        if part.child is None:
            if time.monotonic() >= part.backoff.due and self._ensure_database():
                part.start()
        elif (status := part.child.poll()) is not None:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            if fatal:
                raise Unavailable(f"Could not start: {part.name} {how}.")
            part.child = None
            part.backoff.failed(time.monotonic())
            print_status(f"loadline: {part.name} {how}. Restarting it in {part.backoff.delay_s:g} s.")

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

    def _check_processes(self) -> None:
        self._ensure_database()
        for part in self._parts:
            part.family.refresh()

    def _sleep(self, signals: socket.socket) -> None:
        """Until a signal, which a child's death is too, or until something is due."""
        is_waiting = any(part.child is None for part in self._parts)
        if select.select([signals], [], [], _TICK_S if is_waiting else _CHECK_S)[0] and signal.SIGCHLD in signals.recv(
            4096
        ):
            children = [part.child for part in self._parts]
            processes.reap_orphans({child.pid for child in children if child})


@contextlib.contextmanager
def _signal_socket() -> Iterator[socket.socket]:
    """A socket that receives the number of each signal."""
    heard, told = socket.socketpair()
    with heard, told:
        told.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
        try:
            yield heard
        finally:
            signal.set_wakeup_fd(-1)


def _send_signal(process: ProcessRef, number: int) -> None:
    if found := process.find():
        with contextlib.suppress(psutil.Error):
            found.send_signal(number)

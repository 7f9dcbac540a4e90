"""The child process of `loadline up` that migrates the database and prints the banner.

The launcher cannot do that itself: it forks the services, so it must have no thread and no database connection.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from apps.core.errors import Unavailable
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from controlplane.launcher.supervisor import ROOT

_STOP_S = 10


class StartupProcess:
    """The launcher's handle on the child, which sends a byte when the services may start and another when they have."""

    def __init__(self, command: Sequence[str]) -> None:
        self._socket, child_end = socket.socketpair()
        with child_end:
            self._child = subprocess.Popen(command, cwd=ROOT, stdin=child_end.fileno(), start_new_session=True)

    def wait_until_prepared(self) -> None:
        if self._socket.recv(1):
            return
        if (status := self._child.wait()) < 0:
            message = f"Could not start: the process that prepares the database was killed by signal {-status}."
            raise Unavailable(message)
        sys.exit(status or 1)  # the child has printed the error

    def starting(self) -> bool:
        return not select.select([self._socket], [], [], 0)[0]

    def close(self) -> None:
        tree = processes.get_process_tree([ProcessRef.of(self._child.pid)]) if self._child.poll() is None else []
        self._socket.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_STOP_S)
        processes.kill(tree)  # it may have been installing a browser


def exit_with_launcher() -> None:
    """Make the child stop when the launcher closes its socket or dies."""

    def wait() -> None:
        with contextlib.suppress(OSError):
            os.read(sys.stdin.fileno(), 1)
        signal.pthread_kill(main, signal.SIGTERM)

    main = threading.get_ident()
    threading.Thread(target=wait, daemon=True).start()


def report_step() -> None:
    with contextlib.suppress(OSError):
        os.write(sys.stdin.fileno(), b".")

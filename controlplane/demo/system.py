"""A `loadline up` of the demo's own, used as a user would use it, and removed afterwards."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx

from apps.core.errors import Unavailable
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.machine.browser_builds import find_or_install_browser
from controlplane.client.connection import Connection
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher.supervisor import ROOT

T = TypeVar("T")

READING_PERIOD_S = 0.5
"""A tenth of the usual, so that an incident takes one minute and not ten."""
DEFAULT_TIMEOUT_S = 180
"""For what takes seconds on a machine with nothing else to do."""

# Commands start here, so that `-m` finds this Loadline and not some `apps` in the folder that the user is in.
_TICK_S = 0.1
_POLL_S = 0.5
_STOP_S = 90


class Stopped(BaseException):
    """A signal has asked the demo to end."""


class ChapterFailed(Exception):
    """Something did not go as the story has it."""


def build_environment(inherited: Mapping[str, str], data: Path, browser: Path, password: str) -> dict[str, str]:
    """Nothing that could name a real system is passed on. libpq's PGHOSTADDR would outrank the database's socket."""
    return {name: value for name, value in inherited.items() if not name.startswith(("LOADLINE_", "PG"))} | {
        "LOADLINE_DATA": str(data),
        "LOADLINE_BROWSER": str(browser),
        "LOADLINE_ADMIN_PASSWORD": password,
        "LOADLINE_READING_PERIOD_S": str(READING_PERIOD_S),
        "LOADLINE_LOG_FORMAT": "text",
        "_LOADLINE_COOKIES": "loadline_demo",
    }


class DemoSystem:
    """A signal only sets a flag, which the next wait raises as Stopped. So none can cut a start or a removal short."""

    def __init__(self, port: str | None) -> None:
        wanted = ListenAddress("127.0.0.1", 0) if port is None else ListenAddress.parse(f"127.0.0.1:{port}", "--port")
        with wanted.listen("--port") as free:
            self.port: int = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.password = secrets.token_hex(8)
        self.browser = find_or_install_browser()
        self._is_stopped = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """It is started, and `wait_until_ready` tells when it can be used."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self.data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loadline-demo-"))).resolve()
            self.log = self.data / "demo.log"
            with self.log.open("wb") as log:
                self._up = self._spawn("up", "--port", str(self.port), stdin=subprocess.DEVNULL, output=log)
            self._family = [ProcessRef.of(self._up.pid)]
            stack.callback(self._stop)
            yield

    def wait_until_ready(self) -> None:
        try:
            self.until(self._is_ready, "Loadline was not ready")
            self.token = self.command("token", "admin").splitlines()[-1]
        except ChapterFailed as missed:
            raise Unavailable(f"{missed}{self._read_log_tail()}") from None
        # If `up` is killed, nothing links its parts to it any more.
        self._family = processes.get_process_tree(self._family)

    def ask(self, method: str, path: str, body: object = None, *, token: str | None = None) -> Any:
        """The API's answer, by default to the admin. It is sent once, since not every request is safe to repeat."""
        connection = Connection(self.url, token or self.token, 0, {}, None)
        try:
            return connection.send(method, path, _parse_json_response, {}, json=body)
        finally:
            connection.close()

    def command(self, *arguments: str, given: str = "") -> str:
        """Runs `loadline` with that standard input, and gives what it printed."""
        with tempfile.TemporaryFile(dir=self.data) as source, tempfile.TemporaryFile(dir=self.data) as output:
            source.write(given.encode())
            source.seek(0)
            with self._spawn(*arguments, stdin=source, output=output) as process:
                try:
                    self.until(lambda: process.poll() is not None, f"`loadline {arguments[0]}` had not ended", 600)
                finally:
                    process.terminate()
            output.seek(0)
            said = output.read().decode(errors="replace")
        if process.returncode:
            raise ChapterFailed(f"`loadline {arguments[0]}` failed: {said.strip()}")
        return said

    def until(self, find: Callable[[], T | None], failing: str, within_s: float = DEFAULT_TIMEOUT_S) -> T:
        deadline = time.monotonic() + within_s
        while not (found := find()):
            if time.monotonic() > deadline:
                raise ChapterFailed(f"{failing} after {within_s:g} s.")
            self.wait(_POLL_S)
        return found

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._is_stopped:
            if self._up.poll() is not None:
                raise Unavailable(f"The demo's Loadline has stopped.{self._read_log_tail()}")
            if time.monotonic() >= deadline:
                return
            time.sleep(_TICK_S)
        raise Stopped

    def _on_signal(self, *_: object) -> None:
        self._is_stopped = True

    def _spawn(self, *arguments: str, stdin: int | IO[bytes], output: IO[bytes]) -> subprocess.Popen[bytes]:
        """In a session of its own, so that Ctrl-C reaches only the demo."""
        return subprocess.Popen(
            [sys.executable, "-m", "controlplane", *arguments],
            cwd=ROOT,
            env=build_environment(os.environ, self.data, self.browser, self.password),
            stdin=stdin,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )

    def _is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/readyz", trust_env=False).is_success
        return False

    def _read_log_tail(self) -> str:
        """The log goes with the folder."""
        return "".join(f"\n  {it}" for it in self.log.read_text(errors="replace").splitlines()[-8:])

    def _stop(self) -> None:
        family = processes.get_process_tree(self._family)
        self._up.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._up.wait(_STOP_S)
        processes.kill(family)
        self._up.wait()
        shutil.rmtree(DataFolder(self.data).sockets, ignore_errors=True)


def _parse_json_response(answer: httpx.Response) -> Any:
    return answer.json() if answer.read() else None

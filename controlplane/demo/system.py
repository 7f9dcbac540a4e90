"""The demo's own `loadline up` process, used through its API and commands, and removed afterwards."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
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
from controlplane.launcher.supervisor import LOADLINE, ROOT

T = TypeVar("T")

READING_PERIOD_S = 0.5
"""A tenth of the default, so that an incident takes one minute instead of ten."""
DEFAULT_TIMEOUT_S = 180
"""For things that take seconds on an idle machine."""

_TICK_S = 0.1
_POLL_S = 0.5
_STOP_S = 90


class Stopped(BaseException):
    """A signal has asked the demo to end."""


class ChapterFailed(Exception):
    """A chapter did not go as expected."""


def build_environment(inherited: Mapping[str, str], data: Path, browser: Path, password: str) -> dict[str, str]:
    """Return the environment without any variable that could point to a real system, such as libpq's PGHOSTADDR."""
    return {name: value for name, value in inherited.items() if not name.startswith(("LOADLINE_", "PG"))} | {
        "LOADLINE_DATA": str(data),
        "LOADLINE_BROWSER": str(browser),
        "LOADLINE_ADMIN_PASSWORD": password,
        "LOADLINE_READING_PERIOD_S": str(READING_PERIOD_S),
        "LOADLINE_LOG_FORMAT": "text",
        "_LOADLINE_COOKIES": "loadline_demo",
    }


class DemoSystem:
    """The demo's system. A signal only makes the next wait raise Stopped, so it never interrupts start or cleanup."""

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
        """Start the system, and remove it on exit. Call `wait_until_ready` before using it."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            self.data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="loadline-demo-"))).resolve()
            self.log = self.data / "demo.log"
            with self.log.open("wb") as log:
                self._up = self._spawn("up", "--port", str(self.port), stdin=subprocess.DEVNULL, output=log)
            self._process_tree = [ProcessRef.of(self._up.pid)]
            stack.callback(self._stop)
            yield

    def wait_until_ready(self) -> None:
        try:
            self.wait_for(self._is_ready, "Loadline was not ready")
            self.token = self.run_command("token", "admin").splitlines()[-1]
        except ChapterFailed as failure:
            raise Unavailable(f"{failure}{self._read_log_tail()}") from None
        # Record its child processes now: if `up` is killed, they can no longer be found through it.
        self._process_tree = processes.get_process_tree(self._process_tree)

    def api(self, method: str, path: str, body: object = None, *, token: str | None = None) -> Any:
        """Send an API request, by default as the admin, and return its JSON. Not retried: it may not be idempotent."""
        with closing(Connection(self.url, token or self.token, patience_s=0, headers={}, on_retry=None)) as connection:
            content = connection.send(method, path, httpx.Response.read, {}, json=body)
        return json.loads(content) if content else None

    def run_command(self, *arguments: str, input_text: str = "") -> str:
        """Run a `loadline` command with the given standard input, and return its output."""
        with tempfile.TemporaryFile(dir=self.data) as source, tempfile.TemporaryFile(dir=self.data) as output:
            source.write(input_text.encode())
            source.seek(0)
            with self._spawn(*arguments, stdin=source, output=output) as process:
                try:
                    self.wait_for(lambda: process.poll() is not None, f"`loadline {arguments[0]}` had not ended", 600)
                finally:
                    process.terminate()
            output.seek(0)
            printed = output.read().decode(errors="replace")
        if process.returncode:
            raise ChapterFailed(f"`loadline {arguments[0]}` failed: {printed.strip()}")
        return printed

    def wait_for(self, find: Callable[[], T | None], failure_message: str, within_s: float = DEFAULT_TIMEOUT_S) -> T:
        deadline = time.monotonic() + within_s
        while not (value := find()):
            if time.monotonic() > deadline:
                raise ChapterFailed(f"{failure_message} after {within_s:g} s.")
            self.sleep(_POLL_S)
        return value

    def sleep(self, seconds: float) -> None:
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
        """Start a command in its own session, so that Ctrl-C reaches only the demo."""
        return subprocess.Popen(
            [*LOADLINE, *arguments],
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
        """Return the end of the log for an error message, since the log is deleted with the data folder."""
        return "".join(f"\n  {line}" for line in self.log.read_text(errors="replace").splitlines()[-8:])

    def _stop(self) -> None:
        tree = processes.get_process_tree(self._process_tree)
        self._up.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._up.wait(_STOP_S)
        processes.kill(tree)
        self._up.wait()
        shutil.rmtree(DataFolder(self.data).sockets, ignore_errors=True)

"""Take captures through Loadline's API, or with plain Playwright."""

import asyncio
import base64
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from benchmarks.contenders import launch
from benchmarks.support.client import Client
from tests.support.system import System

_REFERENCE_MARGIN_S = 60
# It runs before the reference of a long page, so that whatever appears on scrolling has had time to appear.
_SCROLL_SLOWLY = """async () => {
  const pause = ms => new Promise(resolve => setTimeout(resolve, ms));
  for (let top = 0; top < document.documentElement.scrollHeight; top += innerHeight / 2) {
    scrollTo({top, behavior: "instant"});
    await pause(400);
  }
  scrollTo({top: 0, behavior: "instant"});
  await pause(3000);
}"""


@dataclass(frozen=True)
class Target:
    page: str
    url: str
    format: str
    is_long: bool

    @property
    def name(self) -> str:
        return f"{self.page}-{self.format}"


@dataclass(frozen=True)
class Capture:
    content: bytes
    time_s: float
    warnings: frozenset[str] = frozenset()
    error: str | None = None


class Tool(Protocol):
    name: str
    """`loadline` or `playwright`. The captures of a tool are compared with references that the same tool took."""

    def capture(self, targets: Sequence[Target], at_once: int = 1) -> list[Capture]: ...

    def capture_references(self, targets: Sequence[Target], at_once: int, wait_s: int) -> list[Capture]: ...


class Loadline:
    name = "loadline"

    def __init__(self, system: System) -> None:
        self._system = system

    def capture(self, targets: Sequence[Target], at_once: int = 1) -> list[Capture]:
        return asyncio.run(self._submit([(target, {}) for target in targets], at_once))

    def capture_references(self, targets: Sequence[Target], at_once: int, wait_s: int) -> list[Capture]:
        wait = {"wait_until": "load", "wait_for": {"ms": 1000 * wait_s}, "timeout_s": wait_s + _REFERENCE_MARGIN_S}
        scroll = {"steps": [{"do": "evaluate", "script": _SCROLL_SLOWLY}]}
        jobs = [(target, wait | scroll if target.is_long else wait) for target in targets]
        return asyncio.run(self._submit(jobs, at_once))

    async def _submit(self, jobs: list[tuple[Target, dict[str, Any]]], at_once: int) -> list[Capture]:
        slots = asyncio.Semaphore(at_once)

        async def submit(client: Client, target: Target, options: dict[str, Any]) -> Capture:
            path = "pdf" if target.format == "pdf" else "screenshot"
            output = {"output": {"full_page": True}} if target.is_long and path == "screenshot" else {}
            async with slots:
                started = time.monotonic()
                response = await client.post(path, {"url": target.url, **output, **options})
                time_s = time.monotonic() - started
            if response.status != 200:
                return Capture(b"", time_s, error=f"{response.status} {response.body.decode()}")
            warnings = response.headers[b"loadline-warnings"].decode().replace(",", " ").split()
            return Capture(response.body, time_s, frozenset(warnings))

        async with Client(self._system) as client:
            return await asyncio.gather(*(submit(client, *job) for job in jobs))


@dataclass(frozen=True)
class Playwright:
    process: launch.Contender
    wait_until: str = "load"
    sleep_s: int = 0
    name = "playwright"

    def capture(self, targets: Sequence[Target], at_once: int = 1) -> list[Capture]:
        return self._request(targets, at_once, wait_until=self.wait_until, sleep_s=self.sleep_s)

    def capture_references(self, targets: Sequence[Target], at_once: int, wait_s: int) -> list[Capture]:
        return self._request(targets, at_once, wait_until="load", sleep_s=wait_s, scroll_script=_SCROLL_SLOWLY)

    def _request(self, targets: Sequence[Target], at_once: int, **options: Any) -> list[Capture]:
        order = {"targets": [asdict(target) for target in targets], "at_once": at_once, "options": options}
        return [
            Capture(base64.b64decode(result["content"]), result["time_s"], error=result["error"])
            for result in self.process.request(order)
        ]


@contextmanager
def playwright_process(system: System) -> Iterator[launch.Contender]:
    """Start the Playwright script on Loadline's browser binary, with the sandbox as Loadline has it."""
    command = [sys.executable, "-m", "benchmarks.corpus.playwright_script"]
    with launch.started(command, sandboxed=launch.is_sandboxed(system)) as process:
        yield process

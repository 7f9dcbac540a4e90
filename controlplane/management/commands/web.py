import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from apps.core.errors import Unavailable
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.web import address as web_address
from controlplane.web import server as web_server
from controlplane.web import startup_checks

_FORCED_EXIT_S = 15


class _Server(web_server.Server):
    _wake: Callable[[], object] | None = None

    async def main_loop(self) -> None:
        """Tick once a second, which renews the Date header. uvicorn's loop polls for a signal ten times a second."""
        signalled = asyncio.Event()
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, signalled.set)
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await signalled.wait()
        self._wake = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if not self.should_exit:
            # uvicorn can cancel a request but not its thread, and Python waits for a thread stuck on the database.
            signal.alarm(_FORCED_EXIT_S)
        super().handle_exit(sig, frame)
        if self._wake:
            self._wake()


class Command(BaseCommand):
    help = "Serve the API and the console."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--bind", default="127.0.0.1:8000", metavar="ADDRESS", help="HOST:PORT (127.0.0.1:8000)")

    def handle(self, *args: Any, bind: str, **options: Any) -> None:
        # uvicorn raises the signal again once it has stopped, and a requested stop is not a failure.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        server = _Server()
        with ListenAddress.parse(bind, "--bind").listen("--bind") as listener:
            startup_checks.check_before_serving()
            with web_address.advertise(DataFolder.current(), listener):
                server.run([listener])
        if not server.started:
            raise Unavailable("Web could not start.")

import contextlib
import os
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from apps.core.errors import Conflict
from apps.core.system import files, forking
from apps.machine import sandbox
from apps.machine.browser_builds import BrowserMissing, find_browser
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from controlplane.launcher.startup_process import StartupProcess
from controlplane.launcher.supervisor import LOADLINE, Service, Supervisor

_SHARED_MODULES = ("controlplane.launcher.schema", "controlplane.periodic_tasks")
"""Web and the agent both import these, and through them most of the apps."""


class Command(BaseCommand):
    help = "Run the database, web and a worker on this machine. SIGTERM or Ctrl-C drains and stops them."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", default="8000", help="the port on 127.0.0.1 (8000)")

    def handle(self, *args: Any, port: str, **options: Any) -> None:
        address = ListenAddress.parse(f"127.0.0.1:{port}", "--port")
        sandbox.SandboxMode.from_environment()  # refuse a wrong value before anything starts
        folder = DataFolder.current()
        # The worker stops first, so that callers who wait for a running job still get their response from web.
        services = [
            Service("the worker", ["worker", "--host", "local"], folder.run / "up-worker.json", stop_s=50),
            Service("web", ["web", "--bind", str(address)], folder.run / "up-web.json", stop_s=20),
        ]
        if not (lock := files.try_lock(folder.run / "up.lock")):
            other = files.read_pid_file(folder.run / "up.json")
            raise Conflict(
                f"`loadline up` is already running on {folder.path}{f', as process {other.pid}' if other else ''}. "
                "Stop it, or set LOADLINE_DATA to another folder."
            )
        database = EmbeddedPostgres(folder) if folder.embedded else None
        with lock, contextlib.ExitStack() as stack:
            files.write_pid_file(folder.run / "up.json", os.getpid())
            # Before anything can fail, so that exiting also stops a database that a killed launcher left running.
            if database:
                stack.enter_context(database.in_use())
            for leftover in services:
                leftover.stop_leftover()
            address.listen("--port").close()
            if os.environ.get("LOADLINE_BROWSER"):
                with contextlib.suppress(BrowserMissing):  # the startup process reports it, if it matters
                    os.environ["LOADLINE_BROWSER"] = str(find_browser())  # the services have another working folder
            startup = stack.enter_context(contextlib.closing(StartupProcess([*LOADLINE, "_startup", str(address)])))
            startup.wait_until_prepared()
            forking.preload(_SHARED_MODULES)
            Supervisor(services, database).run(startup.starting)

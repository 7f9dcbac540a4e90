import contextlib
import signal
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from apps.core import logs
from apps.core.errors import Invalid
from apps.fleet.hosts import HostOptions
from apps.runner.agent import registration
from apps.runner.agent.group_scaler import TASK_MODULE
from apps.runner.agent.health_server import HealthServer
from apps.runner.agent.loop import DRAIN_TIMEOUT_S, Agent
from apps.runner.djangoq import cluster
from controlplane import periodic_tasks
from controlplane.config.listen_address import ListenAddress


class Command(BaseCommand):
    help = "Run this machine as a host: the agent and its django-q2 workers. SIGTERM or Ctrl-C drains it."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--host", required=True, metavar="NAME")
        parser.add_argument("--region", default=HostOptions.region, help="the region whose jobs it runs (local)")
        parser.add_argument("--zone", default="", help="hosts of one zone can fail together")
        parser.add_argument("--network-class", default="", help="part of the host's shape")
        parser.add_argument("--dedicated-to", default="", metavar="CLASS", help="run this class and no other")
        parser.add_argument("--probe", metavar="ADDRESS", help="answer /healthz and /readyz at this HOST:PORT")
        drain_help = f"for running jobs, at a stop ({DRAIN_TIMEOUT_S})"
        parser.add_argument("--drain", type=int, default=DRAIN_TIMEOUT_S, metavar="SECONDS", help=drain_help)

    def handle(self, *args: Any, **options: Any) -> None:
        if options["drain"] < 0:
            raise Invalid("Give 0 seconds or more.", "--drain")
        logs.set_process_fields(host=options["host"])
        listener = options["probe"] and ListenAddress.parse(options["probe"], "--probe").listen("--probe")
        with (
            cluster.fork_process([TASK_MODULE]) as cluster_process,  # first, since the health server has threads
            HealthServer(listener, options["host"]).serving() if listener else contextlib.nullcontext() as probe,
        ):
            self._run(cluster_process, probe, options)

    def _run(
        self, cluster_process: cluster.ClusterProcess, probe: HealthServer | None, options: dict[str, Any]
    ) -> None:
        names = ("host", "region", "zone", "network_class", "dedicated_to")
        host = registration.register_host(HostOptions(*(options[name] for name in names)))
        agent = Agent(host, periodic_tasks.TIME_CRITICAL, periodic_tasks.HOUSEKEEPING, cluster_process)
        agent.drain_s = options["drain"]
        if probe:
            probe.last_tick_at = lambda: agent.last_tick_at

        def ask_to_stop(*_: object) -> None:
            agent.stop_requests += 1

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, ask_to_stop)
        agent.run()

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.capacity.management.base import MeasurementCommand
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.services import parse_measurement_request
from apps.capacity.models import Measurement, MeasurementState
from apps.capacity.reports import terminal
from apps.core.db.outages import OutageLog
from apps.core.errors import Conflict, Invalid, Refusal, Unavailable
from apps.fleet import hosts
from apps.jobs import reaper

_POLL_S = 0.5
_CLEANUP_INTERVAL_S = 5


class Command(MeasurementCommand):
    help = "Measure how many of a class's jobs a host can run at once. Ctrl-C cancels the measurement."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", metavar="CLASS")
        parser.add_argument("--quick", action="store_true", help="take 2 minutes at most, and say what was left out")
        parser.add_argument("--host", metavar="NAME", help="by default, the one whose absence costs least")
        parser.add_argument("--region", metavar="NAME", help="by default, that of the class's first route")
        parser.add_argument("--release", metavar="NAME", help="by default, the class's active one")
        parser.add_argument(
            "--with",
            action="append",
            default=[],
            metavar="CLASS",
            help="confirm it together with this class, once each has been measured alone; repeat it for more",
        )
        parser.add_argument(
            "--compare-warm", action="store_true", help="also show what warm contexts would gain; adds two steps"
        )
        parser.add_argument("--yes", action="store_true", help="start without asking")
        parser.add_argument("--json", action="store_true", help="print the report as JSON")
        parser.add_argument("--html", type=Path, metavar="FILE", help="also save the report as one HTML file")

    def act(self, actor: User, **options: Any) -> None:
        html: Path | None = options["html"]
        # Path.is_dir() raises on a name that is too long.
        if html and (os.path.isdir(html) or not os.path.isdir(html.parent)):  # noqa: PTH112
            raise Invalid(f"Cannot write {html}: it is a folder, or its folder does not exist.", "html")
        chosen = {name: options[name] for name in ("quick", "host", "region", "release", "compare_warm")}
        request = parse_measurement_request(options["name"], options["with"], **chosen)
        if not hosts.live().exists():
            raise Unavailable("No host is ready. Start `loadline up`, with the same LOADLINE_DATA.")
        proposal = measurement_services.propose(actor, request)
        for notice in proposal.notices:
            self.write_status(notice)
        if not options["yes"]:
            self.confirm("Start it?", "Nothing was measured.")
            # Keep the host that the user agreed to, even if another is now better.
            request = replace(request, host=proposal.host)
        measurement = measurement_services.start(actor, request, confirmed=True)
        try:
            self._follow(measurement)
        except (KeyboardInterrupt, SystemExit):
            with suppress(Conflict):  # it has just ended
                measurement_services.cancel(actor, measurement)
            self.print_measurement(measurement, html)
            raise
        self.print_measurement(measurement, html)
        if measurement.state != MeasurementState.CONCLUSIVE:
            raise Refusal(f"{measurement} ended as {measurement.state}.")

    def _follow(self, measurement: Measurement) -> None:
        """Poll and print progress until the end. On the measured host, LISTEN would wake this for every trial job."""
        self.write_status(f"{measurement} has begun. Ctrl-C cancels it.")
        status_query = Measurement.objects.filter(pk=measurement.pk).values_list("state", "progress")
        printed_steps, printed_progress, cleanup_at = 0, "", 0.0
        outage = OutageLog("Following the measurement")
        while True:
            lines = terminal.describe_finished_steps(measurement.evidence)
            for line in lines[printed_steps:]:
                self.write_status(line)
            printed_steps = len(lines)
            if measurement.has_ended:
                self.write_status("")
                return
            if measurement.progress != printed_progress:
                self.write_status(printed_progress := measurement.progress)
            with outage.retrying():
                if status_query.get() != (measurement.state, measurement.progress):
                    measurement.refresh_from_db()
                    continue
                if time.monotonic() >= cleanup_at:  # no agent or web process may be running to do this
                    reaper.end_overdue()
                    measurement_services.end_abandoned_measurements()
                    cleanup_at = time.monotonic() + _CLEANUP_INTERVAL_S
                time.sleep(_POLL_S)

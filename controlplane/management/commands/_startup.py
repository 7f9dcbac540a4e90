"""The internal command that `loadline up` runs as its startup process."""

from typing import Any

from django import db
from django.core.management.base import BaseCommand, CommandParser

from apps.machine.browser_builds import find_or_install_browser
from apps.runner.agent import inventory
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher import banner, schema, startup_process
from controlplane.launcher.credentials import BannerCredentials
from controlplane.web import startup_checks


class Command(BaseCommand):
    help = "Prepare the database for `loadline up`, which runs this, and print its banner."
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("bind")

    def handle(self, *args: Any, bind: str, **options: Any) -> None:
        startup_process.exit_with_launcher()
        # The system's browser may have been removed, while our copy of the active release still works.
        if not _has_browser_copy():
            find_or_install_browser()
        schema.prepare()
        folder, address = DataFolder.current(), ListenAddress.parse(bind, "bind")
        credentials = BannerCredentials(folder)
        credentials.ensure_password()
        startup_checks.check_before_serving()  # here too, so that a failure is reported once and not by each service
        startup_process.report_step()
        banner.print_when_ready(folder.path, address, credentials, started=startup_process.report_step)


def _has_browser_copy() -> bool:
    try:
        return bool(inventory.get_runnable_releases())
    except db.ProgrammingError:  # the tables do not exist yet, or have not been migrated
        return False

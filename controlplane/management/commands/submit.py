"""`loadline submit` on the local system. `controlplane.submit.command` has its options and does the work."""

from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from controlplane.submit import command


class Command(BaseCommand):
    help = command.HELP
    requires_system_checks: list[str] = []
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath", "--traceback", "--no-color", "--force-color")
    }

    def add_arguments(self, parser: CommandParser) -> None:
        command.add_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        command.SubmitCommand(self.stdout.write).run(options)

from django.core.management.base import CommandParser

from apps.jobs.controls import Control
from apps.jobs.management.base import ControlCommand


class Command(ControlCommand):
    help = "Let a class, a host or a group finish its work, and give it no more."
    control = Control.DRAIN

    def add_arguments(self, parser: CommandParser) -> None:
        super().add_arguments(parser)
        parser.add_argument("--wait", action="store_true", help="return once nothing of it runs or is queued")

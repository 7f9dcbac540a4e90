from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.configuration.entries.kinds.routes import allow_destination
from apps.core.management.base import ActingCommand


class Command(ActingCommand):
    help = "Let a route reach a private address."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("destination", metavar="HOST:PORT", help="or a host on any port, *.SUFFIX, or a range")
        parser.add_argument("--route", default="default", metavar="NAME", help="by default, the route `default`")
        parser.add_argument("--reason", default="", help="why, for the log")

    def act(self, actor: User, **options: Any) -> None:
        self.stdout.write(allow_destination(actor, options["destination"], options["route"], options["reason"]))

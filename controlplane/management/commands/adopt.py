from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.management.base import ActingCommand
from apps.core.storage import marker as storage_marker
from apps.fleet import encryption_keys
from apps.policies import permissions


class Command(ActingCommand):
    help = "Make this machine's storage or keys the fleet's. Machines that have others are refused from then on."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("what", choices=["storage", "keys"])

    def act(self, actor: User, **options: Any) -> None:
        permissions.require(permissions.is_admin(actor), "Only an admin changes the fleet's storage or keys.")
        if options["what"] == "storage":
            storage_marker.adopt(actor)
            self.stdout.write("This storage is now the fleet's. No artifact was copied to it.")
        elif encryption_keys.adopt(actor):
            self.stdout.write("These keys are now the fleet's.")
        else:
            self.stdout.write(
                "These keys are now the fleet's, and a key that was in use is not among them. "
                "`loadline rotate-key` names what can no longer be read."
            )
        self.stdout.write("Restart web and every worker with the same settings.")

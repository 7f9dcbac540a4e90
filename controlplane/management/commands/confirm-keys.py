from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.configuration.backups import history
from apps.core.management.base import ActingCommand


class Command(ActingCommand):
    help = "Confirm that you have copied the keys off this machine. Backups without a passphrase need them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("code", metavar="CODE", nargs="?", help="leave it out to see what to copy, and the code")

    def act(self, actor: User, **options: Any) -> None:
        history.require_admin(actor)
        if options["code"] is not None:
            history.confirm(actor, options["code"])
            self.stdout.write("Confirmed. Backups that need these keys count as successful, including earlier ones.")
            return
        fingerprints = history.get_fingerprints(history.get_current_keys())
        self.stdout.write("A backup without a passphrase can be restored only with these keys:")
        for location in settings.DATA.key_locations():
            self.stdout.write(f"  {location}")
        if history.are_confirmed(fingerprints):
            self.stdout.write("A copy of them has been confirmed.")
        else:
            self.stdout.write("Nothing is confirmed yet. Copy them off this machine, such as to a password manager.")
            self.stdout.write(f"Then run: {history.confirmation_command(fingerprints)}")

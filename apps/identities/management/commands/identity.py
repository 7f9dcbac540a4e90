import getpass
import re
import sys
import unicodedata
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.management import input_files
from apps.core.management.base import ActingCommand
from apps.core.management.output import add_actor_option
from apps.identities import credentials
from apps.identities.models import Identity


class Command(ActingCommand):
    help = "Import or forget an identity's session, set a secret, or allow a login after one has failed."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        import_parser = actions.add_parser("import", help="load a saved session")
        forget_parser = actions.add_parser("forget", help="forget stored sessions")
        secret_parser = actions.add_parser("secret", help="read a secret from standard input")
        allow_parser = actions.add_parser("allow-login", help="after a failed login, let the next job try one")
        for action in (import_parser, forget_parser, secret_parser, allow_parser):
            action.add_argument("name", metavar="NAME")
            add_actor_option(action)
        import_parser.add_argument(
            "file", metavar="FILE", help="Playwright's storage state, cookies as JSON, or cookies.txt"
        )
        for option in ("--profile", "--region"):
            import_parser.add_argument(option, help="by default, the class's")
            forget_parser.add_argument(option, help="by default, all")
        secret_parser.add_argument("key", metavar="KEY")
        secret_parser.add_argument("--delete", action="store_true", help="delete the secret instead")

    def act(self, actor: User, **options: Any) -> None:
        identity = get_by_name(Identity.objects.all(), unicodedata.normalize("NFC", options["name"]))
        credentials.require_manager(actor, identity)  # check before prompting for a secret
        scope = {name: options.get(name) for name in ("profile", "region")}
        if options["action"] == "import":
            data = input_files.read(options["file"], credentials.MAX_SESSION_BYTES)
            result = credentials.import_session(actor, identity, data, **scope)
            self.stdout.write(
                f"Imported the session of {identity} as {result.profile} in {result.region}. "
                f"Cookies: {result.cookies}. Origins with storage: {result.origins}."
            )
            for dropped in result.dropped:
                self.stdout.write(f"Dropped {dropped.name!r}: {dropped.reason}")
        elif options["action"] == "forget":
            count = credentials.forget_sessions(actor, identity, **scope)
            self.stdout.write(f"Sessions of {identity} forgotten: {count}.")
        elif options["action"] == "allow-login":
            credentials.allow_login(actor, identity)
            self.stdout.write(f"The next job of {identity} may log in.")
        elif options["delete"]:
            credentials.delete_secret(actor, identity, options["key"])
            self.stdout.write(f"Deleted the secret {options['key']} of {identity}.")
        else:
            credentials.set_secret(actor, identity, options["key"], _prompt_secret())
            self.stdout.write(f"Set the secret {options['key']} of {identity}.")


def _prompt_secret() -> str:
    if sys.stdin.isatty():
        try:
            return getpass.getpass("Value: ")
        except EOFError:
            return ""
    text = input_files.read("-", 5 * credentials.MAX_SECRET_LENGTH).decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r?\n\Z", "", text)

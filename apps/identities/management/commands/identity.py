import getpass
import re
import sys
import unicodedata
from functools import partial
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid
from apps.core.management import input_files
from apps.core.management.base import ActingCommand
from apps.core.management.output import add_actor_option
from apps.core.rendering.formats import format_utc
from apps.identities import credentials
from apps.identities.certificate_files.reader import MAX_FILE_BYTES, PassphraseRequired
from apps.identities.models import Identity


class Command(ActingCommand):
    help = "Import or forget an identity's session, set a secret or a client certificate, or allow another login."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        import_parser = actions.add_parser("import", help="load a saved session")
        forget_parser = actions.add_parser("forget", help="forget stored sessions")
        secret_parser = actions.add_parser("secret", help="read a secret from standard input")
        certificate_parser = actions.add_parser(
            "certificate",
            help="set a client certificate",
            description="Set a client certificate. If it needs a passphrase, that is asked for on a terminal, "
            "and otherwise read from standard input.",
        )
        allow_parser = actions.add_parser("allow-login", help="after a failed login, let the next job try one")
        for action in (import_parser, forget_parser, secret_parser, certificate_parser, allow_parser):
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
        # With nargs="?", argparse would not accept FILE after an option.
        certificate_parser.add_argument("file", metavar="FILE", help="PEM, or PKCS #12 (.p12, .pfx)").required = False
        certificate_parser.add_argument(
            "--origin", action="append", default=[], help="an https origin to offer it to; repeat it for more"
        )
        certificate_parser.add_argument("--key", metavar="FILE", help="the private key, if it is in a separate file")
        certificate_parser.add_argument(
            "--delete", action="store_true", help="with no FILE: delete all certificates, or those of the origins named"
        )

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
        elif options["action"] == "certificate":
            change = _delete_certificates if options["delete"] else _set_certificate
            self.stdout.write(change(actor, identity, options))
        elif options["delete"]:
            credentials.delete_secret(actor, identity, options["key"])
            self.stdout.write(f"Deleted the secret {options['key']} of {identity}.")
        else:
            credentials.set_secret(actor, identity, options["key"], _prompt_secret("Value: "))
            self.stdout.write(f"Set the secret {options['key']} of {identity}.")


def _set_certificate(actor: User, identity: Identity, options: dict[str, Any]) -> str:
    if not (options["file"] and options["origin"]):
        raise Invalid("Give the certificate's FILE and at least one --origin, such as https://intranet.example.com.")
    certificate = input_files.read(options["file"], MAX_FILE_BYTES)
    key = input_files.read(options["key"], MAX_FILE_BYTES) if options["key"] else None
    store = partial(credentials.set_certificate, actor, identity, options["origin"], certificate, key)
    try:
        stored = store()
    except PassphraseRequired:
        if not (passphrase := _prompt_secret("Passphrase: ")):
            raise
        stored = store(passphrase)
    return (
        f"Set the client certificate of {identity} for {', '.join(stored.origins)}.\n"
        f"Subject: {stored.subject}\nIssuer: {stored.issuer}\nExpires: {format_utc(stored.expires_at)}\n"
        f"SHA-256 fingerprint: {stored.fingerprint}"
    )


def _delete_certificates(actor: User, identity: Identity, options: dict[str, Any]) -> str:
    if options["file"] or options["key"]:
        raise Invalid("--delete takes no file. Choose the certificates to delete with --origin.")
    origins = credentials.delete_certificates(actor, identity, options["origin"])
    return f"Deleted the client certificate of {identity} for {', '.join(origins)}."


def _prompt_secret(prompt: str) -> str:
    if sys.stdin.isatty():
        try:
            return getpass.getpass(prompt)
        except EOFError:
            return ""
    text = input_files.read("-", 5 * credentials.MAX_SECRET_LENGTH).decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r?\n\Z", "", text)

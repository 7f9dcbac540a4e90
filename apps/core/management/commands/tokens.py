from collections.abc import Sequence
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser
from django.db import transaction

from apps.core.auth import tokens
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid
from apps.core.management.output import ReportCommand, add_subcommand, get_by_id
from apps.core.models import Token
from apps.core.rendering.formats import format_utc, pluralize
from apps.core.rendering.terminal import line, table


class Command(ReportCommand):
    help = "List or revoke API tokens. An admin sees everyone's."
    error_defaults = {"results": None}

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        listing = add_subcommand(actions, "list", "list the tokens that still work")
        revoking = add_subcommand(actions, "revoke", "revoke tokens, by id or by filter")
        revoking.add_argument("ids", type=int, nargs="*", metavar="ID")
        revoking.add_argument("--yes", action="store_true", help="do not ask before revoking by filter")
        for action in (listing, revoking):
            action.add_argument("--user", metavar="USER", help="only this user's tokens")
            action.add_argument(
                "--permanent", action="store_true", help="only people's tokens that never expire, not service accounts'"
            )

    def act(self, actor: User, **options: Any) -> None:
        if options["action"] == "list":
            selected = _filter_tokens(actor, options)
            self._show(selected, f"{pluralize(len(selected), 'active token')}.")
            return
        has_filter = bool(options["user"] or options["permanent"])
        if has_filter == bool(options["ids"]):
            raise Invalid("Give either the ids of tokens, or a filter: --permanent, --user USER or both.")
        if has_filter:
            selected = _filter_tokens(actor, options)
            if selected and not options["yes"]:
                owners = ", ".join(sorted({token.user.username for token in selected}))
                self.confirm(f"Revoke {pluralize(len(selected), 'token')} of {owners}?", "No token was revoked.")
        else:
            selected = [get_by_id(tokens.visible_to(actor), number) for number in sorted(set(options["ids"]))]
        with transaction.atomic():
            for token in selected:
                tokens.revoke(actor, token)
        self._show(selected, f"Revoked {pluralize(len(selected), 'token')}.")

    def _show(self, selected: Sequence[Token], summary: str) -> None:
        rows = [
            (token.pk, token.user, token, token.label, format_utc(token.created_at), _format_expiry(token))
            for token in selected
        ]
        sections = table("Tokens", [">Id", "User", "Begins with", "Label", "Created", "Expires"], rows)
        self.print_report({"results": [_as_json(token) for token in selected]}, [*sections, line(summary)])


def _filter_tokens(actor: User, options: dict[str, Any]) -> list[Token]:
    matching = tokens.get_permanent_personal() if options["permanent"] else tokens.get_active()
    if options["user"]:
        matching = matching.filter(user=get_by_name(User.objects.all(), options["user"], "user"))
    return list((tokens.visible_to(actor) & matching).order_by("pk"))


def _format_expiry(token: Token) -> str:
    return format_utc(token.expires_at) if token.expires_at else "never"


def _as_json(token: Token) -> dict[str, Any]:
    times = {"created_at": token.created_at, "expires_at": token.expires_at, "revoked_at": token.revoked_at}
    fields = {"id": token.pk, "user": token.user.username, "label": token.label, "prefix": token.prefix}
    return fields | {name: time and time.isoformat() for name, time in times.items()}

"""The base class and helpers of commands that print a report, as text or as JSON."""

import argparse
import json
import sys
from collections.abc import Iterable
from typing import Any, TextIO, TypeVar, cast

from django.core.management.base import CommandParser
from django.db.models import Model, QuerySet
from rich.console import Console
from rich.table import Table
from rich.text import Text

from apps.core.errors import ConfirmationRequired, ErrorDetail, NotFound, Refusal
from apps.core.management.base import ActingCommand
from apps.core.rendering.formats import escape_unprintable

M = TypeVar("M", bound=Model)


class ReportCommand(ActingCommand):
    """A command whose standard output with `--json` is exactly one JSON document, even when it fails."""

    as_json = has_printed = False
    error_defaults: dict[str, None] = {"id": None}
    """The fields of an error document besides `error`: those that a script reads first."""

    def handle(self, *args: Any, **options: Any) -> None:
        self.as_json = options["json"]
        try:
            super().handle(*args, **options)
        except Refusal as refusal:
            refusal.faults = [_name_option_in_fault(fault, options) for fault in refusal.faults]
            if not self.has_printed:
                self.print_report({**self.error_defaults, "error": {"code": refusal.code, "message": str(refusal)}}, [])
            raise

    def write_status(self, text: str) -> None:
        self.stderr.write(escape_unprintable(text), style_func=str)

    def confirm(self, question: str, if_not: str) -> None:
        if not sys.stdin.isatty():
            raise ConfirmationRequired("This needs confirmation, and there is no terminal to ask at. Add --yes.")
        self.stderr.write(f"{question} [y/N] ", style_func=str, ending="")
        self.stderr.flush()
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise ConfirmationRequired(if_not)

    def print_report(self, document: dict[str, Any], parts: Iterable[Text | Table]) -> None:
        self.has_printed = True
        if self.as_json:
            self.stdout.write(json.dumps(document))
            return
        self.stdout.ending = ""  # or Django would end each of Rich's writes with a line break
        console = Console(file=cast(TextIO, self.stdout))
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text))


def _name_option_in_fault(fault: ErrorDetail, options: dict[str, Any]) -> ErrorDetail:
    """Return the fault with the API's field name replaced by the command-line option that the user typed."""
    if fault.field not in options:
        return fault if fault.field.startswith("--") else ErrorDetail((), fault.message)
    return ErrorDetail(("--" + fault.field.replace("_", "-"),), fault.message)


def add_actor_option(subcommand: CommandParser) -> None:
    subcommand.add_argument("--as", dest="actor", default=argparse.SUPPRESS, metavar="USER", help="act as this user")


def add_subcommand(actions: "argparse._SubParsersAction[CommandParser]", name: str, summary: str) -> CommandParser:
    action = actions.add_parser(name, help=summary, description=summary)
    add_actor_option(action)
    action.add_argument("--json", action="store_true", help="print it as JSON")
    return action


def get_by_id(rows: QuerySet[M], number: int) -> M:
    if (row := rows.filter(pk=number).first()) is None:
        raise NotFound(f"There is no {rows.model._meta.verbose_name} {number}.")
    return row

"""Django's command line, plus preparing the data folder and the database for each command."""

import contextlib
import difflib
import itertools
import os
import signal
import sys
from typing import Any

import django
import django.db
import psycopg
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, execute_from_command_line, get_commands, load_command_class

from apps.core import startup_retry
from apps.core.db import connections
from apps.core.errors import Invalid
from apps.core.system import heap
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import ensure_database

# Sets of commands, by what must be prepared for them.
_NEED_NO_DATA = {"help", "doctor", "check", "makemigrations", "spectacular", "diffsettings", "findstatic"}
# These must not create a system or a secret key, so they open the data folder and the database themselves.
_OPEN_OWN_DATA = {"backup", "restore"}
# These inspect or repair a schema that every other command refuses.
_ACCEPT_ANY_SCHEMA = {"migrate", "showmigrations", "sqlmigrate", "dbshell"}
# These encrypt or decrypt stored values. The others, such as `pause`, also work on a machine that lacks the keys.
_NEED_KEYS = {"apply", "export", "identity", "retry", "submit", "measure", "limit", "release", "incident", "readiness"}


def run(arguments: list[str]) -> None:
    try:
        _run(arguments)
    except ImproperlyConfigured as error:
        sys.exit(f"loadline: {error}")
    except (psycopg.OperationalError, django.db.OperationalError) as error:
        sys.exit(f"loadline: {startup_retry.describe_database_error(error)}")


def _run(arguments: list[str]) -> None:
    if arguments in ([], ["help"], ["--help"], ["-h"]):
        _print_usage()
    elif arguments[0] == "demo":  # it starts its own system, so it must not read the settings or the data folder
        command, options = _parse_without_settings(arguments)
        command.handle(**options)
    elif arguments[0] in _NEED_NO_DATA or _asks_for_help(arguments):
        if arguments[0] == "makemigrations":
            settings.DATABASES = {}  # or it would connect, to compare the files with what one database has applied
        execute_from_command_line(["loadline", *arguments])
    elif os.environ.get("LOADLINE_URL"):
        raise Invalid(
            f"LOADLINE_URL names a remote server, but `{arguments[0]}` works only on the system of this machine, so "
            "nothing was done. Run it on the server, or use the REST API. To act on this machine, unset LOADLINE_URL."
        )
    elif arguments[0] in _OPEN_OWN_DATA:
        execute_from_command_line(["loadline", *arguments])
    else:
        _run_with_data(arguments[0], arguments)


def _asks_for_help(arguments: list[str]) -> bool:
    options = itertools.takewhile(lambda argument: argument != "--", arguments)
    return not {"--help", "-h"}.isdisjoint(options)


def _parse_without_settings(arguments: list[str]) -> tuple[BaseCommand, dict[str, Any]]:
    """Return one of this package's commands and its options. Django's `run_from_argv` would read the settings."""
    command = load_command_class("controlplane", arguments[0])
    parser = command.create_parser("loadline", arguments[0])
    parser.called_from_command_line = True  # on a wrong option, print the usage and exit
    return command, vars(parser.parse_args(arguments[1:]))


def _run_with_data(command: str, arguments: list[str]) -> None:
    folder = DataFolder.current()
    folder.create()  # first, because the settings read the secret key that it generates
    if command == "up":  # it opens the database itself, once it knows that no other `up` is using it
        load_command_class("controlplane", command).run_from_argv(["loadline", *arguments])
        return
    with heap.importing():
        django.setup()
        from apps.fleet import encryption_keys  # noqa: PLC0415 (these import models)
        from controlplane.launcher import schema  # noqa: PLC0415

    if command == "_startup":
        load_command_class("controlplane", command).run_from_argv(["loadline", *arguments])
        return
    if command not in get_commands():
        matches = difflib.get_close_matches(command, get_commands(), 1)
        suggestion = f" Did you mean `{matches[0]}`?" if matches else ""
        raise Invalid(f"There is no command {command!r}.{suggestion} `loadline --help` lists them.")
    with heap.importing():
        load_command_class(get_commands()[command], command)
    prepare_schema = schema.prepare if folder.embedded or command == "web" else schema.require_current
    with ensure_database(folder), contextlib.ExitStack() as stack:
        if command in _ACCEPT_ANY_SCHEMA:
            stack.enter_context(connections.no_query_timeout())
            if command == "migrate":
                stack.enter_context(schema.checked_connection())
        elif command == "worker":
            # Being stopped while waiting for the database is not a failure.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            startup_retry.retry_until_available(prepare_schema)
        else:
            prepare_schema()
        if command in _NEED_KEYS:
            encryption_keys.register()
        execute_from_command_line(["loadline", *arguments])


def _print_usage() -> None:
    django.setup()
    commands = {name: app for name, app in get_commands().items() if app.partition(".")[0] in ("apps", "controlplane")}
    print("usage: loadline COMMAND [OPTIONS]\n")
    for name in sorted(commands, key=lambda name: (name != "up", name)):
        summary = load_command_class(commands[name], name).help.partition(". ")[0].rstrip(".")
        print(f"  {name:<16} {summary}")
    print("\n`loadline COMMAND --help` describes one. Django's commands work too: `loadline help --commands`.")

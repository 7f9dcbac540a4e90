"""The `loadline` command. It imports Django only for the commands that need it, since that takes most of their time."""

import argparse
import os
import signal
import sys

from apps.core.errors import Refusal
from apps.core.system import heap, open_files


def main() -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "controlplane.settings"
    # Only `backup` and `restore` use it. Workers, Python jobs and PostgreSQL must not inherit it.
    if sys.argv[1:2] not in (["backup"], ["restore"]) and "LOADLINE_BACKUP_PASSPHRASE" in os.environ:
        del os.environ["LOADLINE_BACKUP_PASSPHRASE"]
        # A forked child would still have it in /proc/PID/environ, so start again without it.
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    os.environ["SPT_NOENV"] = "1"  # or setproctitle would write process titles over /proc/PID/environ
    open_files.raise_limit()  # before the database, workers and browsers start, since they inherit it
    # By default SIGTERM skips every `finally`, which would leave a database that this command started running.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        _run(sys.argv[1:])
    except Refusal as refusal:
        sys.exit(f"loadline: {refusal}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _run(arguments: list[str]) -> None:
    if arguments in (["version"], ["--version"]):
        import importlib.metadata  # noqa: PLC0415

        print(importlib.metadata.version("loadline-control-plane"))
    elif arguments[:1] != ["submit"] or not _submit_remotely(arguments[1:]):
        with heap.importing():
            from controlplane import django_cli  # noqa: PLC0415

        django_cli.run(arguments)


def _submit_remotely(arguments: list[str]) -> bool:
    """Run `submit` against a remote server. Return false if no server is given."""
    with heap.importing():
        from controlplane.submit import command  # noqa: PLC0415

    parser = argparse.ArgumentParser("loadline submit", description=command.HELP)
    command.add_arguments(parser)
    # Django's own options, such as --traceback, are left for Django's parser.
    if command.get_server(vars(parser.parse_known_args(arguments)[0])) is None:
        return False
    command.SubmitCommand().run(vars(parser.parse_args(arguments)))
    return True

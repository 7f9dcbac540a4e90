"""`loadline submit`: its options and its output. With a remote server it runs without importing Django."""

import json
import os
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import Any

from apps.core.errors import Invalid, Refusal
from apps.core.rendering.formats import escape_unprintable
from apps.jobs.admission.job_json import parse_json
from controlplane.client import Client, LoadlineError
from controlplane.client.client import DEFAULT_IN_FLIGHT
from controlplane.submit import job_list, progress, results, single_job, sources
from controlplane.submit.asset_folder import with_assets
from controlplane.submit.journal import Journal
from controlplane.submit.list_parsing import ListedJob
from controlplane.submit.progress import print_line

HELP = "Submit a job or a list of jobs, wait, and save the output."
_NAME_OPTIONS = ("class", "region", "profile", "identity")
_PATIENCE_S, _LIST_PATIENCE_S, _FIRST_PATIENCE_S = 60, 600, 3
_MAX_IN_FLIGHT = 200
"""Each job in flight has a socket, and macOS allows a process 256 open files."""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        metavar="URL_OR_FILE",
        help="an address, an .html file, a job or a Recorder export as .json; or a list: .txt, .csv, .json, "
        ".jsonl, or - for standard input",
    )
    add("-o", "--output", type=Path, metavar="PATH", help="a file with a TYPE as its extension; for a list, a folder")
    add("--type", choices=sources.OUTPUTS, type=str.lower, metavar="TYPE", help="png, jpg, webp, pdf, html, txt or md")
    add("--assets", type=Path, metavar="DIR", help="the files that the HTML refers to, or that steps upload")
    for name in _NAME_OPTIONS:
        add(f"--{name}", metavar="NAME")
    secret_help = "type the identity's secret NAME in a recording's step, given by its number or a selector"
    add("--secret", action="append", default=[], metavar="STEP=NAME", help=secret_help)
    totp_help = "the same for a one-time code, made from the TOTP seed in the secret NAME"
    add("--totp", action="append", default=[], metavar="STEP=NAME", help=totp_help)
    add("--params", metavar="JSON", help="for the class's Python function")
    add("--fields", metavar="JSON", help='other fields of the job, such as {"wait_for": "#chart"}')
    add("--json", action="store_true", help="print the outcome as JSON")
    add("--as", dest="actor", metavar="USER", help="act as this user (admin)")
    add("--server", metavar="URL", help="a remote Loadline (LOADLINE_URL), with the token in LOADLINE_TOKEN")
    patience_help = f"for a busy or absent server ({_PATIENCE_S}; for a list, {_LIST_PATIENCE_S})"
    add("--patience", type=int, metavar="SECONDS", help=patience_help)
    add = parser.add_argument_group("for a list").add_argument
    in_flight_help = f"jobs sent and not yet ended ({DEFAULT_IN_FLIGHT})"
    add("--in-flight", type=int, default=DEFAULT_IN_FLIGHT, metavar="N", help=in_flight_help)
    add("--retry-failed", action="store_true", help="run the jobs again that failed in an earlier run")
    add("--yes", action="store_true", help="also those that may have acted on the site")


class SubmitCommand:
    def __init__(self, write_line: Callable[[str], None] = print) -> None:
        self._write_line = write_line
        self._job_id: str | None = None
        self._has_printed = False

    def run(self, options: dict[str, Any]) -> None:
        try:
            self._submit(options)
        except (Refusal, LoadlineError) as error:
            if options["json"] and not self._has_printed:
                self._print({"id": self._job_id, "error": results.serialize_error(error)})
            raise Refusal(escape_unprintable(results.serialize_error(error)["message"])) from None

    def _submit(self, options: dict[str, Any]) -> None:
        overrides = _parse_field_options(options)
        if options["source"] is None and options["params"] is None and options["fields"] is None:
            raise Invalid("Give a URL or a file, or --params for a class's Python function.")
        if (options["patience"] or 0) < 0:
            raise Invalid("Must be 0 or more.", "--patience")
        if options["assets"] and not options["assets"].is_dir():
            raise Invalid(f"There is no folder {options['assets']}.", "--assets")
        source = {} if options["source"] is None else sources.read(options["source"])
        if isinstance(source, list):
            entries = sources.apply_options_to_list(source, overrides, options["type"], options["assets"])
            self._submit_list(list(entries), options)
        else:
            self._submit_one(source, overrides, options)

    def _submit_one(self, fields: dict[str, Any], overrides: dict[str, Any], options: dict[str, Any]) -> None:
        if options["retry_failed"]:
            raise Invalid("It is for a list. One job runs each time that it is submitted.", "--retry-failed")
        fields = with_assets(sources.apply_options(fields, overrides, _get_output_type(options)), options["assets"])
        with _open_client(options, _PATIENCE_S) as client:
            job = single_job.submit(client, fields)
            self._job_id = job.id
            outcome = single_job.wait_and_download(client, job, options["output"])
        progress.print_warnings(outcome)
        if options["json"]:
            self._print(outcome)
        else:
            if outcome["result"]:
                self._write_line(json.dumps(outcome["result"], indent=2))
            for file in outcome["files"]:
                self._write_line(file)
        if error := outcome["error"]:
            raise Refusal(f"The job {job.id} ended as {error['code']}: {error['message']}")
        caveat = ", but its result may be incomplete. See the warnings above" if outcome["incomplete"] else ""
        print_line(f"The job {job.id} succeeded{caveat}.")

    def _submit_list(self, entries: list[ListedJob], options: dict[str, Any]) -> None:
        if not 0 < options["in_flight"] <= _MAX_IN_FLIGHT:
            raise Invalid(f"Must be from 1 to {_MAX_IN_FLIGHT}.", "--in-flight")
        folder = _get_output_folder(options)
        with _open_client(options, _LIST_PATIENCE_S) as client:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with closing(Journal(folder)) as journal:
                    run = job_list.ListRun(entries, folder, journal, options["retry_failed"], options["yes"])
                    self._run_list(client, run, options)
            except OSError as error:
                raise Invalid(f"Cannot write to {folder}: {error.strerror}.", "-o") from None

    def _run_list(self, client: Client, run: job_list.ListRun, options: dict[str, Any]) -> None:
        remaining = run.get_remaining()
        if earlier := len(run.entries) - len(remaining):
            print_line(f"{earlier} of {len(run.entries)} ended in an earlier run, and do not run again.")
        try:
            progress.show_progress(run.run(client, remaining, options["in_flight"]), earlier, len(run.entries))
        except BaseException:
            print_line("Stopped. Jobs that were accepted go on, and the same command collects them and runs the rest.")
            raise
        finally:
            run.write_results()
            counts = progress.count_results(run.rows())
            if options["json"]:
                self._print(counts | {"earlier": earlier, "jobs": list(run.rows())})
            else:
                self._write_line(escape_unprintable(progress.format_summary(counts)))
                self._write_line(str(run.folder / job_list.RESULTS_FILE))
        if counts["failed"]:
            hint = "" if options["retry_failed"] else " --retry-failed runs them again."
            raise Refusal(f"{counts['failed']} of {counts['total']} failed.{hint}")

    def _print(self, document: dict[str, Any]) -> None:
        self._has_printed = True
        self._write_line(json.dumps(document))


def _parse_field_options(options: dict[str, Any]) -> dict[str, Any]:
    fields = {} if options["fields"] is None else parse_json(options["fields"], "--fields")
    if not isinstance(fields, dict):
        raise Invalid("Must be a JSON object.", "--fields")
    if options["params"] is not None:
        fields["params"] = parse_json(options["params"], "--params")
    if options["secret"] or options["totp"]:
        secrets, seeds = (_parse_step_options(options[name], f"--{name}") for name in ("secret", "totp"))
        if in_both := secrets.keys() & seeds.keys():
            raise Invalid(f"--secret names the step {min(in_both)} too.", "--totp")
        fields["secrets"] = secrets | {step: {"totp": name} for step, name in seeds.items()}
    return fields | {name: options[name] for name in _NAME_OPTIONS if options[name]}


def _parse_step_options(values: list[str], option: str) -> dict[str, str]:
    """Return the secret's name for each step, from the values of an option that takes STEP=NAME."""
    names = {}
    for text in values:
        step, _, name = text.rpartition("=")  # the selector may contain one too
        if not (step and name):
            raise Invalid("Must be a step's number or selector and a secret's name, as in 7=password.", option)
        names[step] = name
    return names


def _get_output_type(options: dict[str, Any]) -> str | None:
    target: Path | None = options["output"]
    requested_type: str | None = options["type"]
    if target is None:
        return requested_type
    if os.path.isdir(target) or not os.path.isdir(target.absolute().parent):  # noqa: PTH112 (Path.is_dir can raise)
        raise Invalid(f"Cannot write {target}: it is a folder, or its folder does not exist.", "-o")
    with suppress(OSError):  # the target is new, or the source is an address
        if options["source"] and target.samefile(options["source"]):
            raise Invalid("The output would overwrite the input.", "-o")
    if (extension := sources.get_extension(target)) not in sources.OUTPUTS:
        raise Invalid(f"The file's extension chooses the output. Use one of .{', .'.join(sources.OUTPUTS)}.", "-o")
    if requested_type and sources.OUTPUTS[requested_type] != sources.OUTPUTS[extension]:
        raise Invalid(f"It differs from the extension of {target}.", "--type")
    return extension


def _get_output_folder(options: dict[str, Any]) -> Path:
    folder: Path | None = options["output"]
    if folder is None and options["source"] == "-":
        raise Invalid("Name a folder for the list's files.", "-o")
    if folder and sources.get_extension(folder) in sources.OUTPUTS:
        raise Invalid(f"For a list it is a folder, as in `-o pages --type {sources.get_extension(folder)}`.", "-o")
    return folder or Path(f"{Path(options['source']).stem}-output")


def get_server(options: dict[str, Any]) -> str | None:
    """Return the URL of the remote server, or None if the command acts on the local system."""
    # An empty --server is usually an unset shell variable, and must not fall back to the local system's admin.
    return (os.environ.get("LOADLINE_URL") or None) if options["server"] is None else options["server"]


def _open_client(options: dict[str, Any], patience_s: int) -> AbstractContextManager[Client]:
    patience_s = patience_s if options["patience"] is None else options["patience"]
    server = get_server(options)
    if server is None:
        from controlplane.submit import local_client  # noqa: PLC0415 (it imports models)

        return local_client.open_client(options["actor"] or "admin", patience_s, progress.RetryReporter())
    if options["actor"]:
        raise Invalid("On a remote server (--server, LOADLINE_URL), the token says who acts.", "--as")
    if options["patience"] is None:
        # A mistyped URL looks like a server that is restarting, so the first request gives up sooner.
        with Client(server, patience_s=_FIRST_PATIENCE_S) as first:
            first.lookup("regions?limit=1")
    return Client(server, patience_s=patience_s, on_retry=progress.RetryReporter())

import json
import math
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.commands import ActingCommand
from apps.core.errors import Invalid, Refusal, Unavailable
from apps.fleet import hosts
from apps.jobs import admission, ending, files, following
from apps.jobs.models import Job


class Command(ActingCommand):
    help = "Submit a job, wait for it, and save its output."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("source", metavar="URL_OR_FILE", help="an address, an HTML file, or a job as a .json file")
        parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .png, .jpg, .pdf or .html file")
        parser.add_argument("--assets", type=Path, metavar="DIR", help="the files that the HTML refers to")
        for name in ("class", "region", "profile", "identity"):
            parser.add_argument(f"--{name}", metavar="NAME")
        parser.add_argument("--json", action="store_true", help="print the outcome as JSON")

    def act(self, actor: User, **options: Any) -> None:
        target: Path | None = options["output"]
        try:
            job = self._submit(actor, target, options)
        except Refusal as refusal:
            if options["json"]:
                self.stdout.write(json.dumps({"id": None, "error": {"code": refusal.code, "message": str(refusal)}}))
            raise
        try:
            following.wait_for_end(job, math.inf)
        except (KeyboardInterrupt, SystemExit):
            ending.cancel(actor, job)
            raise
        self._report(job, files.save_artifacts(job, target), as_json=options["json"])

    def _submit(self, actor: User, target: Path | None, options: dict[str, Any]) -> Job:
        if target and (target.is_dir() or not target.absolute().parent.is_dir()):
            raise Invalid(f"Cannot write {target}: it is a folder, or its folder does not exist.", "-o")
        chosen = {name: options[name] for name in ("class", "region", "profile", "identity") if options[name]}
        upload = files.upload_from(options["source"], options["assets"], target, chosen)
        if not hosts.live().exists():
            raise Unavailable("No host is ready. Start `loadline up`, with the same LOADLINE_DATA.")
        return admission.submit(actor, upload)

    def _report(self, job: Job, saved: list[Path], *, as_json: bool) -> None:
        for warning in job.warnings:
            self.stderr.write(f"warning: {files.printable(warning['message'])}", style_func=str)
        if as_json:
            outcome = {name: getattr(job, name) for name in ("state", "result", "warnings", "error")}
            self.stdout.write(json.dumps({"id": str(job.pk), "files": list(map(str, saved)), **outcome}))
        else:
            for line in filter(None, [job.result and json.dumps(job.result, indent=2), *saved]):
                self.stdout.write(str(line))
        if job.error:
            raise Refusal(f"The job {job} ended as {job.error['code']}: {files.printable(job.error['message'])}")
        self.stderr.write(f"The job {job} succeeded.", style_func=str)

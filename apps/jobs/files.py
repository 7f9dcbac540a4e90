"""A job's files on the command line: those that it is made from, and those that it gives."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from apps.browser.order import MB
from apps.core.errors import Invalid, TooLarge
from apps.jobs import admission, artifacts
from apps.jobs.models import Job, Purpose
from apps.jobs.request import Upload, parse_json, with_output

_HTML = (".html", ".htm", ".xhtml")
_OUTPUTS: dict[str, dict[str, str]] = {
    ".png": {"type": "screenshot", "format": "png"},
    ".jpg": {"type": "screenshot", "format": "jpeg"},
    ".jpeg": {"type": "screenshot", "format": "jpeg"},
    ".pdf": {"type": "pdf"},
    ".html": {"type": "content"},
    ".htm": {"type": "content"},
}


def upload_from(source: str, assets: Path | None, target: Path | None, chosen: Mapping[str, str]) -> Upload:
    path = Path(source)
    is_file = os.path.isfile(source)  # noqa: PTH113 (Path.is_file raises on an address too long for a file name)
    suffix = path.suffix.lower()
    if is_file and suffix not in (*_HTML, ".json"):
        raise Invalid(f"{source} is neither an .html file nor a job as a .json file.")
    # `page.html` would pass for a host name, while `example.com/page.html` is an address.
    looks_local = source.startswith((".", "/", "~")) or "." not in path.parent.as_posix().strip(".")
    if not is_file and suffix in (*_HTML, ".json") and ":" not in source and looks_local:
        raise Invalid(f"There is no file {source}.")
    if is_file and target and target.exists() and target.samefile(path):
        raise Invalid("The output would overwrite the input.", "-o")

    named = _assets_in(assets) if assets else {}
    size = sum(file.stat().st_size for file in [*named.values(), *([path] if is_file else [])])
    if size > (most := admission.largest_request_mb()) * MB:
        raise TooLarge(f"The files are past the limit of {most} MB.")
    fields: Any = {} if is_file else {"url": source}
    if is_file and suffix == ".json":
        fields = parse_json(_read(path))
    if isinstance(fields, dict):
        fields = fields | dict(chosen)
        if target:
            fields = with_output(fields, _output_for(target))
    html = _read(path) if is_file and suffix in _HTML else None
    return Upload(fields, size, html, {name: _read(file) for name, file in named.items()})


def _output_for(target: Path) -> dict[str, str]:
    if output := _OUTPUTS.get(target.suffix.lower()):
        return output
    raise Invalid(f"The file's extension chooses the output. Use one of {', '.join(_OUTPUTS)}.", "-o")


def _assets_in(folder: Path) -> dict[str, Path]:
    """Hidden files stay behind: the folder is often a project, with its `.git` and `.env`."""
    if not folder.is_dir():
        raise Invalid(f"There is no folder {folder}.", "--assets")
    found: dict[str, Path] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files = (Path(parent, name) for name in names if not name.startswith("."))
        found |= {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
    return found


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise Invalid(f"Cannot read {file}: {error.strerror}.") from None


def save_artifacts(job: Job, target: Path | None) -> list[Path]:
    """The output goes to `target`, and the others beside it, named after the job so that they replace nothing."""
    saved = []
    for artifact in job.artifacts.all():
        path = (target.parent if target else Path()) / f"{str(job.pk)[:8]}-{artifact.name}"
        saved.append(target if target and artifact.purpose == Purpose.OUTPUT else path)
        try:
            with artifacts.open_file(artifact) as stored, saved[-1].open("wb") as copy:
                shutil.copyfileobj(stored, copy)
        except OSError as error:
            raise Invalid(f"The job {job} has ended, but {saved[-1]} could not be saved: {error.strerror}.") from None
    return saved


def printable(text: str) -> str:
    """A page's words, with no escape sequence for the terminal to obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)

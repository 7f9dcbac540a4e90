"""Add the files of the folder in `--assets` to a job."""

import itertools
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apps.core.errors import Invalid, TooLarge

_MAX_ASSETS = 1000


def with_assets(job: dict[str, Any], folder: Path | None) -> dict[str, Any]:
    """Add all the folder's files to a job with `html`, and to any other job the files that its steps upload."""
    if folder is None or not isinstance(own := job.get("assets", {}), dict):
        return job  # the server reports the invalid field
    files = _list_visible_files(folder) if job.get("html") else _find_uploaded_files(job, folder)
    assets = {file.relative_to(folder).as_posix(): file for file in itertools.islice(files, _MAX_ASSETS + 1)}
    if len(assets) > _MAX_ASSETS:
        raise TooLarge(f"There are more than the limit of {_MAX_ASSETS} assets.", "--assets")
    if duplicates := own.keys() & assets.keys():
        raise Invalid(f"The job has an asset named {min(duplicates)!r} too.", "--assets")
    return job | {"assets": own | assets} if assets else job


def _list_visible_files(folder: Path) -> Iterator[Path]:
    """Yield the folder's files, except hidden ones: it is often a project, with its `.git` and `.env`."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from filter(Path.is_file, (Path(parent, name) for name in names if not name.startswith(".")))


def _find_uploaded_files(job: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Yield the visible files in the folder that the steps name. The server reports an invalid step or missing file."""
    # The job's schema takes longer to import than the rest of the command.
    from pydantic import ValidationError  # noqa: PLC0415

    from apps.jobspec.assets import to_relative_path  # noqa: PLC0415
    from apps.jobspec.work import Work  # noqa: PLC0415

    try:
        work = Work.model_validate({name: job[name] for name in ("steps", "recording") if name in job})
    except ValidationError:
        return
    for path in {to_relative_path(name) for _, name in work.uploads}:
        if not any(part.startswith(".") for part in path.split("/")):
            spellings = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
            # Path.is_file raises on a name that is too long.
            yield from itertools.islice(filter(os.path.isfile, (folder / spelling for spelling in spellings)), 1)

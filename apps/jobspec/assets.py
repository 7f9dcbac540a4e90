"""The names of a job's assets, and which of the assets its steps upload."""

import posixpath
import re
import unicodedata
from collections.abc import Mapping

from apps.core.errors import Invalid
from apps.jobspec.work import Work


def normalize_name(name: str) -> str:
    """Return the name under which an asset is stored. Raise Invalid if it is not a relative path."""
    path = to_relative_path(name)
    if path.partition("/")[0] in ("", ".", "..") or len(path) > 1024 or re.search("[\0-\x1f\ud800-\udfff]", path):
        raise Invalid("An asset's name is a relative path without `..`, such as img/logo.png.", "assets", name[:100])
    return path


def get_file_name(name: str) -> str:
    """Return an asset's name without its folders, which is the name that a site receives."""
    return posixpath.basename(to_relative_path(name))


def select_uploads(work: Work, assets: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return the assets that the steps upload, by the names that the steps use. A missing one is left out."""
    # macOS decomposes the accents in file names, while a name that is typed is usually composed.
    by_name = {unicodedata.normalize("NFC", name): data for name, data in assets.items()} | dict(assets)
    uploads = {}
    for _, name in work.uploads:
        path = to_relative_path(name)
        if (data := by_name.get(path, by_name.get(unicodedata.normalize("NFC", path)))) is not None:
            uploads[name] = data
    return uploads


def require_uploads(work: Work, assets: Mapping[str, bytes]) -> None:
    """Raise Invalid if a step uploads a file that is not among the assets."""
    found = select_uploads(work, assets)
    for place, name in work.uploads:
        if name not in found:
            raise Invalid(f"The job has no asset named {name[:100]!r} to upload. Send the file in `assets`.", *place)


def to_relative_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")

"""Kept browsers. A new machine's own is seldom the same build, and no other can be promoted without the active one."""

import itertools
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from django.conf import settings

from apps.browser import builds
from apps.configuration.backups import folders
from apps.configuration.backups.archive import Entry, Part, Writer
from apps.core import programs
from apps.policies.models import Release
from apps.rollouts import copies

logger = logging.getLogger(__name__)


def lacking() -> list[str]:
    return [it.name for it in copies.needed() if not builds.kept(it.digest)]


def add_to(writer: Writer, releases: Iterable[Release]) -> list[str]:
    """Names those that it has added: this machine has no copy of a browser that it never ran, or runs in place."""
    added, digests = [], set()
    for release in releases:
        program = builds.kept(release.digest)
        if program and (folder := programs.copy_around(program)):
            if release.digest not in digests:
                _add(writer, release.digest, folder, program)
            added.append(release.name)
            digests.add(release.digest)
    return added


def _add(writer: Writer, digest: str, folder: Path, program: Path) -> None:
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            writer.add(Part.BROWSER, name, [], digest=digest, link=str(path.readlink()))
        elif path.is_file():
            folders.add_file(writer, Part.BROWSER, name, path, digest=digest, is_program=path == program)


def _draft() -> Path:
    folder: Path = settings.DATA.path / "restoring.app"  # on macOS, a browser is known by that ending
    return folder


def keep(entries: Iterable[Entry]) -> None:
    """Copies are named by their content and shared by all data folders, so a failed restore may leave them."""
    for digest, its in itertools.groupby(entries, lambda entry: entry.about["digest"]):
        if not builds.kept(digest):
            _keep(its)


def _keep(entries: Iterable[Entry]) -> None:
    names = []

    def noting(entry: Entry) -> Entry:
        if entry.about.get("is_program"):
            names.append(entry.name)
        return entry

    discard()
    folders.unpack(map(noting, entries), _draft())
    try:
        # Where it cannot be copied, a browser is noted in place, and this place is about to go.
        programs.keep_copy(_draft())
        builds.keep(_draft() / names[0])
    except builds.BrowserMissing as error:
        logger.warning("A browser in the backup does not run on this machine. %s", error)
    discard()


def discard() -> None:
    shutil.rmtree(_draft(), ignore_errors=True)

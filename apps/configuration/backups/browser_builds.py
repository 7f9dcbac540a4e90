"""Back up and restore this machine's copies of browser builds.

A new machine seldom has the same build, and no other release can be promoted without the active one.
"""

import itertools
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

from django.conf import settings

from apps.configuration.backups import folders
from apps.configuration.backups.archive import ArchiveEntry, ArchiveWriter, EntryType
from apps.core.system import executable_copies
from apps.machine import browser_builds
from apps.policies.models import Release
from apps.rollouts.releases import local_builds

logger = logging.getLogger(__name__)


def get_missing_releases() -> list[str]:
    needed = local_builds.get_needed_releases()
    return [release.name for release in needed if not browser_builds.find_stored_build(release.digest)]


def add_to_archive(writer: ArchiveWriter, releases: Iterable[Release]) -> list[str]:
    """Add the releases' builds, and return the names of those added. A build with no local copy is skipped."""
    added, digests = [], set()
    for release in releases:
        program = browser_builds.find_stored_build(release.digest)
        if program and (folder := executable_copies.find_containing_copy(program)):
            if release.digest not in digests:
                _add_build(writer, release.digest, folder, program)
            added.append(release.name)
            digests.add(release.digest)
    return added


def _add_build(writer: ArchiveWriter, digest: str, folder: Path, program: Path) -> None:
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            writer.add(EntryType.BROWSER, name, [], digest=digest, link=str(path.readlink()))
        elif path.is_file():
            folders.add_file(writer, EntryType.BROWSER, name, path, digest=digest, is_program=path == program)


def _staging_folder() -> Path:
    return Path(settings.DATA.path, "restoring.app")  # macOS recognizes a browser by the .app suffix


def install(entries: Iterable[ArchiveEntry]) -> None:
    """Install the missing builds. A failed restore may leave them, since all data folders share them by digest."""
    for digest, build_entries in itertools.groupby(entries, lambda entry: entry.metadata["digest"]):
        if not browser_builds.find_stored_build(digest):
            _install_build(build_entries)


def _install_build(entries: Iterable[ArchiveEntry]) -> None:
    discard_staged()
    unpacked = folders.unpack(entries, _staging_folder())
    programs = [entry.name for entry in unpacked if entry.metadata.get("is_program")]
    try:
        # Copy first, so that a failure raises. Otherwise the build could be registered in the staging folder.
        executable_copies.ensure_copy(_staging_folder())
        browser_builds.store_build(_staging_folder() / programs[0])
    except browser_builds.BrowserMissing as error:
        logger.warning("A browser build in the backup cannot run on this machine. %s", str(error))
    discard_staged()


def discard_staged() -> None:
    shutil.rmtree(_staging_folder(), ignore_errors=True)

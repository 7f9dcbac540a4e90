"""Copies of the programs that Loadline runs, named by their content, which no package upgrade can change."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import platformdirs

SYSTEM_FOLDER = Path("/var/lib/loadline")
_MOST_BYTES = 3 * 10**9  # more than this is a build tree or someone's downloads, not a program


def home() -> Path:
    # Root runs its programs as unprivileged users, who cannot enter root's own home.
    return SYSTEM_FOLDER / "programs" if os.geteuid() == 0 else platformdirs.user_data_path("loadline-programs")


def keep_copy(source: Path, parts: Sequence[str] = (".",)) -> Path:
    """A copy of these parts of the folder that every user may read and run. Its name is the digest of its content."""
    files = _files(source, parts)
    stamp = _stamp(source, files)
    if (seen := recall(stamp)) and (home() / seen).is_dir():
        return home() / seen
    if size(source, parts) > _MOST_BYTES:
        raise OSError(f"{source} holds more than {_MOST_BYTES // 10**9} GB")
    with _locked():
        copy = home() / _digest(source, files)
        if not copy.is_dir():
            staging = home() / "staging"
            shutil.rmtree(staging, ignore_errors=True)
            try:
                _copy(source, files, staging)
                if _stamp(source, _files(source, parts)) != stamp:
                    raise OSError(f"{source} changed while it was being copied")
                staging.rename(copy)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    note(stamp, copy.name)
    return copy


def copy_around(path: Path) -> Path | None:
    """The copy that has this file. None for a program that runs in place."""
    return home() / path.relative_to(home()).parts[0] if path.is_relative_to(home()) else None


def size(folder: Path, parts: Sequence[str] = (".",)) -> int:
    return sum((folder / file).lstat().st_size for file in _files(folder, parts))


def put_in_bin(copy: Path) -> None:
    """In one step, since half a folder must not be left under a name that vouches for its content."""
    copy.rename(tempfile.mkdtemp(prefix="bin-", dir=home()))


def empty_bin() -> None:
    for folder in home().glob("bin-*"):
        shutil.rmtree(folder)


def note(key: str, value: str) -> None:
    make_public(home() / "notes")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=home() / "notes", delete=False) as draft:
        draft.write(value)
    Path(draft.name).replace(_note_file(key))


def recall(key: str) -> str | None:
    try:
        return _note_file(key).read_text(encoding="utf-8")
    except OSError:
        return None


def make_public(folder: Path) -> None:
    """Creates the folder and its missing parents so that everyone can enter, whatever the umask. Changes no other."""
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        missing.chmod(0o755)


def _note_file(key: str) -> Path:
    return home() / "notes" / hashlib.sha256(os.fsencode(key)).hexdigest()


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    make_public(home())
    with os.fdopen(os.open(home() / "lock", os.O_CREAT | os.O_RDWR, 0o600)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _files(source: Path, parts: Sequence[str]) -> list[Path]:
    found = (path for part in parts for path in (source / part).rglob("*"))
    return sorted(path.relative_to(source) for path in found if path.is_file() or _link(source, path))


def _link(source: Path, path: Path) -> Path | None:
    """Where a link that stays inside the folder points. macOS bundles are signed with theirs; others are followed."""
    if path.is_symlink() and not path.readlink().is_absolute() and path.resolve().is_relative_to(source.resolve()):
        return path.readlink() if path.exists() else None
    return None


def _stamp(source: Path, files: Sequence[Path]) -> str:
    """Changes whenever a file does, without reading any."""
    stats = [(file, (source / file).stat()) for file in files]
    return repr((source, [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]))


def _digest(source: Path, files: Sequence[Path]) -> str:
    whole = hashlib.sha256()
    for file in files:
        whole.update(os.fsencode(file) + b"\0")
        if link := _link(source, source / file):
            whole.update(hashlib.sha256(os.fsencode(link)).digest())
        else:
            with (source / file).open("rb") as content:
                whole.update(hashlib.file_digest(content, "sha256").digest())
    return whole.hexdigest()


def _copy(source: Path, files: Sequence[Path], target: Path) -> None:
    for file in files:
        make_public((target / file).parent)
        if link := _link(source, source / file):
            (target / file).symlink_to(link)
            continue
        shutil.copyfile(source / file, target / file)
        (target / file).chmod(0o755 if (source / file).stat().st_mode & 0o100 else 0o644)
        # A power cut must not leave an empty file in a folder whose name vouches for its content.
        with (target / file).open("rb") as written:
            os.fsync(written)

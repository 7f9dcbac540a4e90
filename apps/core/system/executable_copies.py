"""Content-addressed copies of the programs that Loadline runs, so that a package upgrade cannot change them."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import platformdirs

from apps.core.system.files import lock, sync_to_disk

SYSTEM_FOLDER = Path("/var/lib/loadline")
_BUNDLE_SUFFIX = ".app"
_VARIANT = "-variant-"
_MAX_BYTES = 3 * 10**9  # more than this is a build tree or someone's downloads, not a program


def get_root() -> Path:
    # Root runs its programs as unprivileged users, who cannot enter root's own home.
    return SYSTEM_FOLDER / "programs" if os.geteuid() == 0 else platformdirs.user_data_path("loadline-programs")


def ensure_copy(source: Path, parts: Sequence[str] = (".",)) -> Path:
    """Copy these parts of a folder, unless a copy exists, and return the copy. Every user may read and run it."""
    files = _list_files(source, parts)
    signature = _get_stat_signature(source, files)
    if (known_digest := read_note(signature)) and (copy := find_copy(known_digest)):
        return copy
    if get_size(source, parts) > _MAX_BYTES:
        raise OSError(f"{source} holds more than {_MAX_BYTES // 10**9} GB")
    with _locked():
        digest = _hash_files(source, files)
        if not (copy := find_copy(digest)):
            copy = get_root() / (digest + _get_bundle_suffix(source))
            with _staged(copy) as staging:
                _copy_files(source, files, staging)
                if _get_stat_signature(source, _list_files(source, parts)) != signature:
                    raise OSError(f"{source} changed while it was being copied")
    write_note(signature, digest)
    return copy


def find_copy(digest: str) -> Path | None:
    """Return the copy with this digest, if there is one.

    A macOS bundle that version 0.1.0 copied has no suffix, and is renamed here.
    """
    plain, bundle = get_root() / digest, get_root() / (digest + _BUNDLE_SUFFIX)
    if _get_bundle_suffix(plain):
        with contextlib.suppress(OSError):  # another process has just renamed it, or the folder is read-only
            plain.rename(bundle)
    return next((copy for copy in (bundle, plain) if copy.is_dir()), None)


def get_digest(copy: Path) -> str:
    return copy.name.removesuffix(_BUNDLE_SUFFIX)


def is_unchanged(source: Path, copy: Path) -> bool:
    """Return true if `copy` was made from this folder and no file in the folder has changed since."""
    try:
        return read_note(_get_stat_signature(source, _list_files(source, (".",)))) == get_digest(copy)
    except OSError:
        return False


def make_symlink_variant(copy: Path, name: str, target: Path) -> Path:
    """Return a variant of the copy in which the file `name` is a symbolic link. Its other files are hard links."""
    variant = get_root() / f"{copy.name}{_VARIANT}{hashlib.sha256(os.fsencode(target / name)).hexdigest()[:12]}"
    with _locked():
        if not variant.is_dir():
            with _staged(variant) as staging:
                shutil.copytree(copy, staging, symlinks=True, copy_function=os.link)
                (staging / name).unlink(missing_ok=True)
                (staging / name).symlink_to(target)
    return variant


def find_containing_copy(path: Path) -> Path | None:
    """Return the copy that contains this file, or None for a program that runs in place."""
    return get_root() / path.relative_to(get_root()).parts[0] if path.is_relative_to(get_root()) else None


def get_size(folder: Path, parts: Sequence[str] = (".",)) -> int:
    return sum((folder / file).lstat().st_size for file in _list_files(folder, parts))


def move_to_trash(copy: Path) -> None:
    """Move a copy and its variants aside atomically, so that no half-deleted folder keeps its digest as its name."""
    for folder in (*get_root().glob(f"{copy.name}{_VARIANT}*"), copy):
        folder.rename(tempfile.mkdtemp(prefix="bin-", dir=get_root()))


def empty_trash() -> None:
    for folder in get_root().glob("bin-*"):
        shutil.rmtree(folder)


def write_note(key: str, value: str) -> None:
    """Store a small value on disk under a key, for `read_note`."""
    make_public_folder(get_root() / "notes")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=get_root() / "notes", delete=False) as draft:
        draft.write(value)
    Path(draft.name).replace(_note_file(key))


def read_note(key: str) -> str | None:
    try:
        return _note_file(key).read_text(encoding="utf-8")
    except OSError:
        return None


def make_public_folder(folder: Path) -> None:
    """Create the folder and its missing parents with mode 755, whatever the umask. Leave existing folders alone."""
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        missing.chmod(0o755)


def _note_file(key: str) -> Path:
    return get_root() / "notes" / hashlib.sha256(os.fsencode(key)).hexdigest()


def _locked() -> BinaryIO:
    make_public_folder(get_root())
    return lock(get_root() / "lock")


@contextlib.contextmanager
def _staged(target: Path) -> Iterator[Path]:
    """Yield a path to build a folder at, and rename it to `target` once it is complete. The caller holds the lock."""
    staging = get_root() / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        yield staging
        staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _get_bundle_suffix(folder: Path) -> str:
    """Return ".app" for a macOS bundle. Without that suffix Chromium does not find its own frameworks and helpers."""
    return _BUNDLE_SUFFIX if (folder / "Contents" / "MacOS").is_dir() else ""


def _list_files(source: Path, parts: Sequence[str]) -> list[Path]:
    paths = (path for part in parts for path in (source / part).rglob("*"))
    return sorted(path.relative_to(source) for path in paths if path.is_file() or _get_internal_link(source, path))


def _get_internal_link(source: Path, path: Path) -> Path | None:
    """Return the target of a symlink that stays inside the folder. Such links are kept, as macOS bundles sign them."""
    if path.is_symlink() and not path.readlink().is_absolute() and path.resolve().is_relative_to(source.resolve()):
        return path.readlink() if path.exists() else None
    return None


def _get_stat_signature(source: Path, files: Sequence[Path]) -> str:
    """Return a string that changes whenever a file does, without reading any file."""
    stats = [(file, (source / file).stat()) for file in files]
    return repr((source, [(file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]))


def _hash_files(source: Path, files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(os.fsencode(file) + b"\0")
        if link := _get_internal_link(source, source / file):
            digest.update(hashlib.sha256(os.fsencode(link)).digest())
        else:
            with (source / file).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _copy_files(source: Path, files: Sequence[Path], target: Path) -> None:
    for file in files:
        make_public_folder((target / file).parent)
        if link := _get_internal_link(source, source / file):
            (target / file).symlink_to(link)
            continue
        shutil.copyfile(source / file, target / file)
        (target / file).chmod(0o755 if (source / file).stat().st_mode & 0o100 else 0o644)
        # A power cut must not leave an empty file in a folder that is named after its content.
        sync_to_disk(target / file)

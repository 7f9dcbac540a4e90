"""The data folder (LOADLINE_DATA): its paths, keys and database. Only `create` and `save_missing_keys` write to it."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import environ
import platformdirs

from apps.core.errors import Conflict, Invalid, Unavailable
from apps.core.system import files

FORMAT = 1
"""The folder's format. It implies the embedded PostgreSQL's major version, 18, since no other can open its files."""
_KEEPALIVES = {"keepalives_idle": 4, "keepalives_interval": 2, "keepalives_count": 3, "tcp_user_timeout": 10_000}
# Otherwise a process that freezes or is cut off in a transaction keeps a host's or class's row locked for all others.
_SESSION_OPTIONS = "-c idle_in_transaction_session_timeout=10s"


@dataclass(frozen=True)
class DataFolder:
    path: Path

    @classmethod
    def current(cls) -> "DataFolder":
        path = Path(os.environ.get("LOADLINE_DATA") or platformdirs.user_data_path("loadline")).expanduser().resolve()
        # Export the absolute path, since a child process may have another working folder or home.
        os.environ["LOADLINE_DATA"] = str(path)
        folder = cls(path)
        # A shell may have set libpq's variables for another database, and no connection option can override PGSERVICE.
        os.environ.pop("PGHOSTADDR", None)  # it overrides a connection's host, even a socket
        if folder.embedded:
            for name in [name for name in os.environ if name.startswith("PG") and name != "PGCONNECT_TIMEOUT"]:
                del os.environ[name]
        return folder

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    @property
    def run(self) -> Path:
        """The folder of PID files and locks."""
        return self.path / "run"

    @property
    def secret_file(self) -> Path:
        return self.path / "secret-key"

    @property
    def keys_file(self) -> Path:
        return self.path / "encryption-keys"

    @property
    def sockets(self) -> Path:
        """The folder of PostgreSQL's socket. In /tmp, since its path has at most 103 bytes and TMPDIR may vary."""
        return Path("/tmp") / f"loadline-db-{hashlib.sha256(bytes(self.path)).hexdigest()[:20]}"

    @property
    def embedded(self) -> bool:
        return not os.environ.get("LOADLINE_DATABASE_URL")

    def secret_key(self) -> str:
        return os.environ.get("LOADLINE_SECRET_KEY") or _read_or_empty(self.secret_file)

    def encryption_keys(self) -> list[str]:
        """Return the encryption keys, newest first."""
        setting = os.environ.get("LOADLINE_ENCRYPTION_KEYS")
        return _strip_keys(setting.split(",") if setting else _read_or_empty(self.keys_file).splitlines())

    def database_settings(self) -> dict[str, Any]:
        """Return the entry for Django's DATABASES."""
        entry: dict[str, Any] = {"HOST": str(self.sockets), "PORT": 5432, "NAME": "postgres", "USER": "loadline"}
        if not self.embedded:
            entry = _parse_database_url(os.environ["LOADLINE_DATABASE_URL"])
        configured = entry.get("OPTIONS", {})
        defaults = {
            "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT") or (10 if self.embedded else 5),
            # On macOS, looking for Kerberos credentials crashes a process that has forked.
            "gssencmode": os.environ.get("PGGSSENCMODE") or "disable",
            **({} if self.embedded else _KEEPALIVES),
        }
        # If a server setting occurs twice, the later value wins. Our connections apply these after login.
        session = f"{_SESSION_OPTIONS} {configured.get('options', os.environ.get('PGOPTIONS', ''))}".strip()
        return entry | {"ENGINE": "controlplane.database", "OPTIONS": defaults | configured | {"options": session}}

    def stored_keys(self) -> tuple[str, list[str]]:
        """Return the secret key and the encryption keys in the folder's files, ignoring the environment."""
        return _read_or_empty(self.secret_file), _strip_keys(_read_or_empty(self.keys_file).splitlines())

    def key_locations(self) -> list[str]:
        """Return the name of each variable or file that a key comes from."""
        files_by_variable = {"LOADLINE_SECRET_KEY": self.secret_file, "LOADLINE_ENCRYPTION_KEYS": self.keys_file}
        locations = [name if os.environ.get(name) else str(file) for name, file in files_by_variable.items()]
        return locations if self.encryption_keys() else locations[:1]

    def save_missing_keys(self, secret_key: str, encryption_keys: list[str]) -> list[Path]:
        """Write the keys that the folder does not have yet, and return the files written."""
        written = []
        for file, keys in ((self.secret_file, _strip_keys([secret_key])), (self.keys_file, encryption_keys)):
            if keys and not _read_or_empty(file):
                files.write_private(file, "".join(f"{key}\n" for key in keys).encode())
                written.append(file)
        return written

    def create(self, *, with_key: bool = True) -> None:
        self.check()
        # Otherwise a fleet's only key would be generated here, and lost with the container.
        if with_key and not (self.embedded or self.secret_key()) and "LOADLINE_SECRET_KEY" in os.environ:
            raise Invalid("LOADLINE_SECRET_KEY is empty. Give every machine the same, as from `openssl rand -hex 32`.")
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            # A folder that is not empty, such as a home, keeps its mode. What we put in it is private anyway.
            if self.path.stat().st_uid == os.geteuid() and not any(self.path.iterdir()):
                self.path.chmod(0o700)
            self.run.mkdir(0o700, exist_ok=True)
            self.artifacts.mkdir(0o700, exist_ok=True)
            with files.lock(self.run / "create.lock"):
                if with_key and not self.secret_key():
                    files.write_private(self.secret_file, f"{secrets.token_urlsafe(48)}\n".encode())
                if not (self.path / "format").exists():
                    files.write_private(self.path / "format", f"{FORMAT}\n".encode())
        except OSError as error:
            raise _unusable_folder_error(self.path, error) from error

    def check(self) -> None:
        marker = self.path / "format"
        try:
            owner = marker.stat().st_uid
        except FileNotFoundError:
            return
        except OSError as error:
            raise _unusable_folder_error(self.path, error) from error
        if owner != os.geteuid():
            raise Conflict(f"The data folder {self.path} belongs to the user with id {owner}. Run this as that user.")
        if (version := _read_or_empty(marker)) != str(FORMAT):
            raise Conflict(
                f"The data folder {self.path} has format {version[:20]!r}, and this Loadline reads format {FORMAT}. "
                "Upgrade Loadline, or set LOADLINE_DATA to another folder."
            )


def _parse_database_url(url: str) -> dict[str, Any]:
    # The URL holds a password, so no message quotes it.
    refusal = Invalid(
        "LOADLINE_DATABASE_URL must look like postgres://USER:PASSWORD@HOST:PORT/NAME, "
        "with special characters in the password percent-encoded."
    )
    if not url.startswith(("postgres://", "postgresql://")):
        raise refusal
    try:
        entry: dict[str, Any] = environ.Env.db_url_config(url)
    except ValueError:
        raise refusal from None
    # A socket folder in place of the host is parsed as part of the name, and libpq would then use its default server.
    if not entry.get("NAME") or "/" in entry["NAME"]:
        raise refusal
    return entry


def _strip_keys(keys: list[str]) -> list[str]:
    return [key.strip() for key in keys if key.strip()]


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise _unusable_folder_error(path.parent, error) from error


def _unusable_folder_error(folder: Path, error: OSError) -> Unavailable:
    return Unavailable(f"Cannot use {folder} as the data folder (LOADLINE_DATA): {error.strerror}.")

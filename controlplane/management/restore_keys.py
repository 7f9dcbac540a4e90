"""Find the keys that open a backup: in the environment, in a folder, or in the file under its passphrase."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from apps.configuration.backups.archive import BackupHeader, KeysMissing, SystemKeys
from apps.core.errors import Conflict, Invalid
from controlplane.config.data_folder import DataFolder
from controlplane.management import passphrase_input


@dataclass(frozen=True)
class Passphrase:
    """The passphrase from the environment, or else from a prompt."""

    from_environment: str | None = field(repr=False)
    is_piped: bool
    """Whether the backup comes on standard input, so that only standard error can show that there is a terminal."""

    @property
    def can_prompt(self) -> bool:
        return passphrase_input.is_interactive(sys.stderr if self.is_piped else sys.stdin)

    def decrypt_keys(self, header: BackupHeader) -> SystemKeys:
        if header.encrypted_keys is None:
            raise KeysMissing("This backup was made without a passphrase, so it holds no keys.")
        if self.from_environment is not None:
            return SystemKeys.decrypt(header.encrypted_keys, passphrase_input.require_not_blank(self.from_environment))
        if not self.can_prompt:
            raise KeysMissing(f"This backup needs its passphrase. Set {passphrase_input.VARIABLE}, or use a terminal.")
        return SystemKeys.decrypt(header.encrypted_keys, passphrase_input.prompt("Passphrase of the backup: "))


class KeyFinder:
    """Chooses the keys that the restored system will run with."""

    def __init__(self, folder: DataFolder, passphrase: Passphrase, keys_folder: str | None) -> None:
        self._folder, self._passphrase, self._has_keys_folder = folder, passphrase, keys_folder is not None
        self.new_keys = SystemKeys("", []) if keys_folder is None else _read_keys(Path(keys_folder))
        """The keys to save in the new data folder."""
        self.used_passphrase = False

    def find(self, header: BackupHeader) -> SystemKeys:
        if self._needs_passphrase(header):
            self._use_keys_from_file(header)
        return self._get_effective_keys()

    def _needs_passphrase(self, header: BackupHeader) -> bool:
        if header.encrypted_keys is None or self._has_keys_folder:
            return False
        # A passphrase that is set is always checked, so that a dry run on the old machine proves it.
        if self._passphrase.from_environment is not None:
            return True
        return header.find_missing_key(self._get_effective_keys()) is not None and self._passphrase.can_prompt

    def _use_keys_from_file(self, header: BackupHeader) -> None:
        keys, self.used_passphrase = self._passphrase.decrypt_keys(header), True
        self.new_keys = SystemKeys(
            "" if os.environ.get("LOADLINE_SECRET_KEY") else keys.secret,
            [] if os.environ.get("LOADLINE_ENCRYPTION_KEYS") else keys.encryption,
        )
        if missing := header.find_missing_key(self._get_effective_keys()):
            variable = "LOADLINE_SECRET_KEY" if missing == "secret key" else "LOADLINE_ENCRYPTION_KEYS"
            raise Conflict(
                f"{variable} does not match the backup, so the restored system could not read its data. "
                "Unset it, or set it to the value that this command prints with --print-keys."
            )

    def _get_effective_keys(self) -> SystemKeys:
        """Return the keys that every later command will have. The environment takes precedence over files."""
        secret = os.environ.get("LOADLINE_SECRET_KEY") or self.new_keys.secret or self._folder.secret_key()
        if self.new_keys.encryption and not os.environ.get("LOADLINE_ENCRYPTION_KEYS"):
            return SystemKeys(secret, self.new_keys.encryption)
        return SystemKeys(secret, self._folder.encryption_keys())


def _read_keys(path: Path) -> SystemKeys:
    keys = SystemKeys(*DataFolder(path).stored_keys()) if path.is_dir() else None
    if not keys or not (keys.secret or keys.encryption):
        raise Invalid(f"{str(path)!r} is not a folder that holds the file secret-key or encryption-keys.", "--keys")
    return keys

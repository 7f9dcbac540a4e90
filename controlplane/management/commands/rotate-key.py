import os
import secrets
from typing import Any

from django.contrib.auth.models import User

from apps.configuration import key_rotation
from apps.core.encryption import CannotDecrypt
from apps.core.errors import Conflict
from apps.core.management.base import ActingCommand
from apps.core.system import files
from controlplane.config.data_folder import DataFolder


class Command(ActingCommand):
    help = (
        "Encrypt job inputs, saved sessions and secrets again, with a new key. "
        "On a fleet, first put the new key at the front of LOADLINE_ENCRYPTION_KEYS on every machine."
    )

    def act(self, actor: User, **options: Any) -> None:
        key_rotation.require_admin(actor)
        folder = DataFolder.current()
        with files.lock(folder.run / "rotate-key.lock"):
            if folder.embedded and not os.environ.get("LOADLINE_ENCRYPTION_KEYS"):
                # The old keys stay after the new one, for values not yet encrypted again and for backups.
                keys = [secrets.token_urlsafe(48), *folder.encryption_keys()]
                files.write_private(folder.keys_file, "".join(f"{key}\n" for key in keys).encode())
                self.stdout.write(f"The new key is the first line of {folder.keys_file}.")
            elif not folder.encryption_keys():
                raise Conflict(
                    "Put the new key first in LOADLINE_ENCRYPTION_KEYS on every machine, then run this again."
                )
            result = key_rotation.reencrypt_all(actor)
        self.stdout.write(f"Values encrypted with the newest key: {result.values}.")
        if result.unreadable:
            raise CannotDecrypt(f"No key here opens: {'; '.join(result.unreadable)}. Add their key, or replace them.")
        if result.outdated_hosts:
            raise Conflict(
                f"These hosts still encrypt with an older key: {', '.join(result.outdated_hosts)}. "
                "Restart them with the new key first, then run this again."
            )

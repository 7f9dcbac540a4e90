"""The password and the token in the banner of `loadline up`. A terminal gets them; a log gets only their paths."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

from apps.configuration import startup_banner
from apps.core.models import TemporaryPassword
from apps.core.rendering.formats import format_utc
from apps.core.system import files
from apps.policies import admin_password, permissions
from controlplane.config.data_folder import DataFolder


def is_unlogged_terminal(descriptor: int, container_log: Path = Path("/proc/1/fd/1")) -> bool:
    """Return true for a terminal, unless it is that of a container's first process, which the runtime logs."""
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(descriptor), container_log.stat()):
            return False
    return os.isatty(descriptor)


class BannerCredentials:
    def __init__(self, folder: DataFolder) -> None:
        self._password_file = folder.path / "admin-password"
        self._header_file = folder.path / "authorization-header"
        self._may_print = is_unlogged_terminal(sys.stdout.fileno())

    def ensure_password(self) -> None:
        """Generate a password if no admin has one, and keep it in the data folder for the banners of later starts."""
        if admin := admin_password.get_admin_needing_password():
            files.write_private(self._password_file, f"{admin_password.generate(admin)}\n".encode())

    def sign_in_rows(self) -> dict[str, str]:
        """Return the banner's rows that say how to sign in."""
        admin = permissions.get_local_admins()[0]
        change = f"`loadline changepassword {admin}`"
        if not (temporary := TemporaryPassword.objects.filter(user=admin).first()):
            self._password_file.unlink(missing_ok=True)
            return {"User": f"{admin} ({change} sets a new password)"}
        rows = {"User": admin.username}
        with contextlib.suppress(FileNotFoundError):
            # After a restore, the file may belong to another database.
            if admin.check_password(password := self._password_file.read_text().strip()):
                rows["Password"] = password if self._may_print else f"in the file {self._password_file}"
        return rows | {"Note": f"the password expires on {format_utc(temporary.expires_at)}; {change} sets your own"}

    def curl_header(self) -> str:
        """Create a token that lasts a day, and return the argument of curl's -H option that sends it."""
        header = f"Authorization: Bearer {startup_banner.issue_starter_token()}"
        if self._may_print:
            return shlex.quote(header)
        files.write_private(self._header_file, f"{header}\n".encode())
        return shlex.quote(f"@{self._header_file}")

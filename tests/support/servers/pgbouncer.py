"""Debian's PgBouncer, in front of a test's own PostgreSQL."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.machine.packages import debian_program
from tests.support.servers.relay import Relay
from tests.support.system import free_port
from tests.support.waiting import until


@contextlib.contextmanager
def pgbouncer(database, **settings):
    """Run it for the embedded PostgreSQL of the data folder `database`, and yield its port on loopback.

    Apart from its address and logins, it has PgBouncer's defaults and `settings`.
    """
    program, port = debian_program("pgbouncer", "pgbouncer"), free_port()
    with (
        tempfile.TemporaryDirectory(prefix="ll-pgbouncer-", dir="/tmp") as name,
        contextlib.closing(Relay(database.sockets / ".s.PGSQL.5432")) as relay,
    ):
        folder = Path(name)
        (folder / "users.txt").write_text('"loadline" ""\n')
        own = {"listen_addr": "127.0.0.1", "listen_port": port, "unix_socket_dir": ""}
        logins = {"auth_type": "trust", "auth_file": folder / "users.txt"}
        lines = ["[databases]", f"postgres = host=127.0.0.1 port={relay.port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in (own | logins | settings).items()]
        (folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        user = "daemon" if os.geteuid() == 0 else None  # it refuses to run as root
        if user:
            for path in (folder, *folder.iterdir()):
                shutil.chown(path, user)
        with subprocess.Popen([program, "--quiet", folder / "pgbouncer.ini"], user=user) as process:
            try:
                until(lambda: process.poll() is not None or _is_listening(port))
                assert process.poll() is None
                yield port
            finally:
                process.kill()


def _is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0

"""Runs nginx on loopback."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.machine.packages import debian_program
from tests.support.system import PATIENCE_S
from tests.support.waiting import until


@contextlib.contextmanager
def run_nginx(port, configure):
    """`configure` takes nginx's folder, may write files there, and returns the contents of the `http` block."""
    program = debian_program("nginx", "nginx-light")
    with tempfile.TemporaryDirectory(prefix="ll-nginx-", dir="/tmp") as name:
        (folder := Path(name)).chmod(0o711)  # under root its workers are another user
        spools = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        http = f"access_log off; {spools}\n{configure(folder)}"
        (folder / "nginx.conf").write_text(f"daemon off; pid pid; error_log stderr; events {{}} http {{ {http} }}")
        with subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
            try:
                until(lambda: process.poll() is not None or _listens(port), PATIENCE_S)
                assert process.poll() is None
                yield
            finally:
                process.terminate()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0

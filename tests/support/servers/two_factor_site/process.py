"""Runs the site in a process of its own, since the tests' process has Loadline's Django settings."""

import contextlib
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

from tests.support.servers.two_factor_site import SEED, USERNAME
from tests.support.system import CHECKOUT, PATIENCE_S, free_port, status_of
from tests.support.waiting import until


@contextlib.contextmanager
def run_site(period_s):
    """`period_s` is how long a code lasts. django-otp accepts each code once."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"DJANGO_SETTINGS_MODULE": f"{__package__}.settings", "SITE_FOLDER": folder}
        command = [sys.executable, "-m", __package__, str(port), str(period_s)]
        with subprocess.Popen(command, cwd=CHECKOUT, env=env) as process:
            try:
                until(lambda: process.poll() is not None or status_of(f"http://127.0.0.1:{port}/login/"), PATIENCE_S)
                assert process.poll() is None
                seed_url = f"otpauth://totp/Intranet:{USERNAME}?secret={SEED}&period={period_s}"
                yield SimpleNamespace(port=port, seed_url=seed_url)
            finally:
                process.terminate()

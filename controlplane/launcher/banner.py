"""The end of the start of `loadline up`: wait until it is ready, run a first job, and print the banner."""

import contextlib
import http.client
import json
import logging
import math
import shlex
import time
from collections.abc import Callable

from apps.configuration import startup_banner
from apps.core.errors import Refusal
from controlplane import files
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher.credentials import BannerCredentials
from controlplane.launcher.supervisor import print_status

log = logging.getLogger(__name__)

_READY_TIMEOUT_S = 45


class Banner:
    def __init__(self, folder: DataFolder, address: ListenAddress, credentials: BannerCredentials) -> None:
        self._folder = folder
        self._address = address
        self._credentials = credentials

    def run(self, started: Callable[[], None]) -> None:
        """Print the banner once Loadline is ready. Call `started` then, or when the first wait times out."""
        try:
            if reason := self._wait_until_ready(_READY_TIMEOUT_S, every_s=0.1):
                # A system that is paused or short of disk is not ready, and the user needs the console to fix that.
                print_status(f"Not ready yet: {reason}\nThe console is at http://{self._address}/admin/")
                print(_format_rows(self._credentials.sign_in_rows()), flush=True)
            started()
            if reason:
                self._wait_until_ready(math.inf, every_s=1)
            self._print(self._run_first_job(), self._build_curl_command(), startup_banner.describe_capacity())
        except Exception:
            log.exception("Loadline is running at http://%s, but could not print its banner.", self._address)

    def _wait_until_ready(self, timeout_s: float, every_s: float) -> str | None:
        """Return None once ready, or after the timeout the reason why not."""
        deadline = time.monotonic() + timeout_s
        while (reason := self._get_unready_reason()) and time.monotonic() < deadline:
            time.sleep(every_s)
        return reason

    def _get_unready_reason(self) -> str | None:
        # Not urllib, which would send this to the proxy that http_proxy names.
        with contextlib.closing(http.client.HTTPConnection(*self._address, timeout=10)) as web:
            try:
                web.request("GET", "/readyz")
                response = web.getresponse()
                body = response.read(500).decode(errors="replace").strip()
            except (OSError, http.client.HTTPException):
                return "web does not answer."
        return None if response.status == 200 else f"/readyz answers {response.status} {body}"

    def _run_first_job(self) -> str:
        picture = self._folder.path / "first-job.png"
        try:
            files.write_private(picture, startup_banner.run_sample_job())
        except Refusal as refusal:
            return f"no picture this time: {refusal}"
        return str(picture)

    def _build_curl_command(self) -> str:
        body = json.dumps({"html": "<h1>Hello from Loadline</h1>"})
        headers = f"-H {self._credentials.curl_header()} -H 'Content-Type: application/json'"
        url = f"http://{self._address}/api/v1/screenshot"
        return f"curl --noproxy {self._address.host} {url} {headers} -d {shlex.quote(body)} -o hello.png"

    def _print(self, first_job: str, curl: str, capacity: str) -> None:
        rows = {
            "First job": first_job,
            "Console": f"http://{self._address}/admin/",
            **self._credentials.sign_in_rows(),
            "API docs": f"http://{self._address}/api/v1/docs",
            "Capacity": capacity,
            "Sandbox": startup_banner.describe_sandbox(),
        }
        print(
            f"\nLoadline is ready.\n\n{_format_rows(rows)}\n\n"
            "Take a screenshot. This token lasts a day; `loadline token admin` makes one for 30 days.\n\n"
            f"  {curl}\n\nCtrl-C stops Loadline.",
            flush=True,
        )


def _format_rows(rows: dict[str, str]) -> str:
    return "\n".join(f"  {label + ':':<12}{value}" for label, value in rows.items())

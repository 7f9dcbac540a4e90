"""Wait until `loadline up` is ready, run a first job, and print the banner."""

import contextlib
import http.client
import json
import logging
import math
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from apps.configuration import startup_banner
from apps.core.errors import Refusal
from apps.core.system import files
from controlplane.config.listen_address import ListenAddress
from controlplane.launcher.credentials import BannerCredentials
from controlplane.launcher.supervisor import print_status

log = logging.getLogger(__name__)

_READY_TIMEOUT_S = 45


def print_when_ready(
    folder: Path, address: ListenAddress, credentials: BannerCredentials, started: Callable[[], None]
) -> None:
    """Print the banner once Loadline is ready. Call `started` then, or when the first wait times out."""
    try:
        if reason := _wait_until_ready(address, _READY_TIMEOUT_S, every_s=0.1):
            # A system that is paused or short of disk is not ready, and the user needs the console to fix that.
            print_status(f"Not ready yet: {reason}\nThe console is at http://{address}/admin/")
            print(_format_rows(credentials.sign_in_rows()), flush=True)
        started()
        if reason:
            _wait_until_ready(address, math.inf, every_s=1)
        print(_build_banner(address, credentials, _run_first_job(folder / "first-job.png")), flush=True)
    except Exception:
        log.exception("Loadline is running at http://%s, but could not print its banner.", address)


def _wait_until_ready(address: ListenAddress, timeout_s: float, every_s: float) -> str | None:
    """Return None once ready, or after the timeout the reason why not."""
    deadline = time.monotonic() + timeout_s
    while (reason := _get_unready_reason(address)) and time.monotonic() < deadline:
        time.sleep(every_s)
    return reason


def _get_unready_reason(address: ListenAddress) -> str | None:
    # Not urllib, which would send this to the proxy that http_proxy names.
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=10)) as web:
        try:
            web.request("GET", "/readyz")
            response = web.getresponse()
            body = response.read(500).decode(errors="replace").strip()
        except (OSError, http.client.HTTPException):
            return "web does not answer."
    return None if response.status == 200 else f"/readyz answers {response.status} {body}"


def _run_first_job(picture: Path) -> str:
    try:
        files.write_private(picture, startup_banner.run_sample_job())
    except Refusal as refusal:
        return f"no picture this time: {refusal}"
    return str(picture)


def _build_banner(address: ListenAddress, credentials: BannerCredentials, first_job: str) -> str:
    body = shlex.quote(json.dumps({"html": "<h1>Hello from Loadline</h1>"}))
    headers = f"-H {credentials.curl_header()} -H 'Content-Type: application/json'"
    curl = f"curl --noproxy {address.host} http://{address}/api/v1/screenshot {headers} -d {body} -o hello.png"
    rows = {
        "First job": first_job,
        "Console": f"http://{address}/admin/",
        **credentials.sign_in_rows(),
        "API docs": f"http://{address}/api/v1/docs",
        "Capacity": startup_banner.describe_capacity(),
        "Sandbox": startup_banner.describe_sandbox(),
    }
    return (
        f"\nLoadline is ready.\n\n{_format_rows(rows)}\n\n"
        "Take a screenshot. This token lasts a day; `loadline token admin` makes one for 30 days.\n\n"
        f"  {curl}\n\nCtrl-C stops Loadline."
    )


def _format_rows(rows: dict[str, str]) -> str:
    return "\n".join(f"  {label + ':':<12}{value}" for label, value in rows.items())

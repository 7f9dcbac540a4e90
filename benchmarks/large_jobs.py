"""The `large-jobs` benchmark: the memory that a worker and its driver need for one large job, and keep afterwards."""

import base64
import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from benchmarks.support import pages, usage
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

MB = 2**20
_WAIT = {"Prefer": "wait=100"}


def noise_page(height: int, noise_width: int = 300) -> str:
    """Return a page of the given height with a column of random pixels, which no image format can compress."""
    return f"""<!doctype html><body style="margin:0"><script>
    for (let top = 0; top < {height}; top += 1000) {{
      const canvas = Object.assign(document.createElement("canvas"), {{width: {noise_width}, height: 1000}});
      const image = new ImageData({noise_width}, 1000), pixels = new Uint32Array(image.data.buffer);
      for (let at = 0; at < pixels.length; at++) pixels[at] = 0xff000000 | Math.random() * 0x1000000;
      canvas.getContext("2d").putImageData(image, 0, 0);
      canvas.style.display = "block";
      document.body.append(canvas);
    }}</script>"""


def _screenshot(site: Site) -> dict[str, Any]:
    return {"url": site.add("/tall", noise_page(90_000)), "output": {"type": "screenshot", "full_page": True}}


def _pdf(site: Site) -> dict[str, Any]:
    return {"url": site.add("/long", noise_page(60_000)), "output": {"type": "pdf"}}


def _download(site: Site) -> dict[str, Any]:
    url = site.add("/archive.bin", Reply(os.urandom(190 * MB), content_type="application/octet-stream"))
    return {"url": site.url("/note"), "steps": [{"do": "download", "url": url}]}


def _input(site: Site) -> dict[str, Any]:
    assets = {"data.bin": base64.b64encode(os.urandom(33 * MB)).decode()}
    step = {"do": "evaluate", "script": "fetch('data.bin').then(r => r.blob()).then(b => b.size)", "as": "size"}
    return {"html": "<p>Report", "assets": assets, "steps": [step]}


def _result(site: Site) -> dict[str, Any]:
    script = "Array.from({length: 150000}, (_, id) => ({id, name: `row ${id}`}))"
    return {"url": site.url("/note"), "steps": [{"do": "evaluate", "script": script, "as": "rows"}]}


_JOBS = {"screenshot": _screenshot, "pdf": _pdf, "download": _download, "input": _input, "result": _result}


def run(after_s: int = 10) -> dict[str, Any]:
    """Resident memory before one large job, at its peak, and some seconds after it. Needs Linux.

    Playwright's driver is reported only for a job that starts one, with 0 for a time when it is not running.
    """
    if not psutil.LINUX:
        raise SystemExit("Only Linux reports a process's peak resident memory.")
    return {f"{name}_{key}": value for name, job in _JOBS.items() for key, value in _measure(job, after_s).items()}


def _measure(make_job: Callable[[Site], dict[str, Any]], after_s: int) -> dict[str, Any]:
    # A group that is retired for its memory would leave no worker to measure.
    with Site() as site, System(env={"LOADLINE_GROUP_MAX_RESIDUAL_MB": "100000"}) as system:
        system.cli("allow", site.address)
        _run_job(system, {"url": site.add("/note", pages.NOTE), "output": {"type": "screenshot"}})
        before = _status_mb(system, "VmRSS")
        job = _run_job(system, make_job(site) | {"timeout_s": 300})
        peaks = _status_mb(system, "VmHWM")  # before the wait, since an idle driver exits
        time.sleep(after_s)
        after = _status_mb(system, "VmRSS")
        figures: dict[str, Any] = {"artifacts_mb": round(sum(file["bytes"] for file in job["artifacts"]) / MB)}
        for role, peak in peaks.items():
            figures[f"{role}_mb"] = {"before": before.get(role, 0), "peak": peak, "after": after.get(role, 0)}
        return figures


def _run_job(system: System, request: dict[str, Any]) -> dict[str, Any]:
    response = system.api.post("jobs", json=request)
    assert response.is_success, response.text
    path = f"jobs/{response.json()['id']}"
    until(lambda: system.api.get(path, headers=_WAIT).json()["finished_at"], 3 * PATIENCE_S)
    job: dict[str, Any] = system.api.get(path).json()
    assert job["state"] == "succeeded", job["error"]
    return job


def _status_mb(system: System, field: str) -> dict[str, int]:
    """Return a field of /proc/PID/status for the worker, and for its driver if one is running."""
    [(roles, recorded)] = system.sql("SELECT process_roles, processes FROM fleet_group WHERE state = 'active'")
    figures = {}
    for role, process in usage.group_processes(roles, recorded).items():
        # A driver that has just exited may still be recorded. It has no status file, or one without the field.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if role != "browser" and (match := re.search(rf"^{field}:\s+(\d+) kB", status, re.MULTILINE)):
                figures[role] = round(int(match[1]) / 1024)
    return figures

"""The `submitting` benchmark: the time to accept a large batch, and the time that a command takes to run."""

import json
import statistics
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from tests.support.system import System

_JOB = {"html": "<h1>Cargo by voyage</h1>", "output": "screenshot"}


def run(batch_jobs: int = 1000, repeats: int = 5) -> dict[str, Any]:
    """The median times of a batch and of the commands. A batch's jobs are due tomorrow, so none runs."""
    with System() as system:
        (file := system.root / "page.html").write_text(_JOB["html"])
        remote = {"LOADLINE_URL": system.url, "LOADLINE_TOKEN": system.token()}
        actions = {
            "status_s": partial(system.cli, "status"),
            "submit_s": partial(system.cli, "submit", file),
            "remote_submit_s": partial(system.cli, "submit", file, env=remote),
            "the_same_job_through_the_api_s": lambda: system.api.post("screenshot", json=_JOB).raise_for_status(),
        }
        results = {name: _time(action, repeats) for name, action in actions.items()}
        policy = {"classes": [{"name": "default", "queue": {"max_jobs": batch_jobs * repeats}}]}
        system.cli("apply", "-", input=json.dumps(policy))
        return results | {"batch_s": _time(partial(_submit_batch, system, batch_jobs), repeats)}


def _submit_batch(system: System, jobs: int) -> None:
    job = _JOB | {"not_before": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    results = system.api.post("jobs/batch", json=[job] * jobs).raise_for_status().json()["results"]
    if refused := next((result for result in results if result["status"] != 202), None):
        raise SystemExit(f"A job of the batch was refused: {refused}")


def _time(action: Callable[[], object], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        began = time.monotonic()
        action()
        times_s.append(time.monotonic() - began)
    return statistics.median(times_s)

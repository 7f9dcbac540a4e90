"""Run one job through each of Loadline's interfaces, or with plain Playwright, and save its files in a folder."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from benchmarks.contenders import launch
from benchmarks.features.table import Job
from benchmarks.support import usage
from controlplane.client import Client
from tests.support.system import PATIENCE_S, System

API, CLIENT, SUBMIT = "api", "client", "submit"
PLAYWRIGHT, PLAYWRIGHT_COMMAND = "playwright", "playwright_command"
BASELINES = {API: PLAYWRIGHT, CLIENT: PLAYWRIGHT, SUBMIT: PLAYWRIGHT_COMMAND}
"""A command is compared with a command: a script that starts Python, Playwright and a browser for its one job."""

Runner = Callable[[Job, Path, Path], tuple[Any, float]]
"""Takes a job, its JSON file and an empty folder. Returns the job's `result` and the seconds that it took."""

_SCRIPT = [sys.executable, "-m", "benchmarks.features.playwright_script"]


class WrongOutcome(Exception):
    """A job failed, or did not give what plain Playwright gave."""


@contextmanager
def start(system: System) -> Iterator[tuple[dict[str, Runner], dict[str, Callable[[], usage.Parts]]]]:
    """Yield the runners, and for the API and its baseline a function that lists their processes."""
    token, sandboxed = system.token(), launch.is_sandboxed(system)
    headers = {"Authorization": f"Bearer {token}", "Prefer": f"wait={PATIENCE_S}"}
    with (
        httpx.Client(base_url=f"{system.url}/api/v1/", headers=headers, timeout=PATIENCE_S, trust_env=False) as http,
        Client(system.url, token) as client,
        launch.started(_SCRIPT, sandboxed=sandboxed) as script,
    ):
        runners = {
            API: partial(_run_with_api, http),
            CLIENT: partial(_run_with_client, client),
            SUBMIT: partial(_run_with_submit, system, {"LOADLINE_URL": system.url, "LOADLINE_TOKEN": token}),
            PLAYWRIGHT: partial(_run_with_playwright, script),
            PLAYWRIGHT_COMMAND: partial(_run_with_playwright_command, sandboxed),
        }
        script_processes = partial(usage.group_descendants, [(PLAYWRIGHT, script.pid)])
        yield runners, {API: partial(usage.parts, system), PLAYWRIGHT: script_processes}


def _has_only_an_output(job: Job) -> bool:
    return "output" in job and "steps" not in job


def _run_with_api(http: httpx.Client, job: Job, file: Path, folder: Path) -> tuple[Any, float]:
    body, began = file.read_bytes(), time.monotonic()
    path = job["output"]["type"] if _has_only_an_output(job) else "jobs"
    response = http.post(path, content=body, headers={"Content-Type": "application/json"})
    if response.status_code != 200 or (path == "jobs" and response.json()["state"] != "succeeded"):
        raise WrongOutcome(response.text)
    if path != "jobs":
        (folder / "output").write_bytes(response.content)
        return {}, time.monotonic() - began
    finished = response.json()
    for name in (artifact["name"] for artifact in finished["artifacts"]):
        with http.stream("GET", f"jobs/{finished['id']}/artifacts/{name}") as got, (folder / name).open("wb") as saved:
            saved.writelines(got.raise_for_status().iter_bytes())
    return finished["result"], time.monotonic() - began


def _run_with_client(client: Client, job: Job, _file: Path, folder: Path) -> tuple[Any, float]:
    began = time.monotonic()
    if _has_only_an_output(job):
        (folder / "output").write_bytes(getattr(client, job["output"]["type"])(job))
        return {}, time.monotonic() - began
    finished = client.run(job)
    for artifact in finished.artifacts:
        client.download(artifact, folder / artifact.name)
    return finished.result, time.monotonic() - began


def _run_with_submit(system: System, env: dict[str, str], _job: Job, file: Path, folder: Path) -> tuple[Any, float]:
    began = time.monotonic()
    done = system.cli("submit", file, "--json", env=env, check=False)
    time_s = time.monotonic() - began
    if done.returncode:
        raise WrongOutcome(done.stdout + done.stderr)
    outcome = json.loads(done.stdout)
    for saved in outcome["files"]:
        (system.root / saved).rename(folder / Path(saved).name)
    return outcome["result"], time_s


def _run_with_playwright(script: launch.Contender, _job: Job, file: Path, folder: Path) -> tuple[Any, float]:
    answer = script.request({"job": str(file), "folder": str(folder)})
    return answer["result"], answer["time_s"]


def _run_with_playwright_command(sandboxed: bool, job: Job, file: Path, folder: Path) -> tuple[Any, float]:
    """The time ends with the script's answer, and so leaves out closing the browser."""
    with launch.started(_SCRIPT, sandboxed=sandboxed) as script:
        began = time.monotonic()
        return _run_with_playwright(script, job, file, folder)[0], time.monotonic() - began

"""Start the programs that Loadline is compared with, on the same browser binary and sandbox setting.

A program is given the browser's path and `true` or `false` for the sandbox. For each line of JSON that it reads, with
`url`, `output`, `jobs`, `at_once` and `pause_s`, it takes that many captures and writes a line with the fields of a
Batch. The output is `screenshot` or `pdf`.
"""

import json
import os
import pwd
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.machine import browser_builds
from benchmarks.support.closed_loop import Batch
from tests.support.system import System

BARE_LOOP, BROWSER_PER_JOB = "bare_loop", "browser_per_job"
SCRIPTS = (BARE_LOOP, "tab_per_job", "reused_tab", BROWSER_PER_JOB)
"""The modes of `playwright_loop`."""
LIBRARIES = ("puppeteer_cluster", "crawlee")
_HERE = Path(__file__).parent
_PLAYWRIGHT_LOOP = [sys.executable, "-m", "benchmarks.contenders.playwright_loop"]
STEPS_COMMAND = [*_PLAYWRIGHT_LOOP, "steps"]
# Chromium has no sandbox as root, so there it runs as nobody, as Loadline's does.
_AS_NOBODY = """#!/bin/sh
for arg; do case $arg in --user-data-dir=*) chown -R {uid} "${{arg#*=}}";; esac; done
HOME={home} TMPDIR={home} exec setpriv --reuid={uid} --regid={gid} --clear-groups {browser} "$@"
"""


def installed() -> dict[str, list[str]]:
    """Return each contender's command. Libraries are looked for in the folder PEERS: its `node_modules` and `venv`."""
    commands = {mode: [*_PLAYWRIGHT_LOOP, mode] for mode in SCRIPTS}
    if peers := os.environ.get("PEERS") and Path(os.environ["PEERS"]).resolve():
        if (peers / "node_modules/puppeteer-cluster").is_dir():
            commands["puppeteer_cluster"] = ["node", str(_HERE / "puppeteer_cluster.cjs"), str(peers)]
        if any(peers.glob("venv/lib/*/site-packages/crawlee")):
            commands["crawlee"] = [str(peers / "venv/bin/python"), str(_HERE / "crawlee_crawler.py")]
    return commands


class Contender:
    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.pid = process.pid
        self._process = process

    def shoot(self, url: str, jobs: int, at_once: int, pause_s: float = 0, output: str = "screenshot") -> Batch:
        order = {"url": url, "output": output, "jobs": jobs, "at_once": at_once, "pause_s": pause_s}
        return Batch(**self.request(order))

    def request(self, order: dict[str, Any]) -> Any:
        """Send the program one line of JSON, and return the line that it answers with."""
        print(json.dumps(order), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def is_sandboxed(system: System) -> bool:
    ((sandboxed,),) = system.sql("SELECT bool_and(sandboxed) FROM fleet_group")
    return bool(sandboxed)


@contextmanager
def started(command: list[str], *, sandboxed: bool) -> Iterator[Contender]:
    folder = Path(tempfile.mkdtemp(prefix="ll-bench-", dir="/tmp"))
    process = subprocess.Popen(
        [*command, str(_browser(folder)), json.dumps(sandboxed)],
        cwd=_HERE.parents[1],
        env=os.environ | {"TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield Contender(process)
    finally:
        processes.kill([ProcessRef.of(process.pid)])
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def _browser(folder: Path) -> Path:
    browser = browser_builds.store_build(browser_builds.find_browser()).path
    if os.geteuid():
        return browser
    user, home, script = pwd.getpwnam("nobody"), folder / "home", folder / "browser"
    folder.chmod(0o755)
    home.mkdir()
    os.chown(home, user.pw_uid, user.pw_gid)
    script.write_text(_AS_NOBODY.format(uid=user.pw_uid, gid=user.pw_gid, home=home, browser=shlex.quote(str(browser))))
    script.chmod(0o755)
    return script

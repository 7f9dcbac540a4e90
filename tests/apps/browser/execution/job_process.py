"""Runs jobs in a separate process, whose limits a test may exhaust. Specs and outcomes are pickled over pipes."""

import asyncio
import contextlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from apps.browser.chromium.launch import Chromium
from tests.apps.browser.support import run_spec
from tests.support.system import CHECKOUT, PATIENCE_S


class JobProcess:
    def __init__(self, process):
        self.pid = process.pid
        self._process = process

    def run(self, spec):
        pickle.dump(spec, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


@contextlib.contextmanager
def job_process(chromium_path, cgroup=None):
    with tempfile.TemporaryDirectory(prefix="ll-test-") as folder:
        command = (sys.executable, "-m", __name__, str(chromium_path), folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(cgroup.around(command) if cgroup else command, cwd=CHECKOUT, **pipes) as process:
            yield JobProcess(process)
            process.stdin.close()
            process.wait(PATIENCE_S)


async def open_a_file(page, params):
    """Read a file, as a class's Python function."""
    await page.goto(params["url"])
    return len(Path(__file__).read_text())


async def _serve(executable, folder):
    chromium = await Chromium.launch(Path(executable), Path(folder))
    try:
        with contextlib.suppress(EOFError):
            while True:
                outcome = await run_spec(chromium, pickle.load(sys.stdin.buffer))
                pickle.dump(outcome, sys.stdout.buffer)
                sys.stdout.flush()
    finally:
        await chromium.close()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))

"""Records a Playwright trace of one job, limited in size and in time."""

import asyncio
import contextlib
import re
import shutil
import zipfile
from pathlib import Path

from playwright.async_api import BrowserContext
from playwright.async_api import Error as PlaywrightError

from apps.browser.failures import best_effort
from apps.browser.outcome_builder import DIAGNOSTIC_NAMES, OutcomeBuilder
from apps.core.units import MB
from apps.jobspec.artifact_files import ArtifactContent, take_content

MAX_TRACE_MB = 50
SAVE_S = 7
SNAPSHOT_S = 1
"""How long an action waits for the snapshot of a frame."""

_NAME = DIAGNOSTIC_NAMES["trace"]
_POLL_S = 0.5
_LAST_SNAPSHOT_S = 1.5
_EVENT_FILES = ("trace.trace", "trace.network")
_CREDENTIALS = re.compile(rb"""\b((?:https?|wss?)://)[^\s/?#"\\]{1,2000}@""", re.I)
_AUTHORIZATION = re.compile(rb'("name":"authorization","value":"(?:basic|digest) )(?:[^"\\]|\\.)*', re.I)


class Trace:
    def __init__(self, folder: Path, builder: OutcomeBuilder) -> None:
        """`folder` is where Playwright writes this trace, and nothing else."""
        self._folder = folder
        self._builder = builder
        self._job_ended = asyncio.Event()
        self._recording: asyncio.Task[ArtifactContent] | None = None

    async def start(self, context: BrowserContext) -> None:
        with contextlib.suppress(PlaywrightError):
            await context.tracing.start(snapshots=True, screenshots=True)
            self._recording = asyncio.create_task(self._record(context))

    async def save(self, is_responsive: bool) -> None:
        self._job_ended.set()
        if self._recording:
            with contextlib.suppress(PlaywrightError, TimeoutError, OSError, zipfile.BadZipFile):
                data = await asyncio.wait_for(self._recording, SAVE_S if is_responsive else 0)
                self._builder.add_diagnostic(_NAME, "application/zip", data)
                return
        self._builder.warn("diagnostics_cut", f"{_NAME} could not be saved.")

    async def remove(self) -> None:
        """Delete the trace's files. Call this after Playwright has been detached, and no longer writes them."""
        if self._recording:
            self._recording.cancel()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _record(self, context: BrowserContext) -> ArtifactContent:
        is_full = False
        while not is_full and not self._job_ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._job_ended.wait(), _POLL_S)
            is_full = await asyncio.to_thread(_get_folder_size, self._folder) > MAX_TRACE_MB * MB
        # A trace has snapshots only around Playwright's own actions, and a plain capture makes none.
        async with best_effort(_LAST_SNAPSHOT_S):
            await asyncio.gather(*(page.evaluate("'The end'") for page in context.pages), return_exceptions=True)
        await context.tracing.stop(path=self._folder / _NAME)
        data, is_cut = await asyncio.to_thread(_repack, self._folder / _NAME, MAX_TRACE_MB * MB)
        if is_full or is_cut:
            message = f"{_NAME} reached its limit of {MAX_TRACE_MB} MB, and lacks the rest."
            self._builder.warn("diagnostics_cut", message)
        return data


def _get_folder_size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            size += path.stat().st_size
    return size


def _repack(path: Path, max_bytes: int) -> tuple[ArtifactContent, bool]:
    """Rewrite the trace to fit in `max_bytes`. Return it, and whether it was truncated."""
    packed, is_cut = path.with_name("repacked.zip"), False
    with (
        zipfile.ZipFile(path) as original,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as repacked,
    ):
        for name in _EVENT_FILES:
            size = left = min(max_bytes // 2, original.getinfo(name).file_size)
            is_cut |= size < original.getinfo(name).file_size
            max_bytes -= size
            with original.open(name) as source, repacked.open(name, "w") as target:
                while (line := source.readline(left)).endswith(b"\n"):
                    target.write(_AUTHORIZATION.sub(rb"\1***", _CREDENTIALS.sub(rb"\1", line)))
                    left -= len(line)
        for entry in sorted(original.infolist(), key=lambda info: info.file_size):
            if "/" in entry.filename:  # leaves out the stack traces, which reveal our own files and other jobs' calls
                max_bytes -= entry.file_size
                if max_bytes < 0:
                    is_cut = True
                    break
                with original.open(entry) as source, repacked.open(entry.filename, "w") as target:
                    shutil.copyfileobj(source, target)
    return take_content(packed.open("rb"), packed.stat().st_size), is_cut

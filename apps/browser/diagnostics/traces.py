"""A Playwright trace of one job, bounded in size and in time."""

import asyncio
import contextlib
import re
import secrets
import shutil
import zipfile
from pathlib import Path

from playwright.async_api import BrowserContext
from playwright.async_api import Error as PlaywrightError

from apps.browser.outcome_builder import DIAGNOSTIC_NAMES, OutcomeBuilder
from apps.jobspec.artifact_files import ArtifactContent, take_content
from apps.jobspec.attempt import MB

MAX_TRACE_MB = 50
SAVE_S = 7

_NAME = DIAGNOSTIC_NAMES["trace"]
_POLL_S = 0.5
_LAST_SNAPSHOT_S = 1.5
_EVENT_FILES = ("trace.trace", "trace.network")
_CREDENTIALS = re.compile(rb"""\b((?:https?|wss?)://)[^\s/?#"\\]{1,2000}@""", re.I)


class Trace:
    def __init__(self, drivers_folder: Path, report: OutcomeBuilder) -> None:
        self._folder = drivers_folder / f"job-trace-{secrets.token_hex(8)}"  # the driver's hooks go by this name
        self._report = report
        self._job_ended = asyncio.Event()
        self._recording: asyncio.Task[ArtifactContent] | None = None

    async def start(self, context: BrowserContext) -> None:
        with contextlib.suppress(PlaywrightError):
            await context.tracing.start(name=self._folder.name, snapshots=True, screenshots=True)
            self._recording = asyncio.create_task(self._record(context))

    async def save(self, browser_answers: bool) -> None:
        self._job_ended.set()
        if self._recording:
            with contextlib.suppress(PlaywrightError, TimeoutError, OSError, zipfile.BadZipFile):
                data = await asyncio.wait_for(self._recording, SAVE_S if browser_answers else 0)
                self._report.add_diagnostic(_NAME, "application/zip", data)
                return
        self._report.warn("diagnostics_cut", f"{_NAME} could not be saved.")

    async def remove(self) -> None:
        if self._recording:
            self._recording.cancel()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _record(self, context: BrowserContext) -> ArtifactContent:
        is_full = False
        while not is_full and not self._job_ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._job_ended.wait(), _POLL_S)
            is_full = await asyncio.to_thread(_get_folder_size, self._folder) > MAX_TRACE_MB * MB
        # A trace has the document only around Playwright's own actions, and a plain capture makes none.
        with contextlib.suppress(PlaywrightError, TimeoutError):
            async with asyncio.timeout(_LAST_SNAPSHOT_S):
                await asyncio.gather(*(page.evaluate("'The end'") for page in context.pages), return_exceptions=True)
        await context.tracing.stop(path=self._folder / _NAME)
        data, is_cut = await asyncio.to_thread(_repack, self._folder / _NAME, MAX_TRACE_MB * MB)
        if is_full or is_cut:
            self._report.warn("diagnostics_cut", f"{_NAME} reached its limit of {MAX_TRACE_MB} MB, and lacks the rest.")
        return data


def _get_folder_size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):
            size += path.stat().st_size
    return size


def _repack(path: Path, room: int) -> tuple[ArtifactContent, bool]:
    """Leaves out the stacks, which tell of our own files and of other jobs' calls. Also says whether it was cut."""
    packed, is_cut = path.with_name("repacked.zip"), False
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as kept:
        for name in _EVENT_FILES:
            size = left = min(room // 2, whole.getinfo(name).file_size)
            is_cut |= size < whole.getinfo(name).file_size
            room -= size
            with whole.open(name) as source, kept.open(name, "w") as target:
                while (line := source.readline(left)).endswith(b"\n"):
                    target.write(_CREDENTIALS.sub(rb"\1", line))
                    left -= len(line)
        for entry in sorted(whole.infolist(), key=lambda it: it.file_size):
            if "/" in entry.filename:
                room -= entry.file_size
                if room < 0:
                    is_cut = True
                    break
                with whole.open(entry) as source, kept.open(entry.filename, "w") as target:
                    shutil.copyfileobj(source, target)
    return take_content(packed.open("rb"), packed.stat().st_size), is_cut

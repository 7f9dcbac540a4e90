"""A file that the browser is downloading."""

import asyncio
import contextlib
from pathlib import Path

from apps.browser.cdp.connection import CdpSession, Params


class Download:
    def __init__(self, browser: CdpSession, context_id: str, folder: Path, event: Params) -> None:
        """`event` is the download's `Browser.downloadWillBegin`."""
        self.guid: str = event["guid"]
        self.frame_id: str = event["frameId"]
        self.url: str = event["url"]
        self.suggested_filename: str = event["suggestedFilename"]
        self.path: Path = folder / self.guid
        self.received_bytes = 0
        self.is_complete = False
        self.ended = asyncio.Event()
        self._browser = browser
        self._context_id = context_id

    def record_progress(self, event: Params) -> None:
        self.received_bytes = max(self.received_bytes, int(event["receivedBytes"]))
        if event["state"] != "inProgress":
            self.is_complete = event["state"] == "completed"
            self.ended.set()

    def get_size(self) -> int:
        """Return the bytes written so far. Chromium reports its progress only twice a second."""
        for path in (self.path, self._partial_path):
            with contextlib.suppress(FileNotFoundError):
                self.received_bytes = max(self.received_bytes, path.lstat().st_size)
        return self.received_bytes

    def cancel(self) -> None:
        if not self.ended.is_set():
            self._browser.post("Browser.cancelDownload", {"guid": self.guid, "browserContextId": self._context_id})

    def delete(self) -> None:
        for path in (self._partial_path, self.path):
            with contextlib.suppress(OSError):
                path.unlink()

    @property
    def _partial_path(self) -> Path:
        return self.path.with_suffix(".crdownload")

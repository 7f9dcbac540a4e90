"""Starts Playwright's driver as a child process. No other Python module uses Playwright's private names."""

import asyncio
import functools
import os
from collections.abc import Callable
from inspect import Signature
from pathlib import Path
from types import MethodType
from typing import Any

from playwright._impl import _impl_to_api_mapping
from playwright._impl._driver import compute_driver_executable
from playwright._impl._signature import signature
from playwright._impl.out_of_process import PlaywrightClient
from playwright._impl.utils.debug_logger import debug_logger
from playwright.async_api import Download, Playwright

from apps.browser.chromium.driver_output import MessageReader
from apps.core.system.processes import ProcessRef

# V8 sizes its heap by the machine's memory, and would keep more garbage than the driver has objects.
_SMALL_HEAP = ("--max-semi-space-size=16", "--heap-growing-percent=50")


@functools.lru_cache(maxsize=256)
def _signature_when_bound(function: Callable[..., Any]) -> Signature:
    return signature(MethodType(function, object))


def _signature(listener: Callable[..., Any]) -> Signature:
    return _signature_when_bound(listener.__func__) if isinstance(listener, MethodType) else signature(listener)


# Playwright recomputes, for every event, how many arguments its listener takes and whether to log it.
_impl_to_api_mapping.signature = _signature  # type: ignore[attr-defined, assignment]
debug_logger.is_enabled = functools.cache(debug_logger.is_enabled)  # type: ignore[method-assign]


class Driver:
    """Replaces `async_playwright()`, which neither exposes the driver's process id nor lets us set its environment."""

    def __init__(self, folder: Path) -> None:
        self.process: ProcessRef | None = None
        self._folder = folder
        self._client = PlaywrightClient()
        vars(self._client._transport).update(connect=self._spawn, run=self._listen)

    async def start(self) -> Playwright:
        return Playwright(await self._client._playwright)

    @property
    def connected(self) -> bool:
        transport = self._client._transport
        return not transport.on_error_future.done() and not self._client._close_promise.done()

    async def stop(self) -> None:
        """Stop the driver, and wait until it has exited and been reaped."""
        if self.process:
            await asyncio.shield(self._client.stop())
        if (error := self._client._transport.on_error_future).done():
            error.exception()  # or asyncio logs it as never retrieved

    async def _spawn(self) -> None:
        transport = self._client._transport
        transport._stopped_future = asyncio.Future()
        node, script = compute_driver_executable()
        output, child_end = os.pipe()
        try:
            transport._proc = await asyncio.create_subprocess_exec(
                node,
                *_SMALL_HEAP,
                f"--require={Path(__file__).with_name('driver_pipes.cjs')}",
                f"--require={Path(__file__).with_name('driver_hooks.cjs')}",
                "--expose-gc",
                f"--require={Path(__file__).with_name('driver_gc.cjs')}",
                script,
                "run-driver",
                stdin=asyncio.subprocess.PIPE,
                stdout=child_end,
                cwd="/",  # node exits if it may not look for a package.json above its working folder
                env={
                    "PATH": os.environ.get("PATH", os.defpath),
                    "HOME": str(self._folder),
                    "TMPDIR": str(self._folder),
                    "PW_LANG_NAME": "python",
                },
                start_new_session=True,  # Ctrl-C is for the launcher, which drains first
            )
        except BaseException:
            os.close(output)
            raise
        finally:
            os.close(child_end)
        self._reader = MessageReader(
            output, lambda message: None if transport._stopped else transport.on_message(message)
        )
        transport._output = transport._proc.stdin
        self.process = ProcessRef.of(transport._proc.pid)

    async def _listen(self) -> None:
        transport = self._client._transport
        try:
            await self._reader.read_all()
            if not transport._stopped:
                transport.on_error_future.set_exception(Exception("Connection closed while reading from the driver"))
            await transport._proc.communicate()
        finally:
            if not transport._stopped_future.done():
                transport._stopped_future.set_result(None)


def get_download_path(download: Download) -> Path:
    """Return where a download is written. `download.path()` waits until it is complete, too late to limit its size."""
    return Path(download._impl_obj._artifact._initializer["absolutePath"])

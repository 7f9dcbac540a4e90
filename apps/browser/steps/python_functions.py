"""Runs a class's Python function on a job's page, and provides the helpers that such a function may call."""

import asyncio
import importlib
import inspect
import json
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Page

from apps.browser import failures
from apps.browser.automation.errors import get_error_message
from apps.browser.one_time_codes import OneTimeCodes
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import asset_server
from apps.browser.steps import function_marker
from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.jobspec.attempt import AttemptSpec
from apps.machine import host_faults

Item = TypeVar("Item")
T = TypeVar("T")


@dataclass
class _FunctionCall:
    page: Page
    spec: AttemptSpec
    builder: OutcomeBuilder
    codes: OneTimeCodes
    pages: int = 1
    has_ended: bool = False
    threads: ThreadPoolExecutor = field(default_factory=ThreadPoolExecutor)
    calls: set[Future[Any]] = field(default_factory=set)


_job: ContextVar[_FunctionCall] = ContextVar("job")


class PerJobExecutor(ThreadPoolExecutor):
    """The event loop's executor. Each job's function gets its own threads, so that it cannot starve the worker."""

    def submit(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if (job := _job.get(None)) is None:
            return super().submit(call, *args, **kwargs)
        job.calls.add(future := job.threads.submit(call, *args, **kwargs))
        future.add_done_callback(job.calls.discard)
        return future


def _get_current_job() -> _FunctionCall:
    if (job := _job.get(None)) is None or job.has_ended:
        raise RuntimeError("This is for a class's function, while its job runs.")
    return job


def save(name: str, data: bytes | str, content_type: str | None = None) -> None:
    """Save an artifact. By default its content type is guessed from its name."""
    builder = _get_current_job().builder
    if isinstance(data, str):
        data = builder.redact_and_warn(data, "an artifact").encode()
    if content_type and not (content_type.isascii() and content_type.isprintable() and len(content_type) < 256):
        raise ValueError("A content type is one line of ASCII, such as text/csv.")
    builder.add_capture(name, content_type or asset_server.guess_content_type(name), bytes(data))


def secret(name: str) -> str:
    """Return one of the secrets of the job's identity."""
    if (value := _get_current_job().spec.secrets.get(name)) is None:
        raise failures.unknown_secret(name)
    return value


async def totp(name: str) -> str:
    """Return an unused one-time code, made from one of the secrets of the job's identity."""
    return await _get_current_job().codes.generate(name)


async def fan_out(task: Callable[[Page, Item], Awaitable[T]], items: Iterable[Item], *, at_once: int = 4) -> list[T]:
    """Run `task(page, item)` for each item on a new page, a few at a time and within the limit on pages.

    Return the results in the items' order. The first task that raises cancels the rest, and its error is raised.
    """
    job, waiting = _get_current_job(), enumerate(items)
    if at_once < 1:
        raise ValueError("`at_once` must be 1 or more.")
    if (width := min(at_once, job.spec.limits.pages - max(job.pages, len(job.page.context.pages)))) < 1:
        raise failures.limit_exceeded("pages", job.spec.limits.pages, "No page is left for a sub-task")
    results: dict[int, T] = {}

    async def work() -> None:
        for index, item in waiting:
            page = await job.page.context.new_page()
            results[index] = await task(page, item)
            await page.close()

    job.pages += width
    before = set(job.page.context.pages)
    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(width):
                workers.create_task(_await_contained(work()))
    except ExceptionGroup as group:
        for page in set(job.page.context.pages) - before:  # the caller may catch the error and go on
            with suppress(PlaywrightError):
                await page.close()
        raise group.exceptions[0] from None
    finally:
        job.pages -= width
    return [results[index] for index in range(len(results))]


async def _await_contained(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        return await function_marker.await_with_marker(coroutine)
    except (SystemExit, KeyboardInterrupt) as error:  # asyncio would let these end the worker, with all its jobs
        raise RuntimeError(f"It raised {error!r}.").with_traceback(error.__traceback__) from None


def _import_function(path: str) -> Callable[[Page, Any], Coroutine[Any, Any, Any]]:
    module, _, name = path.partition(":")
    try:
        importlib.invalidate_caches()
        function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    except (Exception, SystemExit) as error:
        host_faults.raise_if_host_fault(error)
        why = f"{type(error).__name__}: {error}"
    else:
        if inspect.iscoroutinefunction(function):
            return function
        why = "It is not an `async def`."
    message = f"This host cannot load the function {path}. {why}"
    raise JobFailed(Failure(ErrorKind.POLICY, "function_missing", message, permanent=True))


async def _ignore(**_: object) -> None:
    pass


async def run_function(page: Page, spec: AttemptSpec, builder: OutcomeBuilder, codes: OneTimeCodes) -> None:
    function = await asyncio.to_thread(_import_function, spec.function)
    token = _job.set(job := _FunctionCall(page, spec, builder, codes))
    builder.outcome.acted = builder.outcome.left_running = True
    # A script often ends by closing its context or its browser, but the job still needs them.
    for owner in filter(None, (page.context, page.context.browser)):
        owner.close = _ignore  # type: ignore[method-assign]
    try:
        value = await _await_contained(function(page, spec.work.params))
    except JobFailed:
        raise
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise _to_job_failure(error) from None
    except Exception as error:
        raise _to_job_failure(error) from None
    finally:
        job.has_ended = True
        _job.reset(token)
        job.threads.shutdown(wait=False, cancel_futures=True)
        builder.outcome.left_running = bool(job.calls)
    _save_result(value, builder)


def _to_job_failure(error: BaseException) -> JobFailed:
    if fault := host_faults.from_exception(error):
        return JobFailed(fault)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_user_code(Path(frame.filename))]
    where = f" at line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""
    message = get_error_message(error) if isinstance(error, PlaywrightError) else str(error)
    return failures.job_failed("function_failed", f"The function raised {type(error).__name__}{where}: {message}")


def _is_user_code(path: Path) -> bool:
    return path.parent != Path(__file__).parent and not {"playwright", "asyncio"} & set(path.parts)


def _save_result(value: Any, builder: OutcomeBuilder) -> None:
    try:
        value = json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise failures.job_failed("result_invalid", f"What the function returned is not JSON: {error}.") from None
    if value is not None:
        for name, item in (value if isinstance(value, dict) else {"value": value}).items():
            builder.add_value(builder.redact.key(name), item)

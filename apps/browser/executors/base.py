"""The interface between an attempt and the kind of job that it runs."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from apps.browser.one_time_codes import OneTimeCodes
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab
from apps.browser.page.tabs import Tabs
from apps.browser.timeouts import Timeouts
from apps.core.failures import Failure
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.recording import RecordedStep
from apps.jobspec.steps import Step

PageCheck = Callable[[Step | RecordedStep | None], Awaitable[None]]


@dataclass(frozen=True)
class RunningJob:
    spec: AttemptSpec
    builder: OutcomeBuilder
    tabs: Tabs
    timeouts: Timeouts
    codes: OneTimeCodes


class Executor(Protocol):
    """Does a job's work in an open context. The attempt owns the context, the gate, the lease and the timeout."""

    @property
    def tab(self) -> Tab:
        """Return the tab that the job is in now."""

    @property
    def used_tabs(self) -> list[Tab]:
        """Return the job's first tab, and each popup that it continued in."""

    async def run(self) -> None:
        """Do the work, and add its results to the outcome. Raise JobFailed or BrowserError."""

    async def build_timeout_failure(self, code: str, summary: str) -> Failure:
        """Explain what the job was waiting for."""

    def add_step_number(self, failure: Failure) -> Failure:
        """Name the step that was running, if there was one."""

    def classify_failure(self, failure: Failure) -> Failure:
        """Return the failure that the attempt ends with."""

"""Chooses the executor for a job."""

from apps.browser.capture.adjustments import hiding
from apps.browser.executors.attached import AttachedExecutor
from apps.browser.executors.function import FunctionExecutor
from apps.browser.executors.recording import RecordingExecutor
from apps.browser.executors.steps import StepsExecutor
from apps.browser.page import conditions
from apps.jobspec.attempt import AttemptSpec


def needs_playwright(spec: AttemptSpec) -> bool:
    """Return false for a job that `CaptureExecutor` can run."""
    work = spec.work
    has_selector = getattr(work.output, "selector", None) or (
        work.wait_for and conditions.needs_selector(work.wait_for)
    )
    has_selector = has_selector or any(map(hiding.needs_playwright, work.hide))
    return bool(has_selector or work.all_steps or spec.function or spec.login or "trace" in work.diagnostics)


def get_attached_executor(spec: AttemptSpec) -> type[AttachedExecutor]:
    if spec.function:
        return FunctionExecutor
    return RecordingExecutor if spec.work.recording else StepsExecutor

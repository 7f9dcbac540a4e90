"""Runs a job's `recording`."""

from functools import cached_property

from apps.browser.automation.attachment import Window
from apps.browser.executors.attached import AttachedExecutor
from apps.browser.recorder.replay import Replay
from apps.jobspec.outputs import Output
from apps.jobspec.recording import RecordedStep


class RecordingExecutor(AttachedExecutor):
    @property
    def window(self) -> Window:
        return self._replay.windows.current

    @cached_property
    def _replay(self) -> Replay:
        assert self._work.recording
        return Replay(self._work.recording, self._playwright, self._windows, self._spec, self._job.codes)

    def _get_timeout_s(self, step: RecordedStep) -> float | None:
        return self._replay.get_timeout_s(step)

    async def _is_present(self, step: RecordedStep) -> bool:
        return await self._replay.is_present(step)

    async def _run_step(self, step: RecordedStep) -> None:
        await self._replay.run_step(self.step_number or 0, step)

    async def _capture(self, output: Output) -> None:
        await self._replay.windows.disable_mobile_layout()
        await super()._capture(output)

    def _describe_awaited(self) -> str:
        return self._replay.awaited or self._awaited

"""Run a representative job on an idle host, to find out whether it succeeds and settles there."""

from typing import NamedTuple

from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.loadtest.load_generator import LoadGenerator
from apps.capacity.loadtest.step_statistics import TrialRun
from apps.jobs.trials.services import TrialWorkload


class SoloRun(NamedTuple):
    first: TrialRun
    last: TrialRun
    """The same as `first`, unless that did not settle."""
    settles: bool


def run_alone(harness: TrialHarness, generator: LoadGenerator, trial: TrialWorkload) -> SoloRun:
    """Run the job alone. If it does not settle, tell the harness not to count that against later jobs.

    It gets a second try, because the first meets a cold browser and perhaps a cold site.
    """
    first = generator.run_one_job(trial)
    if first.succeeded or not first.failed_to_settle:
        return SoloRun(first, first, settles=True)
    second = generator.run_one_job(trial)
    if second.failed_to_settle:
        harness.never_settling.add(trial)
    return SoloRun(first, second, settles=not second.failed_to_settle)

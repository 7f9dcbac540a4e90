"""How long each part of a measurement lasts."""

from dataclasses import dataclass

from apps.capacity.loads import Period


@dataclass(frozen=True)
class Pace:
    expected_s: float
    step: Period
    idle_s: float
    fixed_rate_s: float
    fixed_rate_turns: float
    soak_rounds: int
    soak: Period
    cut_every: int
    left_out: tuple[str, ...] = ()

    def step_s(self, job_s: float) -> float:
        """Its ramp, the jobs of the ramp, the period that is observed, and the last jobs."""
        return 1 + 3 * job_s + max(self.step.least_s, self.step.least_turns * job_s)

    def after_steps_s(self, job_s: float) -> float:
        """Another layout, the fixed rate, the soak and shutdown."""
        soak_s = self.soak_rounds * (
            1 + (3 if self.soak.warms_up else 2) * job_s + max(self.soak.least_s, self.soak.least_turns * job_s)
        )
        fixed_rate_s = 1 + job_s + max(self.fixed_rate_s, self.fixed_rate_turns * job_s)
        return 1 + self.step_s(job_s) + fixed_rate_s + soak_s + 1


QUICK_S = 120
QUICK = Pace(
    expected_s=QUICK_S,
    step=Period(3, 6, stable=0.1),
    idle_s=2,
    fixed_rate_s=6,
    fixed_rate_turns=2.5,
    soak_rounds=1,
    soak=Period(2, 2, least_turns=0.5, most_turns=0.5, warms_up=False),
    cut_every=3,
    left_out=(
        "The soak was one short round, so growth in residual memory and close time was not looked for.",
        "Steps lasted seconds, so p99 and rare failures rest on few jobs.",
        "The idle period was 2 s.",
    ),
)
FULL = Pace(
    expected_s=600,
    step=Period(15, 45, least_turns=3, most_turns=6, stable=0.05),
    idle_s=30,
    fixed_rate_s=60,
    fixed_rate_turns=10,
    soak_rounds=5,
    soak=Period(40, 40, least_turns=3, most_turns=3),
    cut_every=10,
)


def longest_s(*, quick: bool, timeout_s: float) -> float:
    """For which a host is held."""
    return QUICK_S if quick else min(max(1800, 150 * timeout_s), 12 * 3600)

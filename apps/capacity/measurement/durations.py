"""How long each part of a quick or a full measurement lasts."""

from dataclasses import dataclass

from apps.capacity.loadtest.load_generator import ObservationPeriod


@dataclass(frozen=True)
class Durations:
    expected_s: float
    step: ObservationPeriod
    idle_s: float
    fixed_rate_s: float
    fixed_rate_cycles: float
    soak_rounds: int
    soak: ObservationPeriod
    stop_every: int
    warm_comparison_s: float
    """The time that comparing warm contexts may add, so that it takes none from the search."""
    left_out: tuple[str, ...] = ()

    def get_fixed_rate_s(self, job_s: float) -> float:
        return max(self.fixed_rate_s, self.fixed_rate_cycles * job_s)

    def estimate_after_steps_s(self, job_s: float) -> float:
        """Estimate what follows the search: another layout, the fixed rate, the soak and the shutdown."""
        soak_s = self.soak_rounds * self.soak.estimate_s(job_s)
        fixed_rate_s = 1 + job_s + self.get_fixed_rate_s(job_s)
        return 1 + self.step.estimate_s(job_s) + fixed_rate_s + soak_s + 1


QUICK_S = 120
QUICK = Durations(
    expected_s=QUICK_S,
    step=ObservationPeriod(3, 6, max_spread=0.1),
    idle_s=2,
    fixed_rate_s=6,
    fixed_rate_cycles=2.5,
    soak_rounds=1,
    soak=ObservationPeriod(2, 2, min_cycles=0.5, max_cycles=0.5, warms_up=False),
    stop_every=3,
    warm_comparison_s=60,
    left_out=(
        "The soak was one short round, so growth in residual memory and close time was not looked for.",
        "Steps lasted seconds, so p99 and rare failures rest on few jobs.",
        "The idle period was 2 s.",
    ),
)
FULL = Durations(
    expected_s=600,
    step=ObservationPeriod(15, 45, min_cycles=3, max_cycles=6, max_spread=0.05),
    idle_s=30,
    fixed_rate_s=60,
    fixed_rate_cycles=10,
    soak_rounds=5,
    soak=ObservationPeriod(40, 40, min_cycles=3, max_cycles=3),
    stop_every=10,
    warm_comparison_s=1200,
)


def get_max_duration_s(*, quick: bool, timeout_s: float) -> float:
    """Return the longest time for which a measurement holds its host."""
    return QUICK_S if quick else min(max(1800, 150 * timeout_s), 12 * 3600)

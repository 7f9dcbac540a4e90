"""Where a backlog's time goes, and whether more hosts would help. Pure: `diagnosis` gathers the evidence."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

CPU_SATURATED = 0.85
SLOW_CLOSE_S = 0.5
SLOW_OPENING_S = 1
"""Under these, closing and opening a context are ordinary work, however large a part of a quick job they are."""


class Bottleneck(StrEnum):
    SLOTS = "slots"
    MEMORY = "memory"
    PROCESSES = "processes"
    CPU = "cpu"
    IDENTITY = "identity"
    ROUTE = "route"
    SITE = "site"
    LAUNCH = "launch"
    CLEANUP = "cleanup"
    HOSTS = "hosts"
    PAUSE = "pause"
    INCIDENT = "incident"


class WaitCause(NamedTuple):
    cause: Bottleneck
    subject: str = ""
    """The identity, route, class or incident in question."""


class SlotTime(NamedTuple):
    """The mean of recent attempts, in seconds."""

    held: float
    opening: float
    connecting: float
    """Through a route's proxy."""
    outside: float
    """Waiting for the network, `connecting` included."""
    closing: float
    unanswered: float = 0
    """Loading a page that never came."""


@dataclass(frozen=True)
class BacklogEvidence:
    """Of one class in one region."""

    waits_s: Mapping[WaitCause | None, float]
    """What its jobs have waited so far. None: for nothing of their own."""
    blocked_by: WaitCause | None = None
    """What keeps any job from starting."""
    ceiling: WaitCause | None = None
    """What holds starts back before the hosts' slots do."""
    route: str = ""
    rival: str = ""
    """The class that holds most of the slots, if it is another."""
    slot_time: SlotTime | None = None
    cpu_busy: float | None = None


@dataclass(frozen=True)
class BottleneckShare:
    cause: Bottleneck
    subject: str
    share: float
    what: str
    """It completes "the wait is for"."""
    more_hosts_help: bool
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    shares: list[BottleneckShare] = field(default_factory=list)
    """The largest first; none if nothing waits."""

    @property
    def cause(self) -> Bottleneck | None:
        return self.shares[0].cause if self.shares else None

    @property
    def more_hosts_help(self) -> bool:
        return sum(it.share for it in self.shares if it.more_hosts_help) > 1 / 2

    @property
    def headline(self) -> str:
        if not self.shares:
            return "No job is waiting."
        first, verdict = self.shares[0], "would help" if self.more_hosts_help else "would not help"
        if first.more_hosts_help != self.more_hosts_help:
            helped = sum(it.share for it in self.shares if it.more_hosts_help)
            verdict = f"would help with {helped:.0%} of it"
        return f"{first.share:.0%} of the wait is for {first.what}; more hosts {verdict}."

    @property
    def advice(self) -> str:
        return self.shares[0].advice if self.shares else ""


_DESCRIPTIONS = {
    Bottleneck.SLOTS: ("a slot", True, "Add a host, or look for a higher limit: `loadline measure {name}`."),
    Bottleneck.MEMORY: (
        "memory",
        True,
        "Add a host, or one with more memory. `loadline status` shows which are short.",
    ),
    Bottleneck.PROCESSES: (
        "processes and threads",
        True,
        "Raise the hosts' `pids.max`, or add a host. `loadline status` shows which are short.",
    ),
    Bottleneck.CPU: ("CPU", True, "Add a host. A higher limit on these would only make each job slower."),
    Bottleneck.IDENTITY: (
        "identity {subject}",
        False,
        "An identity runs one job at a time. Spread the jobs over more identities, or make each shorter.",
    ),
    Bottleneck.ROUTE: (
        "route {subject}",
        False,
        "The route is at its ceiling, or its proxy is slow. Raise `max_jobs` or `max_starts_per_minute`, or mend it.",
    ),
    Bottleneck.SITE: (
        "a slow site",
        False,
        "Jobs hold their slots while the site answers. `loadline measure {name}` shows if it can take more at once.",
    ),
    Bottleneck.LAUNCH: (
        "browsers to launch",
        False,
        "See why in `loadline status`. If each job has a browser of its own, a `context` boundary avoids the launch.",
    ),
    Bottleneck.CLEANUP: (
        "slow cleanup",
        False,
        "Contexts are slow to close. `loadline drain --group NUMBER` replaces a browser.",
    ),
    Bottleneck.HOSTS: ("a host", True, "No host that may run the class is ready. Start one: `loadline worker`."),
    Bottleneck.PAUSE: ("{subject} to end", False, "`loadline status` shows it, and `loadline resume` ends a pause."),
    Bottleneck.INCIDENT: ("incident {subject}", False, "`loadline incident show {subject}` says what it needs."),
}


def _split_slot_wait(evidence: BacklogEvidence) -> Mapping[WaitCause, float]:
    """A wait for a slot is a wait for whatever the slots' holders are waiting for."""
    is_saturated = evidence.cpu_busy is not None and evidence.cpu_busy >= CPU_SATURATED
    rest = WaitCause(Bottleneck.CPU) if is_saturated else WaitCause(Bottleneck.SLOTS, evidence.rival)
    if evidence.rival or not (it := evidence.slot_time):
        return {rest: 1}
    parts = {
        WaitCause(Bottleneck.ROUTE, evidence.route): min(it.connecting, it.outside),
        # With no CPU to spare, everything that a browser does is slow.
        WaitCause(Bottleneck.SITE): max(0, it.outside - it.connecting) + (0 if is_saturated else it.unanswered),
        WaitCause(Bottleneck.LAUNCH): it.opening if it.opening > SLOW_OPENING_S and not is_saturated else 0,
        WaitCause(Bottleneck.CLEANUP): it.closing if it.closing > max(SLOW_CLOSE_S, it.opening * is_saturated) else 0,
    }
    parts[rest] = max(0, it.held - sum(parts.values()))
    whole = sum(parts.values())
    return {reason: seconds / whole for reason, seconds in parts.items()} if whole else {rest: 1}


def diagnose(class_name: str, regions: list[BacklogEvidence]) -> Diagnosis:
    waits: Counter[WaitCause] = Counter()
    for evidence in regions:
        for own, seconds in evidence.waits_s.items():
            reason = evidence.blocked_by or own or evidence.ceiling
            for part, share in ({reason: 1} if reason else _split_slot_wait(evidence)).items():
                waits[part] += seconds * share  # type: ignore[assignment]
    whole = waits.total()
    waits = _merge_identities(waits)
    return Diagnosis(
        [_build_share(class_name, it, seconds / whole) for it, seconds in waits.most_common() if seconds > whole / 200]
    )


def _merge_identities(waits: Counter[WaitCause]) -> Counter[WaitCause]:
    """Twenty busy identities are one cause. Only one that has most of their wait is named alone."""
    each = Counter({it: seconds for it, seconds in waits.items() if it.cause == Bottleneck.IDENTITY})
    if len(each) < 2:
        return waits
    (first, most), *_ = each.most_common(1)
    apart = {first: most} if most > waits.total() / 2 else {}
    others = [it.subject for it, _ in each.most_common() if it not in apart]
    name = others[0] if len(others) == 1 else f"{others[0]} and {len(others) - 1} more"
    return waits - each + Counter({**apart, WaitCause(Bottleneck.IDENTITY, name): each.total() - sum(apart.values())})


def _build_share(class_name: str, reason: WaitCause, share: float) -> BottleneckShare:
    what, more_hosts_help, advice = _DESCRIPTIONS[reason.cause]
    if reason.cause == Bottleneck.SLOTS and reason.subject:
        what, advice = "slots that the class {subject} holds", "Add a host, or give this class more `weight`."
    words = {"name": class_name, "subject": reason.subject}
    return BottleneckShare(*reason, round(share, 3), what.format(**words), more_hosts_help, advice.format(**words))

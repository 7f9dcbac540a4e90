"""Attribute a backlog's wait to bottlenecks, and say whether more hosts would help. No database access."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

CPU_SATURATED = 0.85
SLOW_CLOSE_S = 0.5
SLOW_OPENING_S = 1
"""Below these times, closing and opening a context are normal, however large a part of a quick job they are."""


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
    """How recent attempts spent their time in a slot: means, in seconds."""

    held: float
    opening: float
    connecting: float
    """Connecting through the route's proxy."""
    outside: float
    """Waiting for the network, including `connecting`."""
    closing: float
    unanswered: float = 0
    """Loading a page whose server never responded."""


@dataclass(frozen=True)
class BacklogEvidence:
    """What is known about one class's backlog in one region."""

    waits_s: Mapping[WaitCause | None, float]
    """The total wait so far, by cause. The key None is for waits that have no cause specific to the job."""
    blocked_by: WaitCause | None = None
    """What prevents any job from starting."""
    ceiling: WaitCause | None = None
    """What limits starts before the hosts' slots run out."""
    route: str = ""
    rival: str = ""
    """The other class that holds most of the slots, if there is one."""
    slot_time: SlotTime | None = None
    cpu_busy: float | None = None


@dataclass(frozen=True)
class WaitShare:
    cause: Bottleneck
    subject: str
    """The identity, route, class or incident in question, if there is one."""
    share: float
    what: str  # completes the sentence "The wait is for ..."
    more_hosts_help: bool
    advice: str


@dataclass(frozen=True)
class Diagnosis:
    shares: list[WaitShare] = field(default_factory=list)
    """The largest first. Empty if no job is waiting."""

    @property
    def cause(self) -> Bottleneck | None:
        return self.shares[0].cause if self.shares else None

    @property
    def more_hosts_help(self) -> bool:
        return sum(share.share for share in self.shares if share.more_hosts_help) > 1 / 2

    @property
    def headline(self) -> str:
        if not self.shares:
            return "No job is waiting."
        first, verdict = self.shares[0], "would help" if self.more_hosts_help else "would not help"
        if first.more_hosts_help != self.more_hosts_help:
            helped = sum(share.share for share in self.shares if share.more_hosts_help)
            verdict = f"would help with {helped:.0%} of it"
        return f"{first.share:.0%} of the wait is for {first.what}; more hosts {verdict}."

    @property
    def advice(self) -> str:
        return self.shares[0].advice if self.shares else ""


# What the wait is for, whether more hosts would help, and the advice.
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
    """Split a wait for a slot between the things that the running jobs spend their time on."""
    is_saturated = evidence.cpu_busy is not None and evidence.cpu_busy >= CPU_SATURATED
    rest = WaitCause(Bottleneck.CPU) if is_saturated else WaitCause(Bottleneck.SLOTS, evidence.rival)
    if evidence.rival or not (slot_time := evidence.slot_time):
        return {rest: 1}
    # With no CPU to spare, everything that a browser does is slow, which is not the site's or the launch's fault.
    site_s = max(0, slot_time.outside - slot_time.connecting) + (0 if is_saturated else slot_time.unanswered)
    is_opening_slow = slot_time.opening > SLOW_OPENING_S and not is_saturated
    is_closing_slow = slot_time.closing > max(SLOW_CLOSE_S, slot_time.opening if is_saturated else 0)
    parts = {
        WaitCause(Bottleneck.ROUTE, evidence.route): min(slot_time.connecting, slot_time.outside),
        WaitCause(Bottleneck.SITE): site_s,
        WaitCause(Bottleneck.LAUNCH): slot_time.opening if is_opening_slow else 0,
        WaitCause(Bottleneck.CLEANUP): slot_time.closing if is_closing_slow else 0,
    }
    parts[rest] = max(0, slot_time.held - sum(parts.values()))
    total_s = sum(parts.values())
    return {reason: seconds / total_s for reason, seconds in parts.items()} if total_s else {rest: 1}


def diagnose(class_name: str, regions: list[BacklogEvidence]) -> Diagnosis:
    waits: Counter[WaitCause] = Counter()
    for evidence in regions:
        for job_cause, seconds in evidence.waits_s.items():
            reason = evidence.blocked_by or job_cause or evidence.ceiling
            for part, share in ({reason: 1} if reason else _split_slot_wait(evidence)).items():
                waits[part] += seconds * share  # type: ignore[assignment]
    total_s = waits.total()
    notable = [(cause, seconds) for cause, seconds in _merge_identities(waits).most_common() if seconds > total_s / 200]
    return Diagnosis([_build_share(class_name, cause, seconds / total_s) for cause, seconds in notable])


def _merge_identities(waits: Counter[WaitCause]) -> Counter[WaitCause]:
    """Merge the waits for several identities into one cause. One that has most of the total wait stays separate."""
    by_identity = Counter({cause: seconds for cause, seconds in waits.items() if cause.cause == Bottleneck.IDENTITY})
    if len(by_identity) < 2:
        return waits
    [(first, most)] = by_identity.most_common(1)
    apart = {first: most} if most > waits.total() / 2 else {}
    others = [cause.subject for cause, _ in by_identity.most_common() if cause not in apart]
    name = others[0] if len(others) == 1 else f"{others[0]} and {len(others) - 1} more"
    merged = {**apart, WaitCause(Bottleneck.IDENTITY, name): by_identity.total() - sum(apart.values())}
    return waits - by_identity + Counter(merged)


def _build_share(class_name: str, reason: WaitCause, share: float) -> WaitShare:
    what, more_hosts_help, advice = _DESCRIPTIONS[reason.cause]
    if reason.cause == Bottleneck.SLOTS and reason.subject:
        what, advice = "slots that the class {subject} holds", "Add a host, or give this class more `weight`."
    words = {"name": class_name, "subject": reason.subject}
    return WaitShare(*reason, round(share, 3), what.format(**words), more_hosts_help, advice.format(**words))

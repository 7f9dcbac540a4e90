"""Whether the system is fit for production, worked out from its configuration each time that someone asks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from apps.configuration.readiness import backup_checks, credential_checks, policy_checks
from apps.configuration.readiness.findings import IN_USE_JOBS, IN_USE_WITHIN, CheckStatus, Finding, Fix, load_classes
from apps.configuration.readiness.fleet_checks import FleetSnapshot

WATCHED_EVENT_TYPES = (
    "class user route profile isolation_policy host release measurement limit_request subscription system token"
)
"""The types of event that can change it."""


class Check(NamedTuple):
    title: str
    why: str
    rule: str


# What makes a measurement stale comes before capacity, and what is judged by one comes after it.
CHECKS = {
    "representative": Check(
        "Every class has a representative job",
        "Limits are measured, and new browsers are compared, by running this job.",
        "It is your own, its route and profile allow it, and if it acts on the site it is marked safe to rehearse.",
    ),
    "completion": Check(
        "Every class has a completion condition",
        "Without one, a page that fails quickly under load looks like a fast success.",
        "After its last action, the representative job waits for, expects, extracts or downloads something. "
        "A pause, or a wait for the body, does not count.",
    ),
    "boundary": Check(
        "A boundary is chosen",
        "It decides how far a crash or a hostile page can reach, and what each job costs.",
        "The class has an isolation policy other than the default, or an admin has chosen or kept the default. "
        "Every running host has Chromium's sandbox.",
    ),
    "owner": Check(
        "Every class has an owner",
        "Someone must decide on its limits, its profiles and its regressions, also at short notice.",
        "The owner is not disabled or shut out by their groups, and has an e-mail address.",
    ),
    "capacity": Check(
        "Capacity is measured, with margin",
        "The provisional limit is a guess, which either wastes a host or overloads it.",
        "On the active release, each shape of host has an approved limit that is not stale, and whose measured "
        "memory stays clear of the emergency threshold.",
    ),
    "queue": Check(
        "Queues are bounded",
        "A queue that is too long turns an overload into late answers that nobody wants.",
        "No job waits more than a day, and at the measured rate a full queue starts before its jobs expire.",
    ),
    "retries": Check(
        "Retries are bounded",
        "Retries multiply the load just when a site or the fleet is in trouble.",
        f"At most {policy_checks.MAX_ATTEMPTS} attempts, with a back-off, and none later than a day after the first failure.",
    ),
    "rollback": Check(
        "A rollback target exists",
        "When a new browser misbehaves, going back is the only quick cure.",
        "A ready host holds the release before the last promotion, or else the active one, and the class's profile "
        "is approved on it.",
    ),
    "credentials": Check(
        "Passwords and tokens are in order",
        "A forgotten token or a logged password lets a stranger in, and access that expires unnoticed stops work.",
        "No generated password is in use, no person has a permanent token, and no access that work depends on has "
        "expired or is within a week of it.",
    ),
    "alerts": Check(
        "Someone gets the alerts",
        "An alert that only the console shows is seen after the outage.",
        "For every class, an enabled subscription takes alert.raised, and no subscription is failing.",
    ),
    "backup": Check(
        "A backup can be restored",
        "A backup whose keys were only on a lost machine cannot be opened.",
        "The latest backup has a passphrase, or an admin has confirmed a copy of its keys.",
    ),
}


@dataclass(frozen=True)
class ChecklistItem:
    key: str
    check: Check
    findings: list[Finding]

    @property
    def status(self) -> CheckStatus:
        return next(status for status in CheckStatus if any(it.status == status for it in self.findings))


class NextStep(NamedTuple):
    item: ChecklistItem
    finding: Finding
    fix: Fix

    def __str__(self) -> str:
        of = self.finding.workload_class
        return f"{self.fix.what} (class {of})" if of else self.fix.what


@dataclass(frozen=True)
class Checklist:
    items: list[ChecklistItem]
    left_out: str
    """Says so, if the built-in class is not judged."""

    @property
    def done(self) -> int:
        return sum(it.status == CheckStatus.DONE for it in self.items)

    @property
    def is_ready(self) -> bool:
        return self.done == len(self.items)

    @property
    def next_step(self) -> NextStep | None:
        """What a person can do comes before what they can only watch."""
        steps = [NextStep(item, it, it.fixes[0]) for item in self.items for it in item.findings if it.fixes]
        return min(steps, key=lambda it: it.finding.status != CheckStatus.TO_DO, default=None)


def build_checklist() -> Checklist:
    """It takes the same few queries however large the system is."""
    (classes, left_out), fleet = load_classes(), FleetSnapshot()
    jobs = [policy_checks.check_representative(it) for it in classes]
    found: dict[str, Iterable[Finding]] = {
        "representative": jobs,
        "completion": map(policy_checks.check_completion, classes),
        "boundary": [*policy_checks.check_boundaries(classes), *fleet.check_sandboxes()],
        "owner": map(policy_checks.check_owner, classes),
        "capacity": (
            finding
            for it, job in zip(classes, jobs, strict=True)
            for finding in fleet.check_capacity(it, can_measure=job.status == CheckStatus.DONE)
        ),
        "queue": (policy_checks.check_queue(it, fleet.get_max_jobs_per_s(it)) for it in classes),
        "retries": map(policy_checks.check_retries, classes),
        "rollback": (finding for it in classes for finding in fleet.check_rollback(it)),
        "credentials": credential_checks.check_credentials(),
        "alerts": policy_checks.check_alerts(),
        "backup": [backup_checks.check_latest_backup()],
    }
    note = (
        f"The built-in class {left_out} is left out: it still has the bundled job, and has had fewer than "
        f"{IN_USE_JOBS} jobs in {IN_USE_WITHIN.days} days."
    )
    return Checklist([ChecklistItem(key, it, list(found[key])) for key, it in CHECKS.items()], note if left_out else "")


def _finding_to_dict(finding: Finding) -> dict[str, Any]:
    return {
        "class": finding.workload_class.name if finding.workload_class else None,
        "status": finding.status.value,
        "message": finding.message,
        "fixes": [{"what": it.what, "who": it.who.value, "how": it.how} for it in finding.fixes],
    }


def to_dict(checklist: Checklist) -> dict[str, Any]:
    step = checklist.next_step
    return {
        "ready": checklist.is_ready,
        "done": checklist.done,
        "total": len(checklist.items),
        "next_step": {"item": step.item.key, "what": str(step), "how": step.fix.how} if step else None,
        "left_out": checklist.left_out or None,
        "items": [
            {
                "key": it.key,
                **it.check._asdict(),
                "status": it.status.value,
                "findings": [*map(_finding_to_dict, it.findings)],
            }
            for it in checklist.items
        ],
    }

"""Build the readiness checklist. It is computed from the current configuration on every request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from apps.configuration.readiness import policy_checks, system_checks
from apps.configuration.readiness.findings import IN_USE_JOBS, IN_USE_WITHIN, CheckStatus, Finding, Fix, load_classes
from apps.configuration.readiness.fleet_checks import FleetReadinessData

WATCHED_EVENT_TYPES = (
    "class user route profile isolation_policy host release measurement limit_request subscription system token"
)
"""The types of event that can change the checklist."""


class Check(NamedTuple):
    title: str
    why: str
    rule: str


# Settings that make a measurement stale come before "capacity", and checks that need a measurement come after it.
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
        f"At most {policy_checks.MAX_ATTEMPTS} attempts, with a back-off, "
        "and none later than a day after the first failure.",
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
        "No generated password is in use, no person has a permanent token, and no access or client certificate that "
        "work depends on has expired or is within a week of it.",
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
        return next(status for status in CheckStatus if any(finding.status == status for finding in self.findings))


class NextFix(NamedTuple):
    item: ChecklistItem
    finding: Finding
    fix: Fix

    def __str__(self) -> str:
        workload_class = self.finding.workload_class
        return f"{self.fix.what} (class {workload_class})" if workload_class else self.fix.what


@dataclass(frozen=True)
class ReadinessChecklist:
    items: list[ChecklistItem]
    left_out: str
    """A note, if the built-in class is not checked."""

    @property
    def done(self) -> int:
        return sum(item.status == CheckStatus.DONE for item in self.items)

    @property
    def is_ready(self) -> bool:
        return self.done == len(self.items)

    @property
    def next_step(self) -> NextFix | None:
        """Return the first fix that a person can act on, or else the first one that they can only wait for."""
        findings = ((item, finding) for item in self.items for finding in item.findings)
        steps = (NextFix(item, finding, finding.fixes[0]) for item, finding in findings if finding.fixes)
        return min(steps, key=lambda step: step.finding.status != CheckStatus.TO_DO, default=None)


def build_checklist() -> ReadinessChecklist:
    """Run every check. The number of queries does not depend on the size of the system."""
    (classes, left_out), fleet = load_classes(), FleetReadinessData()
    jobs = [policy_checks.check_representative(checked) for checked in classes]
    findings: dict[str, Iterable[Finding]] = {
        "representative": jobs,
        "completion": map(policy_checks.check_completion, classes),
        "boundary": [*policy_checks.check_boundaries(classes), *fleet.check_sandboxes()],
        "owner": map(policy_checks.check_owner, classes),
        "capacity": (
            finding
            for checked, job in zip(classes, jobs, strict=True)
            for finding in fleet.check_capacity(checked, can_measure=job.status == CheckStatus.DONE)
        ),
        "queue": (policy_checks.check_queue(checked, fleet.get_max_jobs_per_s(checked)) for checked in classes),
        "retries": map(policy_checks.check_retries, classes),
        "rollback": (finding for checked in classes for finding in fleet.check_rollback(checked)),
        "credentials": system_checks.check_credentials(),
        "alerts": system_checks.check_alerts(),
        "backup": [system_checks.check_latest_backup()],
    }
    note = (
        f"The built-in class {left_out} is left out: it still has the bundled job, and has had fewer than "
        f"{IN_USE_JOBS} jobs in {IN_USE_WITHIN.days} days."
    )
    items = [ChecklistItem(key, check, list(findings[key])) for key, check in CHECKS.items()]
    return ReadinessChecklist(items, note if left_out else "")


def _finding_to_dict(finding: Finding) -> dict[str, Any]:
    return {
        "class": finding.workload_class.name if finding.workload_class else None,
        "status": finding.status.value,
        "message": finding.message,
        "fixes": [{"what": fix.what, "who": fix.who.value, "how": fix.how} for fix in finding.fixes],
    }


def to_dict(checklist: ReadinessChecklist) -> dict[str, Any]:
    step = checklist.next_step
    return {
        "ready": checklist.is_ready,
        "done": checklist.done,
        "total": len(checklist.items),
        "next_step": {"item": step.item.key, "what": str(step), "how": step.fix.how} if step else None,
        "left_out": checklist.left_out or None,
        "items": [
            {
                "key": item.key,
                **item.check._asdict(),
                "status": item.status.value,
                "findings": [*map(_finding_to_dict, item.findings)],
            }
            for item in checklist.items
        ],
    }

"""The checks of readiness that judge policy alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q

from apps.configuration.entries.kinds.classes import BOUNDARY_KEPT
from apps.configuration.readiness.findings import CheckedClass, CheckStatus, Finding, Fix, FixRole, policy_fix
from apps.core.db import advisory_locks
from apps.core.errors import Conflict
from apps.core.models import Event
from apps.core.rendering.formats import format_command, format_duration
from apps.egress import route_rules
from apps.egress.url_parsing import url_matches
from apps.jobs.trials import services as trials
from apps.jobspec import Step, Work
from apps.jobspec.recording import RecordedElementWait, RecordedExpressionWait, RecordedNavigate, RecordedStep
from apps.jobspec.steps import Condition, Download, Evaluate, Expect, Extract, Goto
from apps.notifications import deliveries, subscription_health
from apps.notifications.models import Subscription
from apps.policies import audit, permissions
from apps.policies.models import Boundary, ProfileApproval, WorkloadClass

DAY_S = 24 * 3600
MAX_ATTEMPTS = 5
_TRIVIAL_SELECTORS = {"html", "body", "head", ":root", "*"}
_MAX_NAMES_SHOWN = 5


def check_owner(it: CheckedClass) -> Finding:
    user = it.row.owner
    another = policy_fix("Choose another owner", it.row, "owner", FixRole.ADMIN)
    if not user.is_active:
        return it.finding(CheckStatus.TO_DO, f"Its owner, {user}, is disabled.", another)
    if it.owner_has_no_role:
        return it.finding(
            CheckStatus.TO_DO, f"Its owner, {user}, has not signed in with a group that has a role.", another
        )
    if it.owner_has_expired:
        return it.finding(
            CheckStatus.TO_DO, f"The access of its owner, {user}, has expired until they sign in.", another
        )
    if not user.email:
        address = policy_fix(f"Give {user} an address", user, "email", FixRole.ADMIN)
        return it.finding(
            CheckStatus.TO_DO, f"Its owner, {user}, has no e-mail address to be reached at.", address, another
        )
    return it.finding(CheckStatus.DONE, f"{user} owns it, and has an e-mail address.")


def _find_blocking_list(rules: route_rules.RouteRules, work: Work) -> str | None:
    for path, some in (
        ("allow_private", replace(rules, allow=(), deny=())),
        ("allow", replace(rules, deny=())),
        ("deny", rules),
    ):
        if any(route_rules.get_denial_reason(some, url) for _, url in work.urls):
            return path
    return None


def check_representative(it: CheckedClass) -> Finding:
    row = it.row
    if it.job is None:
        message = "Its representative job can no longer be read." if row.representative else "It has none."
        if row.representative == trials.BUNDLED_JOB:
            message = "It still has the bundled sample page, which says nothing of your own work."
        return it.finding(CheckStatus.TO_DO, message, policy_fix("Set a representative job", row, "representative"))
    if it.job.acts and not row.safe_to_rehearse:
        message = "Its job acts on the site, and nobody has said that it may run thousands of times."
        allow = policy_fix("Mark the job safe to rehearse", row, "safe_to_rehearse")
        return it.finding(CheckStatus.TO_DO, message, allow, policy_fix("Choose another job", row, "representative"))
    profile = it.job.request.profile or row.profile.name
    for class_route in it.routes:
        route, region = class_route.route, class_route.region
        if path := _find_blocking_list(route.rules(), it.job.request):
            what = "a private address" if path == "allow_private" else "an address"
            message = f"The route {route} does not allow {what} that its job opens."
            allow = policy_fix("Allow the address on the route", route, path, FixRole.ADMIN)
            return it.finding(
                CheckStatus.TO_DO, message, allow, policy_fix("Choose another job", row, "representative")
            )
        if (release := it.active_releases.get(region.pk)) and (profile, region.pk, release.pk) not in it.approved:
            message = f"The profile of its job is not approved{it.region_suffix(class_route)} on the release {release}."
            how = "List the class under the profile's `approved` in a policy file, and `loadline apply` it."
            approve = Fix(
                "Approve the profile", FixRole.OWNER_OR_APPROVER, how, ProfileApproval, "changelist", {"class": row}
            )
            return it.finding(CheckStatus.TO_DO, message, approve)
    return it.finding(CheckStatus.DONE, f"It has one: {trials.describe_job(row.representative or {})}.")


def _proves_completion(step: Step | RecordedStep | Condition | None, opened: str) -> bool:
    """What an empty page would meet proves nothing: that an element is absent, or the address that was opened."""
    if isinstance(step, Download | RecordedExpressionWait):
        return True
    if isinstance(step, RecordedElementWait):
        is_met_by_none = step.operator == "<=" or step.count == 0
        is_absence = is_met_by_none != (step.visible is False)
        return not is_absence and all(chain[-1].strip() not in _TRIVIAL_SELECTORS for chain in step.selectors)
    if isinstance(step, Extract):
        return not step.all and step.selector.strip() not in _TRIVIAL_SELECTORS
    if not isinstance(step, Condition | Expect):
        return False
    has_moved_on = step.url is not None and not url_matches(opened, step.url)
    if has_moved_on or step.get_set_fields("script" if isinstance(step, Condition) else "title"):
        return True
    if step.state in ("hidden", "detached") or (isinstance(step, Expect) and step.count == 0):
        return False
    named = step.get_set_fields("text", *(["value"] if isinstance(step, Expect) else []))
    return bool(named) or (step.selector is not None and step.selector.strip() not in _TRIVIAL_SELECTORS)


def has_completion_condition(work: Work) -> bool:
    """Something of the page must be there after the job last opened or touched it. A pause shows nothing."""
    gone_to = [it.url for it in work.all_steps if isinstance(it, Goto | RecordedNavigate)]
    opened = gone_to[-1] if gone_to else work.url or ""
    for step in reversed(work.all_steps):
        if _proves_completion(step, opened):
            return True
        # A script is taken for one that reads a result, which is what most at the end of a job do.
        if isinstance(step, Goto | RecordedNavigate) or (step.acts and not isinstance(step, Evaluate)):
            return False
    return _proves_completion(work.wait_for, opened)


def check_completion(it: CheckedClass) -> Finding:
    if it.job is None:
        return it.finding(CheckStatus.WAITING, "It needs a representative job first.")
    if it.job.request.params is not None:
        return it.finding(CheckStatus.DONE, "Its function decides when the work is done.")
    if has_completion_condition(it.job.request):
        return it.finding(CheckStatus.DONE, "Its job ends only once the page shows what it waits for.")
    if it.job.request.all_steps:
        message = "Its job checks nothing after its last action, so one that had no effect counts as a success."
        return it.finding(CheckStatus.TO_DO, message, policy_fix("Say what to expect", it.row, "representative.steps"))
    message = "Its job only loads the page, so an empty or a half-drawn one counts as a success."
    return it.finding(CheckStatus.TO_DO, message, policy_fix("Say what to wait for", it.row, "representative.wait_for"))


def _get_isolation_choosers(names: Sequence[str]) -> dict[str, str]:
    """Who last chose each class's isolation. Creation logs the default too, so there it shows no choice."""
    chose = Q(kind=BOUNDARY_KEPT) | Q(kind="class.changed", data__changes__has_key="isolation")
    events = Event.objects.filter(chose | Q(kind="class.created"), subject__in=names).exclude(actor="")
    latest = events.order_by("subject", "-id").distinct("subject").values_list("subject", "kind", "actor")
    return {name: actor for name, kind, actor in latest if kind != "class.created"}


def check_boundaries(subjects: Sequence[CheckedClass]) -> Iterator[Finding]:
    decided = _get_isolation_choosers([it.row.name for it in subjects])
    for it in subjects:
        row, policy = it.row, it.row.isolation
        others = [other.row.name for other in subjects if other.row.pool == row.pool]
        others.remove(row.name)
        more = " and more" if len(others) > _MAX_NAMES_SHOWN else ""
        company = f"those of {', '.join(others[:_MAX_NAMES_SHOWN])}{more}" if others else "each other"
        means = {
            Boundary.CONTEXT: f"its jobs have their own cookies and storage, but share a browser with {company}",
            Boundary.INSTANCE: "each job has a browser of its own",
            Boundary.HOST: "each job has a browser of its own, on hosts that run nothing else",
        }[Boundary(policy.boundary)]
        if policy.name != Boundary.CONTEXT or row.name in decided:
            by = f", chosen by {decided[row.name]}" if row.name in decided else ""
            yield it.finding(CheckStatus.DONE, f"Its isolation is “{policy}”{by}: {means}.")
            continue
        message = (
            f"Its isolation is the default, “{policy}”, and nobody has confirmed that: {means}. "
            "A page that crashes the browser, or breaks out of it, reaches them all."
        )
        keep = Fix(
            "Keep the default", FixRole.ADMIN, format_command("readiness", "--keep-boundary", row), row, "keep_boundary"
        )
        yield it.finding(
            CheckStatus.TO_DO, message, policy_fix("Choose a boundary", row, "isolation", FixRole.ADMIN), keep
        )


@transaction.atomic
def keep_boundary(actor: User, workload_class: WorkloadClass) -> None:
    """Records the default as a choice. It changes no setting, so nothing else would."""
    permissions.require(permissions.is_admin(actor), "Only an admin chooses a class's isolation.")
    advisory_locks.acquire("policy")
    workload_class.refresh_from_db()
    if (policy := workload_class.isolation).name != Boundary.CONTEXT:
        raise Conflict(f"The class {workload_class} has the isolation policy {policy}, and not the default.")
    audit.log(BOUNDARY_KEPT, workload_class.name, actor, isolation=policy.name)


def check_queue(it: CheckedClass, jobs_per_s: float | None) -> Finding:
    """`jobs_per_s` is the most that its approved limits give, if it has them everywhere."""
    most, age_s = it.row.queue_max_jobs, it.row.queue_max_age_s
    bounds = f"{most} jobs, for {format_duration(age_s)} each"
    if age_s > DAY_S:
        message = (
            f"A job may wait {format_duration(age_s)}, so after an outage it would run long after its caller gave up."
        )
        return it.finding(CheckStatus.TO_DO, message, policy_fix("Shorten the wait", it.row, "queue.max_age_s"))
    if jobs_per_s is None:
        return it.finding(CheckStatus.DONE, f"It holds {bounds}. The size is judged once the class has been measured.")
    if most > (reachable := max(1, int(jobs_per_s * age_s))):
        message = f"It holds {bounds}, but at the measured {jobs_per_s:.3g} jobs/s only {reachable} start in that time."
        return it.finding(
            CheckStatus.TO_DO, message, policy_fix(f"Queue at most {reachable} jobs", it.row, "queue.max_jobs")
        )
    return it.finding(
        CheckStatus.DONE, f"It holds {bounds}. A full one runs in {format_duration(most / jobs_per_s)} at best."
    )


def check_retries(it: CheckedClass) -> Finding:
    row = it.row
    if row.attempts == 1 or not row.retry_on:
        return it.finding(CheckStatus.DONE, "It never tries a job again.")
    if row.attempts > MAX_ATTEMPTS:
        message = f"With {row.attempts} attempts, a site that is failing gets {row.attempts} times the load."
        return it.finding(
            CheckStatus.TO_DO, message, policy_fix(f"Allow at most {MAX_ATTEMPTS} attempts", row, "attempts")
        )
    if not row.retry_backoff_s:
        message = "It tries again at once, so a short fault uses up every attempt."
        return it.finding(CheckStatus.TO_DO, message, policy_fix("Set a back-off", row, "retry.backoff_s"))
    window = format_duration(row.retry_max_age_s)
    if row.retry_max_age_s > DAY_S:
        message = f"An attempt may start {window} after the first one failed."
        return it.finding(CheckStatus.TO_DO, message, policy_fix("Stop retrying sooner", row, "retry.max_age_s"))
    return it.finding(
        CheckStatus.DONE, f"{row.attempts} attempts within {window}, first after {row.retry_backoff_s:g} s."
    )


def check_alerts() -> list[Finding]:
    """Return a finding for each failing subscription, and one that says whether every class's alerts are sent."""
    findings = []
    for failure in subscription_health.find_failing_subscriptions():
        fix = Fix(f"Fix the subscription {failure.name}", FixRole.ANYONE, failure.advice, Subscription(pk=failure.id))
        message = f"The subscription {failure.name} is failing. {failure.summary}"
        findings.append(Finding(CheckStatus.TO_DO, message, fixes=(fix,)))
    return [*findings, _check_alert_coverage()]


def _check_alert_coverage() -> Finding:
    if deliveries.are_all_alerts_subscribed():
        return Finding(CheckStatus.DONE, "The alerts of every class go to someone.")
    entry = '{name: on-call, events: ["alert.*"], webhook: URL}'
    how = f"Put `subscriptions: [{entry}]` in a policy file, and `loadline apply` it."
    add = Fix("Add a subscription", FixRole.ADMIN, how, Subscription, "add")
    if not Subscription.objects.exists():
        return Finding(CheckStatus.TO_DO, "There is no subscription, so nobody is told of an alert.", fixes=(add,))
    message = "Some alerts reach nobody: each subscription leaves them out, is disabled, or is failing."
    review = Fix("Review the subscriptions", FixRole.ANYONE, format_command("export"), Subscription, "changelist")
    return Finding(CheckStatus.TO_DO, message, fixes=(review, add))

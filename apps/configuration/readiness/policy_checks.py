"""The readiness checks of each class that depend only on policy."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q

from apps.configuration.entries.kinds.classes import BOUNDARY_KEPT
from apps.configuration.readiness.findings import CheckedClass, Finding, Fix, FixRole, policy_fix
from apps.core.db import advisory_locks
from apps.core.errors import Conflict
from apps.core.models import Event
from apps.core.rendering.formats import format_command, format_duration
from apps.egress import route_rules
from apps.egress.url_parsing import url_matches
from apps.jobs.trials import services as trials
from apps.jobspec.recording import RecordedElementWait, RecordedExpressionWait, RecordedNavigate, RecordedStep
from apps.jobspec.steps import Condition, Download, Evaluate, Expect, Extract, Goto, Step
from apps.jobspec.work import Work
from apps.policies import audit, permissions
from apps.policies.models import Boundary, WorkloadClass

DAY_S = 24 * 3600
MAX_ATTEMPTS = 5
_TRIVIAL_SELECTORS = {"html", "body", "head", ":root", "*"}
_MAX_NAMES_SHOWN = 5


def check_owner(checked: CheckedClass) -> Finding:
    user = checked.row.owner
    another = policy_fix("Choose another owner", checked.row, "owner", FixRole.ADMIN)
    if not user.is_active:
        return checked.to_do(f"Its owner, {user}, is disabled.", another)
    if checked.owner_has_no_role:
        return checked.to_do(f"Its owner, {user}, has not signed in with a group that has a role.", another)
    if checked.owner_has_expired:
        return checked.to_do(f"The access of its owner, {user}, has expired until they sign in.", another)
    if not user.email:
        address = policy_fix(f"Give {user} an address", user, "email", FixRole.ADMIN)
        return checked.to_do(f"Its owner, {user}, has no e-mail address to be reached at.", address, another)
    return checked.done(f"{user} owns it, and has an e-mail address.")


def _find_blocking_list(rules: route_rules.RouteRules, work: Work) -> str | None:
    for path, partial_rules in (
        ("allow_private", replace(rules, allow=(), deny=())),
        ("allow", replace(rules, deny=())),
        ("deny", rules),
    ):
        if any(route_rules.get_denial_reason(partial_rules, url) for url in work.named_origins):
            return path
    return None


def check_representative(checked: CheckedClass) -> Finding:
    row = checked.row
    if checked.job is None:
        message = "Its representative job can no longer be read." if row.representative else "It has none."
        if row.representative == trials.BUNDLED_JOB:
            message = "It still has the bundled sample page, which says nothing of your own work."
        return checked.to_do(message, policy_fix("Set a representative job", row, "representative"))
    if checked.job.acts and not row.safe_to_rehearse:
        message = "Its job acts on the site, and nobody has said that it may run thousands of times."
        allow = policy_fix("Mark the job safe to rehearse", row, "safe_to_rehearse")
        return checked.to_do(message, allow, policy_fix("Choose another job", row, "representative"))
    profile = checked.job.request.profile or row.profile.name
    for class_route in checked.routes:
        route, region = class_route.route, class_route.region
        if path := _find_blocking_list(route.rules(), checked.job.request):
            address = "a private address" if path == "allow_private" else "an address"
            message = f"The route {route} does not allow {address} that its job opens."
            allow = policy_fix("Allow the address on the route", route, path, FixRole.ADMIN)
            return checked.to_do(message, allow, policy_fix("Choose another job", row, "representative"))
        release = checked.active_releases.get(region.pk)
        if release and (profile, region.pk, release.pk) not in checked.approved:
            where = checked.region_suffix(class_route)
            message = f"The profile of its job is not approved{where} on the release {release}."
            return checked.to_do(message, checked.approve_profile_fix())
    return checked.done(f"It has one: {trials.describe_job(row.representative or {})}.")


def _proves_completion(step: Step | RecordedStep | Condition | None, opened_url: str) -> bool:
    """Return whether the step fails on an empty page. Checks for an absent element or for the opened URL do not."""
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
    expects_other_url = step.url is not None and not url_matches(opened_url, step.url)
    if expects_other_url or step.get_set_fields("script" if isinstance(step, Condition) else "title"):
        return True
    if step.state in ("hidden", "detached") or (isinstance(step, Expect) and step.count == 0):
        return False
    expects_content = step.get_set_fields("text", *(["value"] if isinstance(step, Expect) else []))
    return bool(expects_content) or (step.selector is not None and step.selector.strip() not in _TRIVIAL_SELECTORS)


def has_completion_condition(work: Work) -> bool:
    """Return whether the job checks the page's content after its last navigation or action. A pause does not count."""
    visited_urls = [step.url for step in work.all_steps if isinstance(step, Goto | RecordedNavigate)]
    opened_url = visited_urls[-1] if visited_urls else work.url or ""
    for step in reversed(work.all_steps):
        if not step.optional and _proves_completion(step, opened_url):
            return True
        # Assume that a script only reads a result, as most scripts at the end of a job do.
        if isinstance(step, Goto | RecordedNavigate) or (step.acts and not isinstance(step, Evaluate)):
            return False
    return _proves_completion(work.wait_for, opened_url)


def check_completion(checked: CheckedClass) -> Finding:
    if checked.job is None:
        return checked.waiting("It needs a representative job first.")
    if checked.job.request.params is not None:
        return checked.done("Its function decides when the work is done.")
    if has_completion_condition(checked.job.request):
        return checked.done("Its job ends only once the page shows what it waits for.")
    if checked.job.request.all_steps:
        message = "Its job checks nothing after its last action, so one that had no effect counts as a success."
        return checked.to_do(message, policy_fix("Say what to expect", checked.row, "representative.steps"))
    message = "Its job only loads the page, so one that settles empty or with an error message counts as a success."
    return checked.to_do(message, policy_fix("Say what to wait for", checked.row, "representative.wait_for"))


def _get_isolation_choosers(names: Sequence[str]) -> dict[str, str]:
    """Return who last chose each class's isolation. `class.created` also logs the default, so it is not a choice."""
    chose = Q(kind=BOUNDARY_KEPT) | Q(kind="class.changed", data__changes__has_key="isolation")
    events = Event.objects.filter(chose | Q(kind="class.created"), subject__in=names).exclude(actor="")
    latest = events.order_by("subject", "-id").distinct("subject").values_list("subject", "kind", "actor")
    return {name: actor for name, kind, actor in latest if kind != "class.created"}


def check_boundaries(classes: Sequence[CheckedClass]) -> Iterator[Finding]:
    choosers = _get_isolation_choosers([checked.row.name for checked in classes])
    for checked in classes:
        row, policy = checked.row, checked.row.isolation
        others = [other.row.name for other in classes if other.row.pool == row.pool]
        others.remove(row.name)
        more = " and more" if len(others) > _MAX_NAMES_SHOWN else ""
        shared_with = f"those of {', '.join(others[:_MAX_NAMES_SHOWN])}{more}" if others else "each other"
        meaning = {
            Boundary.CONTEXT: f"its jobs have their own cookies and storage, but share a browser with {shared_with}",
            Boundary.INSTANCE: "each job has a browser of its own",
            Boundary.HOST: "each job has a browser of its own, on hosts that run nothing else",
        }[Boundary(policy.boundary)]
        if policy.reuse:
            meaning += ", and one submitter's jobs reuse a context and its cache"
        if policy.name != Boundary.CONTEXT or row.name in choosers:
            by = f", chosen by {choosers[row.name]}" if row.name in choosers else ""
            yield checked.done(f"Its isolation is “{policy}”{by}: {meaning}.")
            continue
        message = (
            f"Its isolation is the default, “{policy}”, and nobody has confirmed that: {meaning}. "
            "A page that crashes the browser, or breaks out of it, reaches them all."
        )
        keep_command = format_command("readiness", "--keep-boundary", row)
        keep = Fix("Keep the default", FixRole.ADMIN, keep_command, row, "keep_boundary")
        yield checked.to_do(message, policy_fix("Choose a boundary", row, "isolation", FixRole.ADMIN), keep)


@transaction.atomic
def keep_boundary(actor: User, workload_class: WorkloadClass) -> None:
    """Log that an admin chose the default isolation. No setting changes, so no other event would record it."""
    permissions.require(permissions.is_admin(actor), "Only an admin chooses a class's isolation.")
    advisory_locks.acquire("policy")
    workload_class.refresh_from_db()
    if (policy := workload_class.isolation).name != Boundary.CONTEXT:
        raise Conflict(f"The class {workload_class} has the isolation policy {policy}, and not the default.")
    audit.log(BOUNDARY_KEPT, workload_class.name, actor, isolation=policy.name)


def check_queue(checked: CheckedClass, jobs_per_s: float | None) -> Finding:
    """Check the queue's bounds. `jobs_per_s` is the throughput at the approved limits, or None if a host has none."""
    max_jobs, age_s = checked.row.queue_max_jobs, checked.row.queue_max_age_s
    age = format_duration(age_s)
    bounds = f"{max_jobs} jobs, for {age} each"
    if age_s > DAY_S:
        message = f"A job may wait {age}, so after an outage it would run long after its caller gave up."
        return checked.to_do(message, policy_fix("Shorten the wait", checked.row, "queue.max_age_s"))
    if jobs_per_s is None:
        return checked.done(f"It holds {bounds}. The size is judged once the class has been measured.")
    if max_jobs > (reachable := max(1, int(jobs_per_s * age_s))):
        message = f"It holds {bounds}, but at the measured {jobs_per_s:.3g} jobs/s only {reachable} start in that time."
        return checked.to_do(message, policy_fix(f"Queue at most {reachable} jobs", checked.row, "queue.max_jobs"))
    return checked.done(f"It holds {bounds}. A full one runs in {format_duration(max_jobs / jobs_per_s)} at best.")


def check_retries(checked: CheckedClass) -> Finding:
    row = checked.row
    if row.attempts == 1 or not row.retry_on:
        return checked.done("It never tries a job again.")
    if row.attempts > MAX_ATTEMPTS:
        message = f"With {row.attempts} attempts, a site that is failing gets {row.attempts} times the load."
        return checked.to_do(message, policy_fix(f"Allow at most {MAX_ATTEMPTS} attempts", row, "attempts"))
    if not row.retry_backoff_s:
        message = "It tries again at once, so a short fault uses up every attempt."
        return checked.to_do(message, policy_fix("Set a back-off", row, "retry.backoff_s"))
    window = format_duration(row.retry_max_age_s)
    if row.retry_max_age_s > DAY_S:
        message = f"An attempt may start {window} after the first one failed."
        return checked.to_do(message, policy_fix("Stop retrying sooner", row, "retry.max_age_s"))
    return checked.done(f"{row.attempts} attempts within {window}, first after {row.retry_backoff_s:g} s.")

"""Pages for classes and isolation policies."""

from collections.abc import Iterator

from django import forms
from django.contrib.auth.models import User
from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import OuterRef, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.capacity.limits import services as limit_services
from apps.capacity.models import LimitRequest, Measurement
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import name_filter
from apps.console.components.forms import ReasonForm, handle_form
from apps.console.components.rendering import get_user
from apps.console.entry_forms.isolation_policy_form import REUSE_LIMIT_LABELS, REUSE_TITLE, IsolationPolicyForm
from apps.console.entry_forms.job_entry_forms import ClassForm
from apps.console.pages import event_admin, operator_controls, readiness
from apps.console.pages.base_admin import POST_ONLY, get_admin, redirect_to, related_table
from apps.console.pages.capacity import limit_admin, measurement_admin
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.fleet import host_limits
from apps.console.pages.incidents import signal_sections
from apps.console.pages.policy import approval_matrix
from apps.console.pages.releases import release_admin
from apps.console.pages.row_types import ClassRow
from apps.core.approval_requests import RequestState
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour, Mode
from apps.fleet.models import Limit, Restraint
from apps.jobs.models import Job
from apps.policies import audit, permissions
from apps.policies.models import IsolationPolicy, WorkloadClass
from apps.rollouts.promotion import gate

_MAX_MEASUREMENTS = 5
_TOLERANCES = ("tolerances.throughput", "tolerances.p95", "tolerances.memory")


class FunctionForm(ReasonForm):
    field_order = ["function"]
    function = forms.CharField(
        label="Python function",
        required=False,
        help_text="As <code>module:name</code>, such as <code>reports:run</code>. Empty it to take the function away.",
    )


class WorkloadClassAdmin(EntryAdmin):
    kind = ENTRY_KINDS["classes"]
    entry_form = ClassForm
    layout = {
        "Class": {
            "owner": "Owner",
            "isolation": "Isolation",
            "profile": "Profile",
            "routes": "Routes",
            "weight": "Weight",
            "storage": "Storage",
            "function": "Python function",
        },
        "Representative job": {"representative": "Job", "safe_to_rehearse": "Safe to rehearse"},
        "Login": {"login": "Logs in by"},
        "Queue, time and retries": {
            "queue.max_jobs": "Most jobs queued",
            "queue.max_age_s": "Longest wait (s)",
            "timeout_s": "Timeout (s)",
            "attempts": "Attempts",
            "retry.backoff_s": "Back-off (s)",
            "retry.max_age_s": "Retry for at most (s)",
            "retry.errors": "Retry after",
        },
        "Objectives and releases": {
            "objectives.p95_s": "Objective for p95 (s)",
            "objectives.success_rate": "Objective for success (0 to 1)",
            "remeasure_on": "Measure again after a change of",
            "remeasure_after_days": "Measure again after (days)",
            "tolerances.throughput": "Tolerated loss of throughput",
            "tolerances.p95": "Tolerated growth of p95",
            "tolerances.memory": "Tolerated growth of memory",
        },
        "In an incident": {
            "incidents.finish_within_s": "Cancel running jobs after (s)",
            "incidents.queued": "Queued jobs",
            "incidents.unattended": "Recover unattended",
        },
        "Days kept after a job's end": {
            "retention.artifacts_days": "Results and artifacts",
            "retention.inputs_days": "Inputs",
            "retention.diagnostics_days": "Diagnostics",
            "retention.jobs_days": "The job itself",
        },
        "Limits of one job": {
            "limits.max_timeout_s": "Longest timeout (s)",
            "limits.steps": "Steps",
            "limits.pages": "Open pages",
            "limits.request_mb": "Request (MB)",
            "limits.result_mb": "Result (MB)",
            "limits.artifacts_mb": "Artifacts (MB)",
            "limits.screenshot_megapixels": "Screenshot (megapixels)",
            "limits.json_depth": "JSON depth",
        },
    }
    collapsed_groups = {
        "Login": "How its identities log in again when a session has lapsed",
        "Queue, time and retries": "How many jobs wait, for how long, and when one is tried again",
        "Objectives and releases": "What a measurement must reach, and how much worse a release may be",
        "In an incident": "What becomes of its jobs, and who ends it",
        "Days kept after a job's end": "When results and inputs are deleted",
        "Limits of one job": "The most that a job may ask for and produce",
    }
    extra_help = {
        "isolation": "`context` shares a browser between jobs, `instance` gives each its own, and `host` needs hosts "
        "of the class's own. `warm` also reuses a context for the same submitter's jobs.",
        "objectives.success_rate": "The share of its jobs that should succeed. 0.99 is 99%.",
        "objectives.p95_s": "The time within which 95% of its jobs should end.",
        **dict.fromkeys(_TOLERANCES, "A release that is worse by more is blocked. 0.1 is 10%."),
    }
    list_display = ["name", "mode", "owner", "isolation", "profile", "routes", "weight", "queue_bounds"]
    list_filter = [name_filter("isolation", IsolationPolicy), name_filter("owner", User)]
    empty_message = "A class is a kind of work, with an owner and its own rules. An admin can add one."
    watches = "class profile incident response"
    detail_watches = f"{watches} measurement limit_request host canary release {signal_sections.WATCHES}"

    def get_rows(self) -> QuerySet[WorkloadClass]:
        levels = Restraint.objects.filter(workload_class=OuterRef("pk")).values("level")
        rows: QuerySet[WorkloadClass] = super().get_rows().annotate(restraint_levels=ArraySubquery(levels))
        return rows

    def mode(self, workload_class: ClassRow) -> str:
        return signal_sections.mode_labels(Mode(workload_class.mode), workload_class.restraint_levels)

    def routes(self, workload_class: WorkloadClass) -> str:
        return cells.links(class_route.route for class_route in workload_class.class_routes.all())

    def queue_bounds(self, workload_class: WorkloadClass) -> str:
        return f"{workload_class.queue_max_jobs} jobs, {cells.duration(workload_class.queue_max_age_s)}"

    def get_sections(self, user: User, workload_class: ClassRow) -> Iterator[Section]:
        yield from operator_controls.mode_banners(workload_class)
        yield from signal_sections.incident_banners(workload_class)
        yield from signal_sections.alert_banners(workload_class)
        first, *rest = super().get_sections(user, workload_class)
        assert isinstance(first, Facts)
        yield Facts(first.title, {"Mode": self.mode(workload_class), **first.values})
        yield from signal_sections.class_sections(workload_class)
        yield release_admin.class_releases_table(workload_class)
        yield from self._get_capacity_sections(workload_class)
        yield from rest

    def _get_capacity_sections(self, workload_class: WorkloadClass) -> Iterator[Section]:
        requests = get_admin(LimitRequest)
        in_use = get_admin(Limit).get_rows().filter(limit_admin.IN_USE, workload_class=workload_class)
        related = (f"request__measurement__{relation}" for relation in gate.STALENESS_RELATIONS)
        in_force = list(in_use.select_related(*related).order_by("id"))
        for limit in in_force:
            yield from limit_admin.refresh_staleness(limit)
        table = host_limits.class_limits_table(workload_class, in_force)
        if in_force:
            table.buttons = [Button("All its limits", cells.filtered_url(Limit, {"class": workload_class}))]
        yield table
        waiting = requests.get_rows().filter(measurement__workload_class=workload_class, state=RequestState.PENDING)
        if rows := waiting.order_by("id"):
            yield requests.build_table("Requests that wait", rows, without=["for_class", "decided"])
        own, without = Q(workload_class=workload_class), ["workload_class"]
        empty = "It has not been measured. Its owner or an operator can measure it."
        table = related_table(Measurement, "Latest measurements", own, _MAX_MEASUREMENTS, empty=empty, without=without)
        if len(table.rows) == _MAX_MEASUREMENTS:
            table.buttons = [Button("All its measurements", cells.filtered_url(Measurement, {"class": workload_class}))]
        yield table

    def get_related_sections(self, user: User, workload_class: WorkloadClass) -> Iterator[Section]:
        yield approval_matrix.build_matrix(user, workload_class, "Profile approvals", cells.object_url(workload_class))

    def get_history(self, workload_class: WorkloadClass) -> Section:
        return event_admin.events_table("History", audit.get_class_history(workload_class), workload_class.name)

    def get_buttons(self, user: User, workload_class: WorkloadClass) -> Iterator[Button]:
        yield Button("Its jobs", cells.filtered_url(Job, {"class": workload_class}))
        if permissions.can_run_trials(user, workload_class):
            yield Button("Measure", cells.object_url(workload_class, "measure"))
        if limit_services.can_request(user, workload_class):
            yield Button("Lower the limit", cells.object_url(workload_class, "lower"))
        if permissions.can_operate(user) and not self.kind.can_change(user, workload_class):
            verb = "Change the" if workload_class.function else "Register a"
            yield Button(f"{verb} function", cells.object_url(workload_class, "function"))
        yield from operator_controls.get_buttons(user, workload_class)
        yield from signal_sections.incident_buttons(user, workload_class)
        yield from super().get_buttons(user, workload_class)

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            *super().get_extra_urls(),
            *operator_controls.get_urls(self),
            self.path("<pk>/measure/", "measure", measurement_admin.measure_view),
            self.path("<pk>/lower/", "lower", limit_admin.lower_limit_view),
            self.path("<pk>/keep-boundary/", "keep_boundary", readiness.keep_boundary_view, POST_ONLY),
            self.path("<pk>/function/", "function", self.register_function),
        ]

    def register_function(self, request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
        """Set the class's Python function. An operator may change this one field of any class."""
        user = get_user(request)
        permissions.require(permissions.can_operate(user), "Only an operator or an admin registers Python.")

        def save(form: FunctionForm) -> HttpResponse:
            function, reason = form.cleaned_data["function"] or None, form.cleaned_data["reason"]
            self.kind.update(user, workload_class, {"function": function}, reason=reason)
            return redirect_to(request, workload_class, f"The class {workload_class} runs {function or 'no function'}.")

        text = (
            "It runs in each host's worker, with the worker's rights. The class's jobs then send only params. "
            "Queued jobs of the other kind fail, and the owner must see to the representative job again."
        )
        notice, crumbs = Banner("A function is trusted code", text, Colour.WARNING), self.crumbs(workload_class)
        form = FunctionForm(request, initial={"function": workload_class.function})
        return handle_form(request, form, save, title="Python function", button="Save", crumbs=crumbs, notice=notice)


class IsolationPolicyAdmin(EntryAdmin):
    kind = ENTRY_KINDS["isolation_policies"]
    entry_form = IsolationPolicyForm
    layout = {
        "Isolation policy": {"boundary": "Boundary", "pool": "Pool", "require_sandbox": "Require the sandbox"},
        REUSE_TITLE: {"reuse": "Reuse contexts"},
    }
    list_display = ["name", "boundary", "shares_browsers_with", "contexts", "require_sandbox", "classes"]
    empty_message = "An isolation policy says what a class's jobs may share. An admin can add one."
    watches = "isolation_policy class"

    def get_rows(self) -> QuerySet[IsolationPolicy]:
        return super().get_rows().prefetch_related("classes")

    def shares_browsers_with(self, policy: IsolationPolicy) -> str:
        return f"the pool {policy.shared_pool}" if policy.shared_pool else "no other job"

    def contexts(self, policy: IsolationPolicy) -> str:
        limits = policy.reuse_limits
        return f"warm, for up to {pluralize(limits.max_jobs, 'job')}" if limits else "fresh for each job"

    def get_sections(self, user: User, policy: IsolationPolicy) -> Iterator[Section]:
        first, _, *rest = super().get_sections(user, policy)
        assert isinstance(first, Facts)
        yield Facts(first.title, {**first.values, "Pool": policy.shared_pool or "None: each job has its own browser"})
        limits = {label: policy.reuse[name] for name, label in REUSE_LIMIT_LABELS.items()} if policy.reuse else {}
        yield Facts(REUSE_TITLE, {"Reuse contexts": cells.plain(bool(policy.reuse)), **limits})
        yield from rest

    def classes(self, policy: IsolationPolicy) -> str:
        return cells.wrapped(cells.links(policy.classes.all()))

    def get_related_sections(self, user: User, policy: IsolationPolicy) -> Iterator[Section]:
        empty = "No class has this policy. An admin can choose it on a class's page."
        yield related_table(WorkloadClass, "Classes", Q(isolation=policy), empty=empty, without=["isolation"])

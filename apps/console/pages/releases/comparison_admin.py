"""Comparison pages, and the forms that cancel a comparison and accept its regression."""

from collections.abc import Iterator

from django import forms
from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.text import capfirst

from apps.capacity.reports.sections import describe_limit
from apps.console.components import cells
from apps.console.components.changelist import state_filter
from apps.console.components.forms import ConsoleForm
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import READ_METHODS, handle_action
from apps.console.pages.releases import comparison_outputs
from apps.console.pages.releases.gate_steps import lazy_empty_message
from apps.console.pages.releases.rollout_base import FILTERS, STALE_EVIDENCE_EVENTS, RolloutAdmin, get_place
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import interval_chart, verdicts
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.comparison.interval_chart import format_number
from apps.rollouts.evidence import Findings
from apps.rollouts.models import Acceptance, Comparison, ComparisonState
from apps.rollouts.promotion import gate
from apps.rollouts.promotion import services as promotion_services

_VERDICTS = (ComparisonState.PASS, ComparisonState.BLOCKED)
_NEEDS_LIMIT_NOTE = "Its class's owner can accept it, once a limit is approved on the candidate's own measurement."


class AcceptForm(ConsoleForm):
    reason = forms.CharField(help_text="Why the regression is worth it. Anyone with a role can read this.")


def _measure_label(measure: str) -> str:
    return measure if measure == "p95" else capfirst(measure)


def _figures_table(findings: Findings, *, has_ended: bool) -> Table:
    rows = []
    for figure in findings.figures:
        verdict = ComparisonState(figure.verdict)
        values = [
            cells.with_note(_measure_label(figure.name), f"({figure.unit})"),
            format_number(figure.baseline),
            format_number(figure.candidate),
            interval_chart.format_change(figure.worse_by),
            interval_chart.format_interval(figure.low, figure.high),
            format_number(figure.tolerated),
            interval_chart.render_interval(figure),
            cells.state(verdict) if has_ended or verdict in _VERDICTS else cells.label("Not clear yet"),
        ]
        rows.append(Row(figure.name, values))
    headings = ["Figure", "Baseline", "Candidate", "Change", "Interval", "Tolerated", "Against the tolerance", ""]
    empty = "It ended before it had figures." if has_ended else "The figures appear after the first few rounds."
    footer = (
        "The solid line is no change, and worse is to its right. "
        "A figure passes when its whole interval is short of the shaded part, and blocks when it is all inside."
    )
    return Table("Figures", headings, rows, empty, footer=footer if rows else "")


def build_summary_table(comparison: Comparison, *, is_folded: bool) -> Table:
    """Return a comparison's results for its release's page. The table is collapsed if the comparison passed."""
    findings, state = comparison.findings, ComparisonState(comparison.state)
    table = _figures_table(findings, has_ended=comparison.has_ended)
    if findings.output is not None:
        aspects = ", ".join(dict.fromkeys(difference.aspect for difference in findings.output if difference.differs))
        verdict = comparison_outputs.verdict_label(differs=bool(aspects))
        link = cells.link(comparison, f"See the {aspects} side by side") if aspects else cells.NOTHING
        blanks = [cells.NOTHING] * (len(table.headings) - 3)
        table.rows = [*table.rows, Row("output", ["Output", *blanks, link, verdict])]
    table.title = f"{comparison}, of {get_place(comparison)}: {state.label.lower()}"
    table.is_folded = is_folded or state == ComparisonState.PASS
    return table


def _rounds_table(findings: Findings, *, has_ended: bool) -> Table:
    rows = []
    for number, block in enumerate(findings.blocks, 1):
        values = (format_number(metric.read(block)) for metric in verdicts.METRICS)
        rows.append(Row(number, [number, capfirst(block.side), block.step.completed, *values]))
    metrics = (f"{_measure_label(metric.name)} ({metric.unit})" for metric in verdicts.METRICS)
    headings = ["Round", "Side", "Jobs", *metrics]
    return Table("Rounds of runs", headings, rows[::-1], "No round has finished.", is_folded=has_ended)


def _get_acceptance(comparison: Comparison) -> Acceptance | None:
    return getattr(comparison, "acceptance", None)


class ComparisonAdmin(RolloutAdmin):
    list_display = ["number", "state", "place", "change", "host", "started"]
    list_filter = [state_filter(ComparisonState), *FILTERS]
    empty_message = lazy_empty_message("A comparison runs a candidate against the active release.")
    watches = "comparison class"
    detail_watches = "comparison:{pk} limit_request " + STALE_EVIDENCE_EVENTS
    deferred_fields = ["document"]

    def get_rows(self) -> QuerySet[Comparison]:
        return super().get_rows().select_related("host", "acceptance")

    def state(self, comparison: Comparison) -> str:
        note = "accepted" if _get_acceptance(comparison) else ""
        return cells.with_note(cells.state(ComparisonState(comparison.state)), note)

    def get_sections(self, user: User, comparison: Comparison) -> Iterator[Section]:
        findings = comparison.findings
        yield from self._banners(comparison)
        load = f"{findings.concurrency} jobs at once, {findings.per_group} per group"
        to_come = f"Not yet. It samples for up to {comparison_services.get_timeout_s(comparison) // 60} minutes."
        facts = {
            "Class": self.place(comparison),
            "Baseline → release": self.change(comparison),
            "Host": cells.links(dict.fromkeys([comparison.baseline_host, comparison.host])),
            "Host shape": comparison.shape,
            "OS image": cells.plain(comparison.os_image),
            "Load": load if findings.concurrency else cells.NOTHING,
            "Started": self.started(comparison),
            "Ended": cells.timestamp(comparison.finished_at) if comparison.has_ended else to_come,
        }
        yield Facts("Comparison", facts)
        figures = _figures_table(findings, has_ended=comparison.has_ended)
        outputs = comparison_outputs.get_sections(user, comparison, findings.output)
        output_differs = any(difference.differs for difference in findings.output or ())
        yield from (*outputs, figures) if output_differs else (figures, *outputs)
        yield _rounds_table(findings, has_ended=comparison.has_ended)

    def _banners(self, comparison: Comparison) -> Iterator[Banner]:
        state, accepted = ComparisonState(comparison.state), _get_acceptance(comparison)
        notes = {
            ComparisonState.INCONCLUSIVE: "It is no pass.",
            ComparisonState.BLOCKED: "" if accepted else _NEEDS_LIMIT_NOTE,
        }
        yield Banner(str(state.label), comparison.progress, state.colour, notes.get(state, ""))
        if accepted:
            limit = cells.spaced("With", cells.link(accepted.limit, describe_limit(accepted.limit)))
            yield Banner(f"{accepted.owner} accepted this regression", accepted.reason, Colour.WARNING, limit)
        if state in _VERDICTS and (changes := gate.get_stale_reasons(comparison)):
            yield Banner("This evidence is stale", "\n".join(changes), Colour.WARNING, "The gate does not count it.")

    def get_buttons(self, user: User, comparison: Comparison) -> Iterator[Button]:
        if not comparison.has_ended and rollout_permissions.can_cancel(user, comparison):
            yield Button("Cancel comparison", cells.object_url(comparison, "cancel"), style="danger")
        is_open = comparison.state == ComparisonState.BLOCKED and not _get_acceptance(comparison)
        is_owner = is_open and user == comparison.workload_class.owner
        if is_owner and gate.get_candidate_limit(comparison) and not gate.get_stale_reasons(comparison):
            yield Button("Accept the regression", cells.object_url(comparison, "accept"), style="danger")
        style = "primary" if comparison.has_ended else ""
        yield Button("The release's next step", cells.object_url(comparison.release), style=style)

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("<pk>/cancel/", "cancel", self.cancel),
            self.path("<pk>/accept/", "accept", self.accept),
            self.path("<pk>/files/<int:number>/", "file", comparison_outputs.download_view, READ_METHODS),
        ]

    def cancel(self, request: HttpRequest, comparison: Comparison) -> HttpResponse:
        rollout_permissions.require_can_cancel(get_user(request), comparison)
        text = f"It ends with no verdict for {get_place(comparison)}, and gives up the host {comparison.host}."
        notice = Banner("Cancel this comparison?", text, Colour.WARNING)
        page = {"title": "Cancel", "button": "Cancel comparison", "notice": notice}
        return handle_action(request, comparison, ConsoleForm(request), comparison_services.cancel, **page)

    def accept(self, request: HttpRequest, comparison: Comparison) -> HttpResponse:
        rollout_permissions.require_can_accept(get_user(request), comparison.workload_class)
        limit = gate.get_candidate_limit(comparison)
        effect = limit and f"It will no longer hold “{comparison.release}” back, at {describe_limit(limit)}."
        text = f"{comparison.progress}\n{effect or _NEEDS_LIMIT_NOTE}"
        note = "Your name and your reason stay in the record. No job moves yet."
        notice = Banner(f"Accept this regression for {get_place(comparison)}?", text, Colour.WARNING, note)
        done = {"success_message": "The regression is accepted.", "success_url": cells.object_url(comparison.release)}
        form, accept = AcceptForm(request), promotion_services.accept_regression
        return handle_action(request, comparison, form, accept, title="Accept", notice=notice, **done)

"""Release pages, which guide a user through the gate, and the sections about releases on other pages."""

from collections.abc import Iterable, Iterator, Sequence

from django.contrib.auth.models import User
from django.db.models import Model, Q, Subquery
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.changelist import state_filter
from apps.console.pages.base_admin import ConsoleAdmin, get_admin, related_table
from apps.console.pages.event_admin import history_table
from apps.console.pages.releases import comparison_admin, release_forms
from apps.console.pages.releases.gate_steps import ADD_CANDIDATE_HELP, GateSteps, StepAction
from apps.console.pages.releases.rollout_base import STALE_EVIDENCE_EVENTS, form_url, place_links
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.fleet import hosts, limits_in_force
from apps.fleet.models import Host, HostState
from apps.policies import permissions
from apps.policies.models import Release, ReleaseState, WorkloadClass
from apps.rollouts import gate_schemas
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts import schemas as rollout_schemas
from apps.rollouts.models import Canary, Comparison, Promotion
from apps.rollouts.promotion import canaries, gate
from apps.rollouts.releases import active_release, candidates
from apps.rollouts.releases.active_release import ClassRegion

_MAX_ROWS = 5
_DIGEST_CHARS = 12
_NOT_DUE = cells.note("None. To take it up, unfold its gate below.")
_BULK_ACTIONS = {
    "compare": "Compare all",
    "profiles": "Approve all profiles",
    "canary": "Start all canaries",
    "promote": "Promote all",
    "rollback": "Roll back all",
}
_ROLLOUT_MESSAGES = {
    ReleaseState.CANDIDATE: ("is waiting", "Upgrades are mostly security fixes. No class runs on it yet."),
    ReleaseState.CANARY: ("is being rolled out", "It runs as a canary, and no class has been promoted to it."),
    ReleaseState.ACTIVE: ("is being rolled out", "Some classes run on it, and others do not yet."),
}


def _add_command(release: Release) -> str:
    return cells.code(gate_schemas.build_add_command(release.name, release.options))


def _rollout_banner(release: Release) -> Banner:
    next_step = cells.link(release, "See its next step.")
    if blocking := gate.get_blocking_comparisons(release):
        classes = ", ".join(dict.fromkeys(comparison.workload_class.name for comparison in blocking))
        text = cells.concat(cells.links(blocking), " found a regression. ", next_step)
        return Banner(f"Release “{release}” is blocked for {classes}", text, Colour.WARNING)
    what, text = _ROLLOUT_MESSAGES[ReleaseState(release.state)]
    return Banner(f"Release “{release}” {what}", cells.spaced(text, next_step), Colour.INFO)


def rollout_sections() -> Iterator[Section]:
    """Yield the overview's sections about releases, comparisons and canaries in progress."""
    default = Release.objects.filter(is_default=True).values("pk")
    newer = Release.objects.filter(state__in=_ROLLOUT_MESSAGES, pk__gt=Subquery(default))
    for release in newer.order_by("-pk")[:_MAX_ROWS]:
        yield _rollout_banner(release)
    for title, model in (("Comparisons under way", Comparison), ("Running canaries", Canary)):
        # Usually none is running, and just building the list's queryset would cost a tenth of the overview's time.
        if ids := list(model.objects.filter(finished_at=None).values_list("pk", flat=True)):
            rollouts = get_admin(model)
            rows = rollouts.get_rows().filter(pk__in=ids).order_by("id")
            yield rollouts.build_table(title, rows[: rollouts.list_per_page])


def class_releases_table(workload_class: WorkloadClass) -> Table:
    running = canaries.get_running().filter(workload_class=workload_class).select_related("release")
    canary_by_region = {canary.region_id: canary for canary in running}
    rows = []
    for place in active_release.get_class_regions(workload_class):
        canary = canary_by_region.get(place.region.pk)
        links = cells.concat(cells.link(canary), ", of ", cells.link(canary.release)) if canary else cells.NOTHING
        rows.append(Row(place.region.pk, [cells.link(place.region), cells.link(place.get_active_release()), links]))
    return Table("Releases", ["Region", "Active release", "Canary"], rows, "It has no route in any region.")


def missing_release_banners(host: Host) -> Iterator[Banner]:
    if host.state != HostState.STANDBY:
        return
    in_force, classes = limits_in_force.load(host.region_id), hosts.get_eligible_classes(host)
    active = Release.objects.filter(pk__in=[in_force.get_active_release_id(row.pk) for row in classes])
    for release in active.exclude(hosts=host).order_by("pk"):
        class_links = cells.links(row for row in classes if in_force.get_active_release_id(row.pk) == release.pk)
        text = cells.concat(cells.link(release), " is active for ", class_links, ". To add it, run ")
        text = cells.concat(text, _add_command(release), " on its machine.")
        note = "It is not ready, so a rolling deploy halts. It can still run trials and canaries of what it holds."
        yield Banner(f"It is standby: it lacks the release “{release}”", text, Colour.WARNING, note)


class _ReleaseProgress:
    """Each class's progress through a release's gate, with the actions that one user may take."""

    def __init__(self, user: User, release: Release) -> None:
        self._user, self._release = user, release
        self._rows: list[Row] = []
        self._gates: list[tuple[GateSteps, bool]] = []
        """Each gate, and whether its class is waiting for this release or has a canary of it."""
        self._allowed_urls: set[str] = set()
        waiting = candidates.get_pending_class_regions(release)
        self._places = active_release.get_class_regions()
        states = rollout_schemas.get_release_states([release], self._places)[release]
        for place, class_state in zip(self._places, states, strict=True):
            if (active := place.get_active_release()) == release:
                self._add_row(place, ReleaseState.ACTIVE, cells.NOTHING, self._rollback_cell(place))
                continue
            is_due = place in waiting or class_state.state == ReleaseState.CANARY
            steps = GateSteps(user, gate.build_checklist(place, release, active))
            next_step = steps.next_step_summary() if is_due else _NOT_DUE
            self._add_row(place, class_state.state, steps.gate_summary(), next_step)
            self._gates.append((steps, is_due))
            if is_due:
                actions = (action for step in steps.steps for action in step.actions)
                self._allowed_urls.update(action.url for action in actions if action.is_allowed)

    def _add_row(self, place: ClassRegion, state: ReleaseState, gate_summary: str, next_step: str) -> None:
        self._rows.append(Row(str(place), [place_links(place), cells.state(state), gate_summary, next_step]))

    def _rollback_cell(self, place: ClassRegion) -> str:
        if not (promotion := place.get_undoable_promotion()):
            return cells.NOTHING
        done = cells.with_note("Done.", cells.link(promotion))
        if not rollout_permissions.can_undo(self._user, place.workload_class):
            return done
        rollback = StepAction(f"Roll back to {promotion.baseline}", form_url(self._release, "rollback", place))
        self._allowed_urls.add(rollback.url)
        return cells.spaced(done, rollback.render())

    def get_sections(self) -> Iterator[Section]:
        buttons = [
            Button(text, cells.object_url(self._release, view))
            for view, text in _BULK_ACTIONS.items()
            if len(self._places) > 1
            and any(form_url(self._release, view, place) in self._allowed_urls for place in self._places)
        ]
        headings = ["Class", "Stands as", "Gate", "Next step"]
        yield Table("Classes", headings, self._rows, "No class has a route.", buttons)
        compared = Comparison.objects.select_related("workload_class", "region")
        cited = compared.in_bulk([pk for steps, is_due in self._gates if is_due for pk in steps.get_comparison_ids()])
        most_urgent_first = sorted(self._gates, key=lambda pair: (not pair[1], not pair[0].is_blocked))
        for index, (steps, is_due) in enumerate(most_urgent_first):
            yield steps.build_table(is_folded=index > 0 or not is_due)
            for pk in steps.get_comparison_ids() if is_due else ():
                yield comparison_admin.build_summary_table(cited[pk], is_folded=index > 0)


class ReleaseAdmin(ConsoleAdmin):
    list_display = ["name", "state", "version", "os_image", "created_at"]
    list_filter = [state_filter(ReleaseState)]
    search_fields = ["name", "version"]
    search_help_text = "Name or version"
    empty_message = "The first host to join records its browser as the active release."
    watches = "release class"
    detail_watches = f"comparison canary measurement limit_request {STALE_EVIDENCE_EVENTS}"

    def state(self, release: Release) -> str:
        return cells.with_note(cells.state(ReleaseState(release.state)), "the default" if release.is_default else "")

    def build_table(self, title: str, rows: Iterable[Model], *, empty: str = "", without: Sequence[str] = ()) -> Table:
        table = super().build_table(title, rows, empty=empty, without=without)
        table.footer = ADD_CANDIDATE_HELP if table.rows else ""
        return table

    def get_sections(self, user: User, release: Release) -> Iterator[Section]:
        facts = {
            "State": cells.state(ReleaseState(release.state)),
            "Version": release.version,
            "Launch options": cells.code(" ".join(release.options)),
            "Default for a new class": cells.plain(release.is_default),
            "OS image": release.os_image,
            "First seen": cells.timestamp(release.created_at),
            "Hosts that hold it": cells.links(release.hosts.order_by("name")),
            "Digest": cells.code(release.digest[:_DIGEST_CHARS]),
        }
        how_to_add = cells.spaced("To add it to a host, run this on its machine:", _add_command(release))
        yield Facts("Release", facts, footer=cells.anchor_target("hosts", how_to_add))
        yield from _ReleaseProgress(user, release).get_sections()
        for model in (Comparison, Canary, Promotion):
            table = related_table(model, f"Latest {model._meta.verbose_name_plural}", Q(release=release), _MAX_ROWS)
            if table.rows:
                table.buttons = [Button("See all", cells.filtered_url(model, {"release": release}))]
                yield table
        yield history_table("release", release.name)

    def get_buttons(self, user: User, release: Release) -> Iterator[Button]:
        if release.state == ReleaseState.CANDIDATE and permissions.is_admin(user):
            yield Button("Discard", cells.object_url(release, "discard"), style="danger")

    def get_extra_urls(self) -> list[URLPattern]:
        views = {
            "compare": release_forms.compare_view,
            "profiles": release_forms.approve_profiles_view,
            "canary": release_forms.canary_view,
            "evidence": release_forms.evidence_canary_view,
            "promote": release_forms.promote_view,
            "rollback": release_forms.rollback_view,
            "discard": release_forms.discard_view,
        }
        return [self.path(f"<pk>/{name}/", name, view) for name, view in views.items()]

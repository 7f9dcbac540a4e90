"""Promotion pages: the record of each change of a class's active release."""

from collections.abc import Iterator

from django.contrib.auth.models import User
from django.db.models import Q

from apps.capacity.reports.sections import describe_limit_json
from apps.console.components import cells
from apps.console.components.changelist import condition_filter
from apps.console.pages.releases.gate_steps import STEP_LABELS, lazy_empty_message, with_evidence_links
from apps.console.pages.releases.rollout_base import FILTERS, RolloutAdmin, describe_threshold, form_url, get_place
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.fleet.models import Limit
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.models import Promotion


def _evidence_table(promotion: Promotion) -> Table:
    items = sorted(promotion.evidence, key=lambda item: list(STEP_LABELS).index(item["need"]))
    rows = []
    for index, item in enumerate(items):
        message = cells.wrapped(with_evidence_links(item["message"], item["rests_on"]))
        rows.append(Row(index, [STEP_LABELS[item["need"]], message, item["shape"]]))
    return Table("Evidence, as it was", ["Step", "", "Host shape"], rows, "A rollback needs none.")


def _limits_table(promotion: Promotion) -> Table:
    rows = []
    for limit in promotion.limits:
        link = cells.anchor(cells.url(Limit, "change", limit["id"]), describe_limit_json(limit))
        rows.append(Row(limit["id"], [link, limit["shape"] or "any"]))
    empty = "None was approved, so each host's provisional one applied."
    return Table("Limits that came into force", ["Limit", "Host shape"], rows, empty)


class PromotionAdmin(RolloutAdmin):
    list_display = ["number", "kind", "place", "change", "reviewer"]
    list_filter = [
        condition_filter("kind", {"promotion": Q(undoes=None), "rollback": Q(undoes__isnull=False)}),
        *FILTERS,
    ]
    empty_message = lazy_empty_message("No class has changed its release yet.")
    watches = "class"

    def kind(self, promotion: Promotion) -> str:
        if promotion.undoes_id:
            return cells.label("Rollback", Colour.DANGER)
        return cells.label("Promotion", Colour.SUCCESS)

    def reviewer(self, promotion: Promotion) -> str:
        return self.started(promotion)

    def get_sections(self, user: User, promotion: Promotion) -> Iterator[Section]:
        if undone := Promotion.objects.filter(undoes=promotion).first():
            yield Banner("It has been rolled back", cells.link(undone, "See the rollback."), Colour.WARNING)
        facts = {
            "Kind": self.kind(promotion),
            "Class": self.place(promotion),
            "Baseline → release": self.change(promotion),
            "Reviewer": self.reviewer(promotion),
            "Reason": cells.plain(promotion.reason),
        }
        if promotion.undoes:
            facts["Undoes"] = cells.link(promotion.undoes)
        else:
            facts["Rollback threshold"] = describe_threshold(promotion.threshold)
        yield Facts("Promotion", facts)
        yield _evidence_table(promotion)
        yield _limits_table(promotion)

    def get_buttons(self, user: User, promotion: Promotion) -> Iterator[Button]:
        place = get_place(promotion)
        if place.get_undoable_promotion() == promotion and rollout_permissions.can_undo(user, promotion.workload_class):
            yield Button("Roll back", form_url(promotion.release, "rollback", place), style="danger")

"""Evidence as sections of a page."""

from collections.abc import Iterable, Iterator, Sequence

from apps.capacity import conditions
from apps.capacity.reports import sections as measurement_sections
from apps.console.components.sections import Banner, Charts, Facts, Row, Section, Table
from apps.core.states import Colour


def sections(found: Iterable[measurement_sections.Exhibit]) -> Iterator[Section]:
    for it in found:
        match it:
            case measurement_sections.Figures():
                yield Facts(it.title, dict(it.values), it.note)
            case measurement_sections.Grid():
                rows = [Row(number, list(row.values())) for number, row in enumerate(it.rows)]
                yield Table(it.title, list(it.rows[0]), rows, footer=it.note, is_folded=it.is_folded)
            case measurement_sections.Remarks():
                yield Banner(it.title, "\n".join(it.lines))
            case measurement_sections.Drawing():
                yield Charts(it.title, it.charts)


def build_stale_banner(changes: Sequence[conditions.ConditionChange], title: str, note: str = "") -> Iterator[Banner]:
    if changes:
        text = "\n".join(it.message for it in changes)
        yield Banner(title, text, Colour.WARNING, f"{note} Stale evidence supports no new approval.".strip())

"""Evidence as sections of a page."""

from collections.abc import Iterable, Iterator, Sequence

from apps.capacity import conditions, exhibits
from apps.console.sections import Banner, Charts, Facts, Row, Section, Table
from apps.core.states import Colour


def sections(found: Iterable[exhibits.Exhibit]) -> Iterator[Section]:
    for it in found:
        match it:
            case exhibits.Figures():
                yield Facts(it.title, dict(it.values), it.note)
            case exhibits.Grid():
                rows = [Row(number, list(row.values())) for number, row in enumerate(it.rows)]
                yield Table(it.title, list(it.rows[0]), rows, footer=it.note, is_folded=it.is_folded)
            case exhibits.Remarks():
                yield Banner(it.title, "\n".join(it.lines))
            case exhibits.Drawing():
                yield Charts(it.title, it.charts)


def build_stale_banner(changes: Sequence[conditions.ConditionChange], title: str, note: str = "") -> Iterator[Banner]:
    if changes:
        text = "\n".join(it.message for it in changes)
        yield Banner(title, text, Colour.WARNING, f"{note} Stale evidence supports no new approval.".strip())

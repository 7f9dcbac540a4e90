"""An incident as a Markdown document."""

import re
from collections.abc import Iterable, Iterator, Sequence

from apps.incidents import services
from apps.incidents.models import Incident
from apps.incidents.response import timeline
from apps.incidents.response import transitions as incident_transitions

_COMMAND = re.compile(r"(`loadline [\w .-]+`)")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def _escape(words: object) -> str:
    """People's words stay words: no markup, link, HTML or end of a cell. Commands stay code."""
    parts = _COMMAND.split(" ".join(str(words).split()))
    parts[::2] = [_MARKUP.sub(r"\\\g<0>", it) for it in parts[::2]]
    return "".join(parts)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|" + "---|" * len(headings)
    for row in rows:
        yield f"| {' | '.join(map(_escape, row))} |"
    yield ""


def render_incident(incident: Incident) -> str:
    lines = [f"# {incident}: {_escape(incident.title)}", "", f"**Summary.** {_escape(incident.summary)}", ""]
    lines += _table(["", ""], timeline.get_facts(incident).items())
    if next_step := incident_transitions.describe_next_step(incident):
        lines += [f"**Next.** {_escape(next_step)}", ""]
    if checks := services.get_recovery_checklist(incident):
        lines += ["## Recovery", "", *(f"- [{'x' if it.is_met else ' '}] {_escape(it.detail)}" for it in checks), ""]
    entries = [
        [f"{it.at:%Y-%m-%d %H:%M:%S}", it.part, it.actor, it.text, timeline.format_figures(it.figures)]
        for it in timeline.build_timeline(incident)
    ]
    lines += ["## Timeline", "", *_table(["UTC", "part", "who", "what", "figures"], entries)]
    if runs := [[*it[:3], timeline.format_figures(it.figures)] for it in timeline.get_before_after_runs(incident)]:
        lines += ["## Before and after", "", *_table(["class", "when", "what", "figures"], runs)]
    return "\n".join(lines)

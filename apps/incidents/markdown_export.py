"""Export an incident as a Markdown document."""

import re
from collections.abc import Iterable, Iterator, Sequence

from apps.incidents import services
from apps.incidents.models import Incident
from apps.incidents.response import timeline
from apps.incidents.response import transitions as incident_transitions

_COMMAND = re.compile(r"(`loadline [\w .-]+`)")
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


def _escape(words: object) -> str:
    """Escape Markdown, HTML, autolinks and cell separators. Only `loadline` commands stay formatted as code."""
    parts = _COMMAND.split(" ".join(str(words).split()))
    parts[::2] = [_MARKUP.sub(r"\\\g<0>", part) for part in parts[::2]]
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
        lines += [
            "## Recovery",
            "",
            *(f"- [{'x' if check.is_met else ' '}] {_escape(check.detail)}" for check in checks),
            "",
        ]
    entries = [
        [f"{entry.at:%Y-%m-%d %H:%M:%S}", entry.part, entry.actor, entry.text, timeline.format_figures(entry.figures)]
        for entry in timeline.build_timeline(incident)
    ]
    lines += ["## Timeline", "", *_table(["UTC", "part", "who", "what", "figures"], entries)]
    if runs := [[*run[:3], timeline.format_figures(run.figures)] for run in timeline.get_before_after_runs(incident)]:
        lines += ["## Before and after", "", *_table(["class", "when", "what", "figures"], runs)]
    return "\n".join(lines)

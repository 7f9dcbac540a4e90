"""The outputs of a comparison's jobs, side by side. Files and their names are shown only to the owner and admins."""

import json
from collections import defaultdict
from collections.abc import Iterator

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponseBase

from apps.console.components import cells
from apps.console.components.rendering import get_user
from apps.console.components.sections import File, Pane, SideBySide
from apps.console.pages.jobs.job_sections import MAX_PREVIEW_BYTES, PREVIEW_IMAGE_TYPES, is_text
from apps.core.errors import NotFound
from apps.core.rendering.sections import Banner, Row, Section, Table
from apps.core.states import Colour
from apps.jobs.artifacts import downloads
from apps.rollouts import permissions as rollout_permissions
from apps.rollouts.comparison import output_samples
from apps.rollouts.evidence import Side
from apps.rollouts.models import Comparison, ComparisonFile
from apps.rollouts.output_diff.samples import Difference

_MAX_ROWS = 100


def get_sections(user: User, comparison: Comparison, differences: list[Difference] | None) -> Iterator[Section]:
    can_see = rollout_permissions.can_view_outputs(user, comparison)
    yield _differences_table(comparison, differences, can_see=can_see)
    if not differences:
        return
    if not can_see:
        yield Banner("The outputs are hidden", "They and their names are for the class's owner and admins.")
        return
    by_name: dict[str, dict[str, ComparisonFile]] = defaultdict(dict)
    for row in output_samples.get_shown_files(user, comparison):
        by_name[row.name][row.side] = row
    if not by_name:
        yield Banner("The outputs are no longer kept", "They go with the class's other artifacts.")
    differing = {difference.name for difference in differences if difference.differs}
    for name, rows in sorted(by_name.items(), key=lambda item: (item[0] not in differing, not item[0])):
        titles = {Side.BASELINE: f"Baseline: {comparison.baseline}", Side.CANDIDATE: f"Candidate: {comparison.release}"}
        panes = [_build_pane(comparison, title, rows.get(side)) for side, title in titles.items()]
        if not name and all(pane.text == "{}" for pane in panes):
            continue
        if marked := rows.get(output_samples.MARKED_SIDE):
            panes.append(_build_pane(comparison, "Where they differ", marked))
        footer = "Fainter marks are on what varies between baseline runs anyway." if marked else ""
        yield SideBySide(name or "Values", panes, footer)


def verdict_label(*, differs: bool) -> str:
    return cells.label("Differs", Colour.DANGER) if differs else cells.label("No fault seen", Colour.SUCCESS)


def _differences_table(comparison: Comparison, differences: list[Difference] | None, *, can_see: bool) -> Table:
    listed = differences or []
    names = list(dict.fromkeys(difference.name for difference in listed))
    rows = []
    for key, difference in enumerate(sorted(listed, key=lambda other: not other.differs)[:_MAX_ROWS]):
        name = difference.name if can_see else f"Output {names.index(difference.name) + 1}"
        result = verdict_label(differs=difference.differs)
        rows.append(Row(key, [name, difference.aspect, result, cells.wrapped(difference.summary)]))
    waiting = "There were too few outputs to compare." if comparison.has_ended else "It is still gathering outputs."
    empty = waiting if differences is None else "The jobs gave nothing to compare."
    footer = f"The first {_MAX_ROWS} of {len(listed)}, with those that differ first." if listed[_MAX_ROWS:] else ""
    return Table("Output", ["Output", "Aspect", "Result", ""], rows, empty, footer=footer)


def _build_pane(comparison: Comparison, title: str, row: ComparisonFile | None) -> Pane:
    if row is None:
        return Pane(title, None, "This job gave no such file.")
    url = cells.object_url(comparison, "file", row.pk)
    file = File(row.download_name, url, row.content_type, row.bytes, row.content_type in PREVIEW_IMAGE_TYPES)
    try:
        return Pane(title, file, _read_preview(row))
    except FileNotFoundError:
        return Pane(title, None, "The file is no longer in storage.")


def _read_preview(row: ComparisonFile) -> str:
    if not is_text(row.content_type):
        return ""
    with output_samples.open_file(row) as stored:
        start = stored.read(MAX_PREVIEW_BYTES)
    if row.bytes > MAX_PREVIEW_BYTES:
        return f"{start.decode(errors='replace')}\n… The rest is in the file."
    return start.decode(errors="replace") if row.name else cells.as_json(json.loads(start))


def download_view(request: HttpRequest, comparison: Comparison, number: int) -> HttpResponseBase:
    if not (row := output_samples.get_shown_files(get_user(request), comparison).filter(pk=number).first()):
        raise NotFound("The comparison has no such file.")
    return downloads.build_response(row.as_artifact())

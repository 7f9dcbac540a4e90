"""Compare every artifact and result value of the candidate's samples with the baseline's."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import IO, Any, TypeVar

from apps.rollouts.output_diff.image_cells import FORMATS
from apps.rollouts.output_diff.images import ComparedImage, ImageComparison, read_images
from apps.rollouts.output_diff.json_values import compare_values
from apps.rollouts.output_diff.pdfs import compare_pdfs, read_pdf
from apps.rollouts.output_diff.samples import Difference, OutputDiff, OutputFile, OutputSample
from apps.rollouts.output_diff.text import MAX_TEXT_LENGTH, compare_words, count_words
from apps.rollouts.output_diff.variation import (
    MIN_DIFFERING_RUNS,
    AspectResult,
    compare_by_count,
    compare_numbers,
    format_range,
)

T = TypeVar("T")
Runs = dict[int, T]
"""Keyed by the sample's index on its side. A sample that lacks the file or value is left out."""

_SIZE_SHARE, _SIZE_BYTES = 0.3, 1024


@dataclass
class _DiffCollector:
    distances: list[float]
    differences: list[Difference] = field(default_factory=list)
    pictures: dict[str, tuple[ImageComparison, Runs[ComparedImage], Runs[ComparedImage]]] = field(default_factory=dict)

    def add(self, name: str, runs: Iterable[int], *findings: AspectResult) -> None:
        for finding in findings:
            self.differences.append(
                Difference(name=name, aspect=finding.aspect, differs=finding.differs, summary=finding.summary)
            )
            for run, distance in zip(runs, finding.distances, strict=False):
                # The pair that is shown must have the reported difference, however small it is.
                self.distances[run] += distance * (1 if finding.differs else 1e-6)


def compare_samples(baseline: Sequence[OutputSample], candidate: Sequence[OutputSample]) -> OutputDiff:
    if min(len(baseline), len(candidate)) < MIN_DIFFERING_RUNS:
        raise ValueError(f"Comparing output needs at least {MIN_DIFFERING_RUNS} samples on each side.")
    collector = _DiffCollector([0.0] * len(candidate))
    stable_names = set(baseline[0].files).intersection(*(one.files for one in baseline))
    files = ([_normalise_file_names(one.files, stable_names) for one in side] for side in (baseline, candidate))
    for name, before, after in _match_by_name(collector, *files):
        _compare_file(collector, name, before, after)
    for name, before, after in _match_by_name(
        collector, [one.values for one in baseline], [one.values for one in candidate]
    ):
        collector.add(name, after, *compare_values(list(before.values()), list(after.values())))
    worst = collector.distances.index(max(collector.distances))

    def distance(run: int) -> float:
        one, other = baseline[run], candidate[worst]
        return sum(one.values.get(name) != value for name, value in other.values.items()) / 1000 + sum(
            pictures.get_distance(before[run], after[worst]) if run in before else 1
            for pictures, before, after in collector.pictures.values()
            if worst in after
        )

    marked = {
        name: pictures.draw_differences(after.get(worst)) for name, (pictures, _, after) in collector.pictures.items()
    }
    return OutputDiff(
        collector.differences, baseline[min(range(len(baseline)), key=distance)], candidate[worst], marked
    )


def _normalise_file_names(files: Mapping[str, OutputFile], stable_names: Set[str]) -> dict[str, OutputFile]:
    """Rename files whose names vary, such as downloads with a timestamp or a random id, to match them by order."""
    numbers = itertools.count(1)
    return {name if name in stable_names else f"download {next(numbers)}": file for name, file in files.items()}


def _match_by_name(
    collector: _DiffCollector, baseline: Sequence[Mapping[str, Any]], candidate: Sequence[Mapping[str, Any]]
) -> Iterable[tuple[str, Runs[Any], Runs[Any]]]:
    """Yield each name that every baseline run has, with its baseline and candidate runs. Record those missing."""
    for name in baseline[0]:
        if all(name in run for run in baseline):
            missing = [name not in run for run in candidate]
            if any(missing):
                collector.add(name, range(len(candidate)), compare_by_count("missing", missing, "Missing"))
            if after := {at: run[name] for at, run in enumerate(candidate) if name in run}:
                yield name, {at: run[name] for at, run in enumerate(baseline)}, after


def read_file(content_type: str, size: int, stream: IO[bytes]) -> OutputFile:
    """Read as much of a stored file as `compare_samples` needs."""
    is_decoded = OutputFile(content_type, b"").media_type in (*FORMATS, "application/pdf")
    data = stream.read() if is_decoded else stream.read(MAX_TEXT_LENGTH)
    return OutputFile(content_type, data, unread_bytes=size - len(data))


def _compare_file(collector: _DiffCollector, name: str, before: Runs[OutputFile], after: Runs[OutputFile]) -> None:
    before, after = (
        {at: replace(one, content_type=one.media_type) for at, one in side.items()} for side in (before, after)
    )
    types = {file.content_type for file in before.values()}
    retyped = [file.content_type not in types for file in after.values()]
    if any(retyped):
        collector.add(name, after, compare_by_count("type", retyped, "Of another type"))
    old, new = ([file.size for file in side.values()] for side in (before, after))
    if types <= FORMATS.keys():
        sizes = f"{format_range(new)} in candidate runs, {format_range(old)} in baseline runs"
        summary = f"Bytes: {sizes}; that is up to the encoder."
        collector.add(name, after, AspectResult("size", False, summary))
        _compare_images(collector, name, before, after)
        return
    collector.add(
        name, after, compare_numbers("size", "Bytes", old, new, _SIZE_SHARE * min(old) + min(_SIZE_BYTES, min(old) / 2))
    )
    if types == {"application/pdf"}:
        pdfs = _parse_distinct_files(read_pdf, before, after)
        old_pdfs, new_pdfs = _keep_readable(collector, name, pdfs, before, after)
        if old_pdfs and new_pdfs:
            collector.add(name, new_pdfs, *compare_pdfs(list(old_pdfs.values()), list(new_pdfs.values())))
    elif all(kind.startswith("text/") or kind.endswith(("json", "xml")) for kind in types):
        words = _parse_distinct_files(
            lambda data: count_words(data[:MAX_TEXT_LENGTH].decode(errors="replace")), before, after
        )
        note = " (only the start of a long text is read)" if max(*old, *new) > MAX_TEXT_LENGTH else ""
        old_words, new_words = ([words[file] for file in side.values()] for side in (before, after))
        collector.add(name, after, compare_words(old_words, new_words, note))


def _compare_images(collector: _DiffCollector, name: str, before: Runs[OutputFile], after: Runs[OutputFile]) -> None:
    reference, read = read_images(list(before.values()), list(after.values()))
    old, new = _keep_readable(collector, name, read, before, after)
    if reference and old and new:
        pictures = ImageComparison(reference, list(old.values()), list(new.values()))
        collector.add(name, new, *pictures.compare())
        collector.pictures[name] = pictures, old, new


def _parse_distinct_files(
    read: Callable[[bytes], T], before: Runs[OutputFile], after: Runs[OutputFile]
) -> dict[OutputFile, T]:
    return {file: read(file.data) for file in {*before.values(), *after.values()}}


def _keep_readable(
    collector: _DiffCollector,
    name: str,
    read: Mapping[OutputFile, T | None],
    before: Runs[OutputFile],
    after: Runs[OutputFile],
) -> tuple[Runs[T], Runs[T]]:
    old, new = ({at: one for at, file in side.items() if (one := read[file]) is not None} for side in (before, after))
    if len(old) < MIN_DIFFERING_RUNS:
        summary = f"Nothing can be told: it is damaged or too large in {len(before) - len(old)} baseline runs."
        collector.add(name, after, AspectResult("unreadable", False, summary))
        return {}, {}
    if len(new) < len(after):
        finding = compare_by_count("unreadable", [at not in new for at in after], "Damaged or too large")
        excused = len(old) < len(before)
        collector.add(
            name,
            after,
            AspectResult(finding.aspect, finding.differs and not excused, finding.summary, finding.distances),
        )
    return old, new

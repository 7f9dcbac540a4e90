"""Compare every artifact and result value of the candidate's samples with the baseline's."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import IO, Any, TypeVar

from apps.rollouts.output_diff import variation
from apps.rollouts.output_diff.image_cells import FORMATS
from apps.rollouts.output_diff.images import ComparedImage, ImageComparison, read_images
from apps.rollouts.output_diff.json_values import compare_values
from apps.rollouts.output_diff.pdfs import compare_pdfs, read_pdf
from apps.rollouts.output_diff.samples import Difference, OutputDiff, OutputFile, OutputSample
from apps.rollouts.output_diff.text import MAX_TEXT_LENGTH, compare_words, count_words
from apps.rollouts.output_diff.variation import MIN_DIFFERING_RUNS, AspectResult, compare_by_count, format_range

T = TypeVar("T")
Runs = dict[int, T]
"""Keyed by the sample's index on its side. A sample that lacks the file or value is left out."""
FileRuns = Runs[OutputFile]

_SIZE_SHARE, _SIZE_BYTES = 0.3, 1024


@dataclass
class _DiffCollector:
    distances: list[float]
    """How different each candidate sample is, summed over all aspects."""
    differences: list[Difference] = field(default_factory=list)
    images: dict[str, tuple[ImageComparison, Runs[ComparedImage], Runs[ComparedImage]]] = field(default_factory=dict)

    def add(self, name: str, runs: Iterable[int], *results: AspectResult) -> None:
        for result in results:
            difference = Difference(name=name, aspect=result.aspect, differs=result.differs, summary=result.summary)
            self.differences.append(difference)
            for run, distance in zip(runs, result.distances, strict=False):
                # The pair that is shown must have the reported difference, however small it is.
                self.distances[run] += distance * (1 if result.differs else 1e-6)


def compare_samples(baseline: Sequence[OutputSample], candidate: Sequence[OutputSample]) -> OutputDiff:
    if min(len(baseline), len(candidate)) < MIN_DIFFERING_RUNS:
        raise ValueError(f"Comparing output needs at least {MIN_DIFFERING_RUNS} samples on each side.")
    collector = _DiffCollector([0.0] * len(candidate))
    stable_names = set(baseline[0].files).intersection(*(sample.files for sample in baseline))
    files = ([_normalise_file_names(sample.files, stable_names) for sample in side] for side in (baseline, candidate))
    for name, before, after in _match_by_name(collector, *files):
        _compare_file(collector, name, before, after)
    values = ([sample.values for sample in side] for side in (baseline, candidate))
    for name, before, after in _match_by_name(collector, *values):
        collector.add(name, after, *compare_values(list(before.values()), list(after.values())))
    worst = collector.distances.index(max(collector.distances))

    def get_distance_to_worst(run: int) -> float:
        changed_values = sum(baseline[run].values.get(name) != value for name, value in candidate[worst].values.items())
        return changed_values / 1000 + sum(
            images.get_distance(before[run], after[worst]) if run in before else 1
            for images, before, after in collector.images.values()
            if worst in after
        )

    nearest = min(range(len(baseline)), key=get_distance_to_worst)
    marked = {name: images.draw_differences(after.get(worst)) for name, (images, _, after) in collector.images.items()}
    return OutputDiff(collector.differences, baseline[nearest], candidate[worst], marked)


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
            if after := {index: run[name] for index, run in enumerate(candidate) if name in run}:
                yield name, {index: run[name] for index, run in enumerate(baseline)}, after


def read_file(content_type: str, size: int, stream: IO[bytes]) -> OutputFile:
    """Read as much of a stored file as `compare_samples` needs."""
    is_decoded = OutputFile(content_type, b"").media_type in (*FORMATS, "application/pdf")
    data = stream.read() if is_decoded else stream.read(MAX_TEXT_LENGTH)
    return OutputFile(content_type, data, unread_bytes=size - len(data))


def _compare_file(collector: _DiffCollector, name: str, before: FileRuns, after: FileRuns) -> None:
    before, after = (
        {run: replace(file, content_type=file.media_type) for run, file in side.items()} for side in (before, after)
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
    tolerated_bytes = _SIZE_SHARE * min(old) + min(_SIZE_BYTES, min(old) / 2)
    collector.add(name, after, variation.compare_numbers("size", "Bytes", old, new, tolerated_bytes))
    distinct_files = {*before.values(), *after.values()}
    if types == {"application/pdf"}:
        pdfs = {file: read_pdf(file.data) for file in distinct_files}
        old_pdfs, new_pdfs = _keep_readable(collector, name, pdfs, before, after)
        if old_pdfs and new_pdfs:
            collector.add(name, new_pdfs, *compare_pdfs(list(old_pdfs.values()), list(new_pdfs.values())))
    elif all(kind.startswith("text/") or kind.endswith(("json", "xml")) for kind in types):
        words = {file: count_words(file.data[:MAX_TEXT_LENGTH].decode(errors="replace")) for file in distinct_files}
        note = " (only the start of a long text is read)" if max(*old, *new) > MAX_TEXT_LENGTH else ""
        old_words, new_words = ([words[file] for file in side.values()] for side in (before, after))
        collector.add(name, after, compare_words(old_words, new_words, note))


def _compare_images(collector: _DiffCollector, name: str, before: FileRuns, after: FileRuns) -> None:
    reference, read = read_images(list(before.values()), list(after.values()))
    old, new = _keep_readable(collector, name, read, before, after)
    if reference and old and new:
        images = ImageComparison(reference, list(old.values()), list(new.values()))
        collector.add(name, new, *images.compare())
        collector.images[name] = images, old, new


def _keep_readable(
    collector: _DiffCollector, name: str, parsed: Mapping[OutputFile, T | None], before: FileRuns, after: FileRuns
) -> tuple[Runs[T], Runs[T]]:
    """Return the parsed content of each side's readable files, and record those that are unreadable."""
    old = {run: content for run, file in before.items() if (content := parsed[file]) is not None}
    new = {run: content for run, file in after.items() if (content := parsed[file]) is not None}
    if len(old) < MIN_DIFFERING_RUNS:
        summary = f"Nothing can be told: it is damaged or too large in {len(before) - len(old)} baseline runs."
        collector.add(name, after, AspectResult("unreadable", False, summary))
        return {}, {}
    if len(new) < len(after):
        result = compare_by_count("unreadable", [run not in new for run in after], "Damaged or too large")
        is_baseline_readable = len(old) == len(before)
        collector.add(name, after, replace(result, differs=result.differs and is_baseline_readable))
    return old, new

"""Compare images, ignoring the cells that vary between baseline runs."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw

from apps.rollouts.output_diff import image_cells, variation
from apps.rollouts.output_diff.image_cells import CELL_SIZE, Cell, Cells, ChangedCells, ReferenceImage, decode
from apps.rollouts.output_diff.samples import OutputFile
from apps.rollouts.output_diff.variation import AspectResult, compare_by_count, find_outliers, format_range

_TOLERATED_CELLS = 2
_MAX_VARYING_SHARE = 0.9
# Baseline runs use lower thresholds, so that a slow fade is masked before it can count against a candidate.
_BASELINE_STRICTNESS = 2


@dataclass(frozen=True)
class ComparedImage:
    size: tuple[int, int]
    changes: ChangedCells


def read_images(
    baseline: Sequence[OutputFile], candidate: Sequence[OutputFile]
) -> tuple[ReferenceImage | None, dict[OutputFile, ComparedImage | None]]:
    """Compare each distinct file with the shortest baseline image. An unreadable file maps to None."""
    reference, frame = None, (0, 0)
    sizes = {file: image_cells.get_image_size(file) for file in (*baseline, *candidate)}
    images: dict[OutputFile, ComparedImage | None] = dict.fromkeys(sizes)
    for file in [*sorted(dict.fromkeys(baseline), key=lambda file: (sizes[file] or frame)[1]), *candidate]:
        if not (size := sizes.pop(file, None)):
            continue
        if reference:
            if image := decode(file, frame):
                strictness = _BASELINE_STRICTNESS if file in baseline else 1
                images[file] = ComparedImage(size, reference.find_changes(image, strictness))
        elif file in baseline and (image := decode(file, size)):
            reference, frame = ReferenceImage(image), size
            images[file] = ComparedImage(size, reference.unchanged)
    return reference, images


class ImageComparison:
    """Compares the baseline's and the candidate's runs of one image."""

    def __init__(
        self, reference: ReferenceImage, baseline: Sequence[ComparedImage], candidate: Sequence[ComparedImage]
    ) -> None:
        self.reference, self.baseline, self.candidate = reference, baseline, candidate
        self._baseline_shifts = any(image.changes.has_shifted for image in baseline)
        self._varying = [image.changes.anywhere for image in baseline]
        self._mask = _build_mask(self._varying)
        self._faults = [_subtract_mask(self._get_changed_cells(image.changes), self._mask) for image in candidate]

    def compare(self) -> list[AspectResult]:
        was_blank = any(image.changes.is_blank for image in self.baseline)
        blank = [image.changes.is_blank and not was_blank for image in self.candidate]
        return [self._compare_dimensions(), compare_by_count("blank", blank, "Turned blank"), self._compare_pixels()]

    def get_distance(self, baseline: ComparedImage, candidate: ComparedImage) -> float:
        return self._get_area_share(baseline.changes.in_place ^ candidate.changes.in_place)

    def draw_differences(self, candidate: ComparedImage | None) -> OutputFile:
        """Return a PNG of the reference image, with the differing cells in red and the masked cells in blue."""
        image = Image.blend(self.reference.image, Image.new("RGB", self.reference.image.size, "white"), 0.5)
        draw = ImageDraw.Draw(image, "RGBA")
        faults = self._faults[self.candidate.index(candidate)] if candidate else frozenset()
        for cells, colour in ((self._mask, (60, 120, 255, 40)), (faults, (230, 0, 40, 150))):
            for x, y in cells:
                draw.rectangle((x * CELL_SIZE, y * CELL_SIZE, (x + 1) * CELL_SIZE - 1, (y + 1) * CELL_SIZE - 1), colour)
        image.save(data := io.BytesIO(), "png", compress_level=3)
        return OutputFile("image/png", data.getvalue())

    def _get_changed_cells(self, changes: ChangedCells) -> Cells:
        if self._baseline_shifts:
            return changes.anywhere
        if changes.has_shifted and not all(image.changes.has_shifted for image in self.candidate):
            # Varying text may wrap in only these runs, and push down what follows it.
            top = min(y for _, y in changes.in_place - changes.anywhere)
            if any(-1 <= top - y <= 2 for _, y in self._mask):
                return changes.anywhere
        return changes.in_place

    def _get_area_share(self, cells: Cells) -> float:
        columns, rows = self.reference.columns, self.reference.rows
        return sum(0 <= x < columns and 0 <= y < rows for x, y in cells) / (columns * rows)

    def _compare_dimensions(self) -> AspectResult:
        before = list(zip(*(image.size for image in self.baseline), strict=True))
        after = list(zip(*(image.size for image in self.candidate), strict=True))
        # Where content varies its size can vary too, even if no baseline run showed that.
        floor = 4 * CELL_SIZE if self._mask else 2
        wrong = list(map(max, find_outliers(before[0], after[0], floor), find_outliers(before[1], after[1], floor)))
        summary = (
            f"{format_range(after[0])} by {format_range(after[1])} pixels in candidate runs, "
            f"{format_range(before[0])} by {format_range(before[1])} in baseline runs."
        )
        return AspectResult("dimensions", sum(wrong) >= variation.MIN_DIFFERING_RUNS, summary, wrong)

    def _compare_pixels(self) -> AspectResult:
        differs = variation.is_beyond_chance(
            self._faults, self._varying, lambda others, run: _subtract_mask(run, _build_mask(others)), _TOLERATED_CELLS
        )
        shares, varies = [self._get_area_share(faults) for faults in self._faults], self._get_area_share(self._mask)
        shortest = min(self.baseline, key=lambda image: image.size[1])
        factor = image_cells.get_reduction_factor(shortest.size)
        note = f" (compared at 1/{factor} of its size)" if factor > 1 else ""
        if varies > _MAX_VARYING_SHARE and not differs:
            summary = f"Nothing can be told: {varies:.0%} of the picture varies between baseline runs{note}."
        else:
            chance = ", which can be chance" if max(shares) and not differs else ""
            summary = (
                f"{max(shares):.1%} of the picture differs{chance}; {varies:.1%} varies between baseline runs{note}."
            )
        return AspectResult("pixels", differs, summary, shares)


def _build_mask(varying: Iterable[Cells]) -> Cells:
    """Return the cells that vary in any baseline run, and their neighbours."""
    wide = {(x + step, y) for x, y in frozenset().union(*varying) for step in (-1, 0, 1)}
    return frozenset((x, y + step) for x, y in wide for step in (-1, 0, 1))


def _find_horizontal_runs(mask: Cells) -> Iterator[tuple[Cell, Cell]]:
    """Yield the first and last cell of each unbroken horizontal run."""
    for x, y in mask:
        if (x - 1, y) not in mask:
            end = x
            while (end + 1, y) in mask:
                end += 1
            yield (x, y), (end, y)


def _subtract_mask(changed: Cells, mask: Cells) -> Cells:
    """Return the changed cells outside the mask, which extends sideways because a varying line can be longer."""
    faults = set(changed - mask)
    for first, last in _find_horizontal_runs(mask) if faults else ():
        reach = 4 * (last[0] - first[0] + 1)
        for (x, y), step in ((first, -1), (last, 1)):
            for column in range(x + step, x + step * reach, step):
                if (column, y) not in changed and (column + step, y) not in changed:
                    break
                faults.discard((column, y))
    return frozenset(faults)

"""Helpers that look at what a screenshot or a PDF shows."""

import io
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image

from tests.apps.browser.support import output
from tests.support.machine.packages import debian_program

FULL_PAGE = {"type": "screenshot", "full_page": True}


def render_sheets(outcome):
    """Return a picture of each sheet of the output, with one pixel for each CSS pixel."""
    with tempfile.TemporaryDirectory() as folder:
        command = [debian_program("pdftoppm", "poppler-utils"), "-r", "96", "-", f"{folder}/sheet"]
        subprocess.run(command, input=output(outcome), check=True)
        return [open_picture(path.read_bytes()) for path in sorted(Path(folder).iterdir())]


def open_picture(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def render(outcome):
    """Return the pictures of the output, whether it is a PDF or a screenshot."""
    data = output(outcome)
    return render_sheets(outcome) if data.startswith(b"%PDF") else [open_picture(data)]


def area(colour, *pictures):
    """Count the pixels of a colour. A PDF's colours may be off by a rounding error."""
    counts = Counter()
    for image in pictures:
        counts.update({found: count for count, found in image.getcolors(1 << 24)})
    return sum(
        count for found, count in counts.items() if all(abs(a - b) < 4 for a, b in zip(found, colour, strict=True))
    )

"""Run the demo's tour, and save the README's pictures of the console."""

import argparse
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

from apps.core.errors import Refusal
from controlplane.demo import traffic
from controlplane.demo.chapters import BURST_PER_S, CHAPTERS
from controlplane.demo.system import DEFAULT_TIMEOUT_S, ChapterFailed, DemoSystem, Stopped
from controlplane.demo.tour import ChapterResult, Tour, start_tour
from controlplane.launcher.supervisor import print_status

IMAGES = Path(__file__).resolve().parents[1] / "docs" / "images"
WIDE, PHONE, LOWEST = 1440, 390, 760
TALLEST = 1300
"""The maximum height of a picture for the README. A longer page is cropped."""
TALLEST_FOR_REVIEW = 8000
MOST_BYTES = 250_000
VIEWS = {"light": ("Light", WIDE), "dark": ("Dark", WIDE), "phone": ("Light", PHONE)}


class Console:
    def __init__(self, system: DemoSystem, page: Page) -> None:
        self._system, self._page = system, page
        page.set_default_timeout(DEFAULT_TIMEOUT_S * 1000)
        page.goto(system.url)
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(system.password)
        page.keyboard.press("Enter")
        page.locator(".ll-sidebar").wait_for()

    def open(self, address: str) -> None:
        self._system.sleep(0)  # where Ctrl-C takes effect
        response = self._page.goto(address)
        if response and not response.ok:
            print_status(f"{address} answers {response.status}.")
        if (connection := self._page.locator("#connection")).count():
            connection.get_by_text("Live", exact=True).wait_for()

    def picture(self, theme: str, width: int, tallest: int) -> bytes:
        """Return a screenshot, with the window as tall as the page, since the sidebar is as tall as the window."""
        page = self._page
        page.locator(".ll-themes button", has_text=theme).dispatch_event("click")
        page.set_viewport_size({"width": width, "height": LOWEST})
        height = page.evaluate("document.fonts.ready.then(() => document.documentElement.scrollHeight)")
        page.set_viewport_size({"width": width, "height": min(height, tallest)})
        return page.screenshot(animations="disabled")

    def every_page(self, folder: Path) -> None:
        """Save every page of the sidebar, and the page of each list's first row."""
        folder.mkdir(parents=True, exist_ok=True)
        self.open(f"{self._system.url}/admin/")
        for address in self._links(".ll-menu a[href^='/admin/']"):
            self._review(address, folder)
            if row := next((link for link in self._links("main tbody a") if _is_row_of(link, address)), None):
                self._review(row, folder)

    def _review(self, address: str, folder: Path) -> None:
        self.open(address)
        name = address.removeprefix(f"{self._system.url}/admin/").strip("/").replace("/", "-") or "overview"
        for view, (theme, width) in VIEWS.items():
            (folder / f"{name}.{view}.png").write_bytes(self.picture(theme, width, TALLEST_FOR_REVIEW))

    def _links(self, selector: str) -> list[str]:
        return list(self._page.locator(selector).evaluate_all("links => links.map(link => link.href)"))


def _is_row_of(link: str, address: str) -> bool:
    return link.startswith(address) and link.endswith("/") and link.count("/") == address.count("/") + 1


@contextmanager
def console_of(system: DemoSystem) -> Iterator[Console]:
    with sync_playwright() as playwright:
        yield Console(system, playwright.chromium.launch(executable_path=system.browser).new_page())


def shrunk(png: bytes) -> bytes:
    """Return the PNG within the size limit, with fewer colours only if necessary."""
    original = Image.open(io.BytesIO(png)).convert("RGB")
    for picture in (original, *(original.quantize(colours, Image.Quantize.FASTOCTREE) for colours in (256, 64))):
        picture.save(saved := io.BytesIO(), "PNG", optimize=True)
        if saved.tell() < MOST_BYTES:
            return saved.getvalue()
    raise ChapterFailed(f"A picture takes {saved.tell()} bytes, and may take {MOST_BYTES}.")


def _save(console: Console, address: str, path: Path) -> None:
    console.open(address)
    path.write_bytes(shrunk(console.picture("Light", WIDE, TALLEST)))
    print_status(f"Saved {path}")


def for_the_readme(tour: Tour, results: dict[str, ChapterResult], folder: Path) -> None:
    system = tour.system
    folder.mkdir(parents=True, exist_ok=True)
    with console_of(system) as console:
        for name, result in {"approval": results["measurement"], "incident": results["incident"]}.items():
            if result.came_off and result.link:
                _save(console, result.link, folder / f"{name}.png")
        with traffic.fixed_rate_load(system, traffic.invoice_jobs(tour.site), BURST_PER_S / 2) as submitter:
            system.wait_for(lambda: submitter.rejections.total() >= 30, "The queue had not filled")
            _save(console, f"{system.url}/admin/", folder / "overview.png")


def _for_review(system: DemoSystem, folder: Path) -> None:
    with console_of(system) as console:
        console.every_page(folder)
    print_status(f"Saved every page in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.screenshots", description=__doc__)
    parser.add_argument("--all", type=Path, metavar="DIR", help="also every page, empty and busy, in three views")
    arguments = parser.parse_args()
    with start_tour(None, print_status) as tour:
        if arguments.all:
            _for_review(tour.system, arguments.all / "empty")
        results = {chapter.name: tour.run_chapter(number, chapter) for number, chapter in enumerate(CHAPTERS, 1)}
        for_the_readme(tour, results, IMAGES)
        if arguments.all:
            _for_review(tour.system, arguments.all / "busy")
    if failed := [name for name, result in results.items() if not result.came_off]:
        sys.exit(f"These chapters did not come off, and their pictures are missing: {', '.join(failed)}.")


if __name__ == "__main__":
    try:
        main()
    except (Refusal, ChapterFailed, Stopped) as why:
        sys.exit(str(why) or "Stopped.")

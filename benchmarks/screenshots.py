"""Runs the demo's story, and saves the README's pictures of the console."""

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
"""Of a picture for the README. The rest of a longer page is left off."""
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
        self._system.wait(0)  # where Ctrl-C takes effect
        answer = self._page.goto(address)
        if answer and not answer.ok:
            print_status(f"{address} answers {answer.status}.")
        if (connection := self._page.locator("#connection")).count():
            connection.get_by_text("Live", exact=True).wait_for()

    def picture(self, theme: str, width: int, tallest: int) -> bytes:
        """The window is made as tall as the page, since the sidebar is as tall as the window."""
        page = self._page
        page.locator(".ll-themes button", has_text=theme).dispatch_event("click")
        page.set_viewport_size({"width": width, "height": LOWEST})
        height = page.evaluate("document.fonts.ready.then(() => document.documentElement.scrollHeight)")
        page.set_viewport_size({"width": width, "height": min(height, tallest)})
        return page.screenshot(animations="disabled")

    def every_page(self, folder: Path) -> None:
        """Those of the sidebar, and from each list that of its first row."""
        folder.mkdir(parents=True, exist_ok=True)
        self.open(f"{self._system.url}/admin/")
        for address in self._links(".ll-menu a[href^='/admin/']"):
            self._review(address, folder)
            if row := next((it for it in self._links("main tbody a") if _is_row_of(it, address)), None):
                self._review(row, folder)

    def _review(self, address: str, folder: Path) -> None:
        self.open(address)
        name = address.removeprefix(f"{self._system.url}/admin/").strip("/").replace("/", "-") or "overview"
        for view, (theme, width) in VIEWS.items():
            (folder / f"{name}.{view}.png").write_bytes(self.picture(theme, width, TALLEST_FOR_REVIEW))

    def _links(self, selector: str) -> list[str]:
        return list(self._page.locator(selector).evaluate_all("links => links.map(it => it.href)"))


def _is_row_of(link: str, address: str) -> bool:
    return link.startswith(address) and link.endswith("/") and link.count("/") == address.count("/") + 1


@contextmanager
def console_of(system: DemoSystem) -> Iterator[Console]:
    with sync_playwright() as playwright:
        yield Console(system, playwright.chromium.launch(executable_path=system.browser).new_page())


def shrunk(png: bytes) -> bytes:
    """With fewer colours only if it must be."""
    whole = Image.open(io.BytesIO(png)).convert("RGB")
    for picture in (whole, *(whole.quantize(it, Image.Quantize.FASTOCTREE) for it in (256, 64))):
        picture.save(saved := io.BytesIO(), "PNG", optimize=True)
        if saved.tell() < MOST_BYTES:
            return saved.getvalue()
    raise ChapterFailed(f"A picture takes {saved.tell()} bytes, and may take {MOST_BYTES}.")


def _save(console: Console, address: str, path: Path) -> None:
    console.open(address)
    path.write_bytes(shrunk(console.picture("Light", WIDE, TALLEST)))
    print_status(f"Saved {path}")


def for_the_readme(stage: Tour, story: dict[str, ChapterResult], folder: Path) -> None:
    system = stage.system
    folder.mkdir(parents=True, exist_ok=True)
    with console_of(system) as console:
        for name, told in {"approval": story["measurement"], "incident": story["incident"]}.items():
            if told.came_off and told.link:
                _save(console, told.link, folder / f"{name}.png")
        with traffic.fixed_rate_load(system, traffic.invoice_jobs(stage.site), BURST_PER_S / 2) as caller:
            system.until(lambda: caller.rejections.total() >= 30, "The queue had not filled")
            _save(console, f"{system.url}/admin/", folder / "overview.png")


def _for_review(system: DemoSystem, folder: Path) -> None:
    with console_of(system) as console:
        console.every_page(folder)
    print_status(f"Saved every page in {folder}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.screenshots", description=__doc__)
    parser.add_argument("--all", type=Path, metavar="DIR", help="also every page, empty and busy, in three views")
    arguments = parser.parse_args()
    with start_tour(None, print_status) as stage:
        if arguments.all:
            _for_review(stage.system, arguments.all / "empty")
        story = {it.name: stage.tell(number, it) for number, it in enumerate(CHAPTERS, 1)}
        for_the_readme(stage, story, IMAGES)
        if arguments.all:
            _for_review(stage.system, arguments.all / "busy")
    if missed := [name for name, told in story.items() if not told.came_off]:
        sys.exit(f"These chapters did not come off, and their pictures are missing: {', '.join(missed)}.")


if __name__ == "__main__":
    try:
        main()
    except (Refusal, ChapterFailed, Stopped) as why:
        sys.exit(str(why) or "Stopped.")

"""Start the demo's system and site, run a chapter on them, and print and record what it reports."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apps.core.rendering.formats import escape_unprintable
from controlplane.client import LoadlineError
from controlplane.demo.site import DemoSite
from controlplane.demo.system import ChapterFailed, DemoSystem


@dataclass
class ChapterResult:
    """What happened in a chapter. `loadline demo --json` prints these fields."""

    name: str
    came_off: bool = False
    seconds: float = 0
    said: list[str] = field(default_factory=list)
    link: str | None = None
    """The last console page that the chapter linked to."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Values from the API's responses."""


class Chapter(NamedTuple):
    name: str
    title: str
    play: Callable[["Tour", ChapterResult], None]
    next_step: str = ""
    """What the user can do afterwards, at the chapter's link."""


@dataclass
class Tour:
    system: DemoSystem
    site: DemoSite
    cleanup: ExitStack
    """For background load that continues after the chapter that started it."""
    write: Callable[[str], None]

    def say(self, result: ChapterResult, text: str, page: str | None = None) -> None:
        result.said.append(text)
        self.write(f"   {escape_unprintable(text)}")
        if page is not None:
            result.link = f"{self.system.url}/admin/{page}"
            self.write(f"   {result.link}")

    def run_chapter(self, number: int, chapter: Chapter) -> ChapterResult:
        self.write(f"\n{number}. {chapter.title}")
        result, began = ChapterResult(chapter.name), time.monotonic()
        try:
            chapter.play(self, result)
            result.came_off = True
        except (ChapterFailed, LoadlineError) as error:
            self.say(result, f"This chapter did not come off. {error}")
        result.seconds = round(time.monotonic() - began, 1)
        return result


@contextmanager
def start_tour(port: str | None, write: Callable[[str], None]) -> Iterator[Tour]:
    """Start a temporary system and its site, and yield once the system is ready."""
    system = DemoSystem(port)
    # The site stops after the system, whose last jobs would otherwise fail and be retried.
    with DemoSite() as site, system.running(), ExitStack() as cleanup:
        rows = {
            "Console": f"{system.url}/admin/",
            "User": "admin",
            "Password": system.password,
            "Site": site.url("/"),
            "Data": system.data,
        }
        write("A throwaway Loadline is starting, and will answer in a few seconds. Ctrl-C removes all of it.\n")
        write("\n".join(f"  {label + ':':<10}{value}" for label, value in rows.items()))
        system.wait_until_ready()
        yield Tour(system, site, cleanup, write)

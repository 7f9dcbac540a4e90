"""What the chapters are played on, and how one is told."""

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
    """What happened in a chapter."""

    name: str
    came_off: bool = False
    seconds: float = 0
    said: list[str] = field(default_factory=list)
    link: str | None = None
    """The last page of the console that it pointed to."""
    facts: dict[str, Any] = field(default_factory=dict)
    """From the API's answers."""


class Chapter(NamedTuple):
    name: str
    title: str
    play: Callable[["Tour", ChapterResult], None]
    next_step: str = ""
    """What the visitor can do afterwards, at its link."""


@dataclass
class Tour:
    system: DemoSystem
    site: DemoSite
    cleanup: ExitStack
    """For what goes on after the chapter that began it."""
    write: Callable[[str], None]

    def say(self, told: ChapterResult, words: str, page: str | None = None) -> None:
        told.said.append(words)
        self.write(f"   {escape_unprintable(words)}")
        if page is not None:
            told.link = f"{self.system.url}/admin/{page}"
            self.write(f"   {told.link}")

    def tell(self, number: int, chapter: Chapter) -> ChapterResult:
        self.write(f"\n{number}. {chapter.title}")
        told, began = ChapterResult(chapter.name), time.monotonic()
        try:
            chapter.play(self, told)
            told.came_off = True
        except (ChapterFailed, LoadlineError) as why:
            self.say(told, f"This chapter did not come off. {why}")
        told.seconds = round(time.monotonic() - began, 1)
        return told


@contextmanager
def start_tour(port: str | None, write: Callable[[str], None]) -> Iterator[Tour]:
    """A system that is ready and has done nothing yet."""
    system = DemoSystem(port)
    # The site outlasts the system, whose last jobs would otherwise fail and be tried again.
    with DemoSite() as site, system.running(), ExitStack() as until_the_end:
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
        yield Tour(system, site, until_the_end, write)

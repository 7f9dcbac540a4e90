import dataclasses
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.core.management.base import BaseCommand, CommandParser

from apps.core.errors import Refusal
from controlplane.demo.chapters import CHAPTERS
from controlplane.demo.system import Stopped
from controlplane.demo.tour import ChapterResult, Tour, start_tour
from controlplane.launcher.supervisor import print_status


class Command(BaseCommand):
    help = "Take a tour on a throwaway system with a bundled site. It touches no data of yours, and Ctrl-C removes it."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", help="the port on 127.0.0.1; by default a free one")
        parser.add_argument("--exit", action="store_true", help="end after the story; non-zero if a chapter failed")
        parser.add_argument("--json", action="store_true", help="as --exit, and print what happened as JSON")

    def handle(self, *args: Any, **options: Any) -> None:
        exits = options["exit"] or options["json"]
        results: list[ChapterResult] = []
        try:
            with suppress(Stopped), start_tour(options["port"], print_status if options["json"] else _print) as tour:
                try:
                    results.extend(tour.run_chapter(number, chapter) for number, chapter in enumerate(CHAPTERS, 1))
                    if not exits:
                        _show_next_steps(tour, results)
                finally:
                    print_status("\nStopping the demo, and removing its data.")
        finally:
            succeeded = {result.name for result in results if result.came_off}
            failed = [chapter.name for chapter in CHAPTERS if chapter.name not in succeeded]
            if options["json"]:
                chapters = [dataclasses.asdict(result) for result in results]
                _print(json.dumps({"came_off": not failed, "chapters": chapters}, indent=2))
        if exits and failed:
            raise Refusal(f"These chapters did not come off: {', '.join(failed)}.")


def _show_next_steps(tour: Tour, results: Sequence[ChapterResult]) -> None:
    links = {
        chapter.next_step: result.link for chapter, result in zip(CHAPTERS, results, strict=True) if result.came_off
    }
    links |= {"Try a job of your own": f"{tour.system.url}/admin/jobs/job/try/"}
    tour.write(f"\nThat is the story. A light load goes on until Ctrl-C. As admin ({tour.system.password}):\n")
    tour.write("\n".join(f"  {what + ':':<31}{link}" for what, link in links.items() if what))
    tour.system.sleep(math.inf)


def _print(text: str) -> None:
    print(text, flush=True)

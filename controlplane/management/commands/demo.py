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

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's own would read the settings, which are those of the user's real system."""
        self._called_from_command_line = True
        self.handle(**vars(self.create_parser("loadline", "demo").parse_args(argv[2:])))

    def handle(self, *args: Any, **options: Any) -> None:
        ends = options["exit"] or options["json"]
        story: list[ChapterResult] = []
        try:
            with suppress(Stopped), start_tour(options["port"], print_status if options["json"] else _print) as stage:
                try:
                    story.extend(stage.tell(number, it) for number, it in enumerate(CHAPTERS, 1))
                    if not ends:
                        _show_next_steps(stage, story)
                finally:
                    print_status("\nStopping the demo, and removing its data.")
        finally:
            came_off = {it.name for it in story if it.came_off}
            missed = [it.name for it in CHAPTERS if it.name not in came_off]
            if options["json"]:
                chapters = [dataclasses.asdict(it) for it in story]
                _print(json.dumps({"came_off": not missed, "chapters": chapters}, indent=2))
        if ends and missed:
            raise Refusal(f"These chapters did not come off: {', '.join(missed)}.")


def _show_next_steps(stage: Tour, story: Sequence[ChapterResult]) -> None:
    left = {chapter.next_step: told.link for chapter, told in zip(CHAPTERS, story, strict=True) if told.came_off}
    left |= {"Try a job of your own": f"{stage.system.url}/admin/jobs/job/try/"}
    stage.write(f"\nThat is the story. A light load goes on until Ctrl-C. As admin ({stage.system.password}):\n")
    stage.write("\n".join(f"  {what + ':':<31}{link}" for what, link in left.items() if what))
    stage.system.wait(math.inf)


def _print(text: str) -> None:
    print(text, flush=True)

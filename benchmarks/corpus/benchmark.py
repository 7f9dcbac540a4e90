"""The `corpus` benchmark: how often a capture with default options shows the finished page, and how long it takes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from benchmarks.corpus import captures, servers
from benchmarks.corpus.captures import Loadline, Playwright, Target, Tool
from benchmarks.corpus.references import References
from benchmarks.corpus.results import Results
from tests.support.system import System

# Each contender's `wait_until`, and the seconds that it then sleeps.
_PLAYWRIGHT_WAITS = {"load": ("load", 0), "networkidle": ("networkidle", 0), "networkidle_sleep": ("networkidle", 2)}
_IDLE, _BUSY = "loadline_idle", "loadline_busy"
_CORES = os.cpu_count() or 1
# It exits when its parent does, so that a killed benchmark leaves no core busy.
_SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


def run(
    pages: Collection[str] = servers.PAGES,
    formats: Collection[str] = ("png", "pdf"),
    contenders: Collection[str] = ("loadline", *_PLAYWRIGHT_WAITS),
    conditions: Collection[str] = ("idle", "busy"),
    loadline_rounds: int = 10,
    playwright_rounds: int = 1,
    reference_wait_s: int = 8,
    folder: Path | None = None,
) -> dict[str, Any]:
    """Captures of pages on real libraries, against references taken after a long wait. Needs npm.

    References and mismatches are saved in --folder, by default a new one. References that are there are used again.
    """
    folder = (folder or Path(tempfile.mkdtemp(prefix="loadline-corpus-"))).resolve()
    references, mismatches = References(folder / "references"), folder / time.strftime("mismatches-%Y%m%d-%H%M%S")
    results = Results(references, mismatches)
    with ExitStack() as stack:
        corpus, system = stack.enter_context(servers.serving(pages)), stack.enter_context(System())
        policy = {"routes": [{"name": "default", "allow_private": corpus.addresses}]}
        system.cli("apply", "-", input=json.dumps(policy))
        targets = [
            Target(page, url, format, page in servers.LONG_PAGES)
            for page, url in corpus.urls.items()
            for format in formats
        ]
        tools: dict[str, Tool] = {_IDLE: Loadline(system)} if "loadline" in contenders else {}
        if "idle" in conditions and (waits := sorted(_PLAYWRIGHT_WAITS.keys() & set(contenders))):
            process = stack.enter_context(captures.playwright_process(system))
            tools |= {f"playwright_{name}": Playwright(process, *_PLAYWRIGHT_WAITS[name]) for name in waits}
        distinct_tools = {tool.name: tool for tool in tools.values()}
        for tool in distinct_tools.values():
            _warm_up(tool, targets, reference_wait_s)
            _log(f"Taking the {tool.name} references that {folder} lacks.")
            references.capture_missing(tool, targets, reference_wait_s)

        timed_rounds = playwright_rounds if "idle" in conditions else 0
        for number in range(timed_rounds):
            _log(f"Timed round {number + 1} of {timed_rounds}.")
            timed = {series: tool for series, tool in tools.items() if series != _IDLE or number < loadline_rounds}
            _run_timed_round(timed, targets, results, number)
        if _IDLE in tools and "idle" in conditions:
            _run_rounds(_IDLE, tools[_IDLE], targets, results, range(timed_rounds, loadline_rounds), _CORES)
        if _IDLE in tools and "busy" in conditions:
            with _all_cores_busy():
                _run_rounds(_BUSY, tools[_IDLE], targets, results, range(loadline_rounds), 2 * _CORES)

    summary = results.summarise() | references.cross_check(list(distinct_tools), targets)
    return summary | {"references": folder / "references", "mismatches": mismatches if mismatches.exists() else None}


def _warm_up(tool: Tool, targets: Sequence[Target], wait_s: int) -> None:
    """Warm up the browser, and the Python apps, which import much of their code on the first visit."""
    by_page = {target.page: target for target in targets if target.page in (targets[0].page, *servers.PYTHON_APPS)}
    tool.capture_references(list(by_page.values()), len(by_page), wait_s)


def _run_timed_round(tools: Mapping[str, Tool], targets: Sequence[Target], results: Results, number: int) -> None:
    """Capture each target with every tool in turn, one capture at a time, and alternate the order of the tools."""
    for index, target in enumerate(targets):
        # A page's two formats are neighbours, so halving the index gives each format both orders.
        for series in sorted(tools, reverse=bool((index // 2 + number) % 2)):
            (capture,) = tools[series].capture([target])
            results.add(series, tools[series].name, target, capture, is_timed=True)


def _run_rounds(
    series: str, tool: Tool, targets: Sequence[Target], results: Results, numbers: range, at_once: int
) -> None:
    for number in numbers:
        _log(f"Round {number + 1} of {numbers.stop} of {series}, {at_once} jobs at once.")
        for target, capture in zip(targets, tool.capture(targets, at_once), strict=True):
            results.add(series, tool.name, target, capture, is_timed=False)


@contextmanager
def _all_cores_busy() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(_CORES):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", _SPIN])).kill)
        yield


def _log(message: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr)

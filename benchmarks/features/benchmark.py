"""Time each row of the table in alternating rounds, and check that every contender did the same work."""

import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import pypdfium2
from PIL import Image

from benchmarks.features import runners
from benchmarks.features.function import count_clicks
from benchmarks.features.inputs import Inputs
from benchmarks.features.runners import API, BASELINES, PLAYWRIGHT, PLAYWRIGHT_COMMAND, SUBMIT, Runner, WrongOutcome
from benchmarks.features.table import FEATURES, Job
from benchmarks.support import usage
from benchmarks.support.rounds import in_turn
from controlplane.client import LoadlineError
from tests.support.servers import tls
from tests.support.servers.sites import Site
from tests.support.system import System

TARGET = 1.2
_FACTORS = {"small": 1, "large": 10}
_PAUSE_S = 0.1
"""For the work that follows a job, such as opening the next context, which must not slow the next contender."""


def run(
    features: Collection[str] = tuple(FEATURES),
    interfaces: Collection[str] = tuple(BASELINES),
    inputs: Collection[str] = tuple(_FACTORS),
    feature_rounds: int = 3,
    command_rounds: int = 1,
    times_larger: int = 1,
    seed: int = 1,
) -> dict[str, Any]:
    """The time of each feature through each interface, as a ratio to plain Playwright's. Needs Linux."""
    names = {*interfaces, *(BASELINES[interface] for interface in interfaces)}
    rounds = {name: command_rounds if name in (SUBMIT, PLAYWRIGHT_COMMAND) else feature_rounds for name in names}
    authority, rows = tls.make_ca(), {}
    with Site() as site, tls.HttpsSite(authority.issue_server()) as https_site, System() as system:
        (release,) = system.api.get("releases").json()["results"]
        system.cli("apply", "-", input=json.dumps(_build_policy(site, https_site, authority, release["name"])))
        with runners.start(system) as (available, processes):
            for name in features:
                for size in (FEATURES[name].size * _FACTORS[label] * times_larger for label in inputs):
                    job = FEATURES[name].build(Inputs(site, https_site, seed), size) | {"timeout_s": 100}
                    if "identity" in job:
                        identity = {"name": job["identity"], "class": "default"}
                        system.cli("apply", "-", input=json.dumps({"identities": [identity]}))
                    title = f"{name}, {size} {FEATURES[name].unit}"
                    try:
                        rows[title] = _measure(job, available, processes, rounds)
                    except (WrongOutcome, LoadlineError) as error:  # the other rows are still worth their minutes
                        rows[title] = {"failed": str(error)[:600]}
                    print(f"{title}: {rows[title].get('ms', rows[title])}", file=sys.stderr)
    return rows | _summarize(rows, interfaces)


def _build_policy(site: Site, https_site: Site, authority: tls.Certificate, release: str) -> dict[str, Any]:
    return {
        "routes": [
            {"name": "default", "allow_private": [site.address]},
            {"name": "intranet", "allow_private": [https_site.address], "trusted_cas": authority.pem},
        ],
        "profiles": [
            {
                "name": "phone",
                "viewport": {"width": 390, "height": 844},
                "mobile": True,
                "touch": True,
                "approved": [{"class": "phone", "region": "local", "release": release}],
            }
        ],
        "classes": [
            {"name": "phone", "profile": "phone"},
            {"name": "intranet", "routes": ["intranet"]},
            {"name": "function", "function": f"{count_clicks.__module__}:{count_clicks.__name__}"},
        ],
    }


def _measure(
    job: Job,
    available: Mapping[str, Runner],
    processes: Mapping[str, Callable[[], usage.Parts]],
    rounds: Mapping[str, int],
) -> dict[str, Any]:
    times_s, cpu_s, outcomes = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list), {}
    with tempfile.TemporaryDirectory() as root:
        (file := Path(root, "job.json")).write_text(json.dumps(job))
        turns = [(name, False) for name in (PLAYWRIGHT, API)]  # to warm up
        for number in range(max(rounds.values())):
            turns += [(name, True) for name in in_turn(rounds, number) if number < rounds[name]]
        for name, is_timed in turns:
            list_processes = processes.get(name, dict)
            with tempfile.TemporaryDirectory(dir=root) as folder:
                before = usage.cpu_s(list_processes())
                result, time_s = available[name](job, file, Path(folder))
                time.sleep(_PAUSE_S)
                if is_timed:
                    times_s[name].append(time_s)
                    cpu_s[name].append(usage.cpu_s(list_processes()).total() - before.total())
                outcomes[name] = result or {}, sorted(map(describe_file, Path(folder).iterdir()))
            if outcomes[name] != outcomes[PLAYWRIGHT]:
                raise WrongOutcome(
                    f"{name} gave {outcomes[name]!s:.250}, and Playwright {outcomes[PLAYWRIGHT]!s:.250}."
                )
    row: dict[str, Any] = {
        name: statistics.median(ours / theirs for ours, theirs in zip(times_s[name], times_s[baseline], strict=True))
        for name, baseline in BASELINES.items()
        if name in rounds
    }
    if API in rounds:
        row["api_cpu"] = sum(cpu_s[API]) / sum(cpu_s[PLAYWRIGHT])
    return row | {"ms": {name: round(1000 * statistics.median(times_s[name])) for name in sorted(rounds)}}


def describe_file(path: Path) -> str:
    """Describe a file by what must be equal whichever program made it. An image's size may be rounded differently."""
    data = path.read_bytes()
    if data.startswith(b"%PDF"):
        with pypdfium2.PdfDocument(data) as document:
            return f"a PDF of {len(document)} pages"
    if data.startswith((b"\x89PNG", b"\xff\xd8\xff", b"RIFF")):
        with Image.open(path) as image:
            return f"a {image.format} of about {round(image.width, -1)}x{round(image.height, -1)} px"
    return "text" if data and data.isascii() else f"{len(data)} bytes"


def _summarize(rows: Mapping[str, dict[str, Any]], interfaces: Collection[str]) -> dict[str, Any]:
    """Return each interface's geometric mean, and its rows that miss the target, the worst first."""
    timed = {title: row for title, row in rows.items() if "failed" not in row}
    summary: dict[str, Any] = {"failed_rows": len(rows) - len(timed)}
    for name in interfaces if timed else ():
        ratios = sorted(((row[name], title) for title, row in timed.items()), reverse=True)
        summary[f"{name}_geometric_mean"] = statistics.geometric_mean(ratio for ratio, _ in ratios)
        summary[f"{name}_over_{TARGET}"] = {f"({title})": ratio for ratio, title in ratios if ratio > TARGET}
    return summary

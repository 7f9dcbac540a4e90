"""The command line that runs the benchmarks and prints their results."""

import argparse
import contextlib
import inspect
import io
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import (
    approved_limit,
    backups,
    console,
    growth,
    large_jobs,
    memory,
    overload,
    resume,
    speed,
    submitting,
    web_limits,
)
from benchmarks.corpus import benchmark as corpus
from benchmarks.features import benchmark as features
from benchmarks.support import hardware

_BENCHMARKS = {
    "speed": speed.run,
    "features": features.run,
    "corpus": corpus.run,
    "submitting": submitting.run,
    "overload": overload.run,
    "resume": resume.run,
    "memory": memory.run,
    "large-jobs": large_jobs.run,
    "web-limits": web_limits.run,
    "approved": approved_limit.run,
    "console": console.run,
    "growth": growth.run,
    "growth-cost": growth.cost,
    "growth-flatness": growth.flatness,
    "growth-retention": growth.retention,
    "backups": backups.run,
}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Each starts a Loadline of its own.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(_BENCHMARKS)}; by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    for name, run in _BENCHMARKS.items():
        sizes = parser.add_argument_group(name, run.__doc__)
        for size in inspect.signature(run).parameters.values():
            flag = f"--{size.name.replace('_', '-')}"
            if isinstance(size.default, tuple):
                sizes.add_argument(flag, nargs="+", choices=size.default, default=size.default, help="(all)")
            elif size.default is None:
                sizes.add_argument(flag, type=Path, metavar="PATH")
            else:
                sizes.add_argument(flag, type=_positive, default=size.default, metavar="N", help=f"({size.default})")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in _BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}; choose from {', '.join(_BENCHMARKS)}")
    return arguments


def _measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    run = _BENCHMARKS[name]
    sizes = {size: getattr(arguments, size) for size in inspect.signature(run).parameters}
    print(f"Measuring {name}.", file=sys.stderr)
    logs = io.StringIO()  # the test harness prints its processes' logs as it stops
    try:
        with contextlib.redirect_stdout(logs):
            return {"sizes": sizes, **run(**sizes)}
    except BaseException:
        print(logs.getvalue(), file=sys.stderr)
        raise


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_cell(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        return ", ".join(map(_cell, value))
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def _print_table(title: str, rows: dict[str, Any]) -> None:
    print(f"\n{title}")
    for name, value in rows.items():
        print(f"  {name:<44} {_cell(value)}", flush=True)


def main() -> None:
    arguments = _arguments()
    results = {}
    for name in ["hardware", *(arguments.names or _BENCHMARKS)]:
        results[name] = hardware.describe() if name == "hardware" else _measure(name, arguments)
        if not arguments.json:
            _print_table(name, results[name])
    if arguments.json:
        print(json.dumps(results, indent=2, default=str))


main()

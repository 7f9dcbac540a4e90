"""Describe the machine and the browser that a benchmark runs on."""

import os
import platform
import re
import shutil
import subprocess
from typing import Any

from apps.machine import browser_builds
from apps.machine.resources import read_resources


def describe() -> dict[str, Any]:
    resources, build = read_resources(), browser_builds.store_build(browser_builds.find_browser())
    return {
        "processor": f"{_processor()} ({platform.machine()})",
        "cpus": resources.cpus,
        "memory_gb": resources.memory_bytes / 2**30,
        "system": f"{platform.system()} {platform.release()}",
        "python": platform.python_version(),
        "browser": f"{build.path.name} {build.version}",
        "load_average_before": os.getloadavg()[0],
    }


def _processor() -> str:
    if platform.system() == "Darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    listed = (
        subprocess.check_output(["lscpu"], text=True, env={"PATH": os.environ["PATH"]}) if shutil.which("lscpu") else ""
    )
    return " ".join(re.findall(r"^(?:Vendor ID|Model name): +(.+)", listed, re.MULTILINE)) or "unknown"

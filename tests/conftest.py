"""Fixtures and hooks for all tests."""

import gc
import os
import signal
import sys

import django.conf
import pytest
from hypothesis import settings
from playwright.async_api import async_playwright

from apps.core.units import MB
from apps.machine.browser_builds import find_browser, store_build
from apps.machine.resources import read_resources
from tests.support.database import django_db_setup  # noqa: F401 (here it outranks pytest-django's own)
from tests.support.factories.records import admin, host  # noqa: F401
from tests.support.machine import browsers
from tests.support.servers.sites import Site

_MEMORY_PER_WORKER = 2000 * MB
_LONGEST_FIRST = (
    "e2e/operations/test_releases.py",
    "acceptance/test_deployment.py",
    "e2e/fleet/test_several_hosts.py",
    "tests/faults/",
    "tests/e2e/",
    "tests/apps/api/",
    "tests/apps/runner/",
    "tests/apps/browser/",
    "tests/apps/core/",
    "tests/controlplane/",
    "tests/apps/",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
# A shell starts a background run with SIGINT ignored, and every command that a test interrupts would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Without bytecode, each of the hundreds of processes that tests start would compile the whole project.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False


def pytest_configure(config):
    config.addinivalue_line("markers", "calm: measures the machine, so `make test` runs it while nothing else runs")
    django.conf.settings.WHITENOISE_AUTOREFRESH = True  # or each new client would list every static file


def pytest_xdist_auto_num_workers():
    """Use two workers for each CPU, since a test of a whole system waits for half of its time."""
    machine = read_resources()
    return max(1, int(min(2 * machine.cpus, machine.memory_available_bytes / _MEMORY_PER_WORKER, 8)))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run long files first, so that the short ones fill the end of a parallel run."""

    def place(item):
        return next((index for index, part in enumerate(_LONGEST_FIRST) if part in item.nodeid), len(_LONGEST_FIRST))

    items.sort(key=lambda item: (place(item), item.path))
    if any("each_build" in item.fixturenames for item in items):
        browsers.install_builds()


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the modules and tests
    gc.set_threshold(20_000)


@pytest.fixture
def site():
    with Site() as running:
        yield running


@pytest.fixture
def other_site():
    with Site() as running:
        yield running


@pytest.fixture(scope="session")
def chromium_path():
    return store_build(find_browser()).path


@pytest.fixture(scope="module")
async def playwright_browser(chromium_path):
    """A browser that Playwright launched, with none of Loadline's code."""
    async with async_playwright() as playwright:
        running = await playwright.chromium.launch(executable_path=chromium_path)
        yield running
        await running.close()


@pytest.fixture(scope="module", params=browsers.BUILDS)
def each_build(request):
    """The path of the headless shell, and then of the full browser."""
    return browsers.kept_build(request.param)

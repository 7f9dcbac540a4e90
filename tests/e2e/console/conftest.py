"""The console of a running system, in a real browser. The tests of a module share both."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.console.support import PASSWORD, Visits
from tests.support.system import PATIENCE_S, System

_THREAD = ThreadPoolExecutor(1)
"""All Playwright calls run in this thread, because its event loop would permanently break the ORM in pytest's."""


def _call(function, *args, **kwargs):
    return _THREAD.submit(function, *args, **kwargs).result()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    _call(test, **{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
    return True


@pytest.fixture(scope="module")
def system(request):
    with System(env={"LOADLINE_ADMIN_PASSWORD": PASSWORD, **getattr(request.module, "ENV", {})}) as running:
        yield running
        assert "Internal Server Error" not in running.output


@pytest.fixture(scope="module")
def visits(system, chromium_path):
    expect.set_options(timeout=PATIENCE_S * 1000)
    with ExitStack() as stack:
        playwright = _call(sync_playwright().start)
        stack.callback(_call, playwright.stop)
        yield Visits(system, _call(playwright.chromium.launch, executable_path=chromium_path))


@pytest.fixture
def page(visits):
    """The overview, as the admin. No page of the test may throw, or ask for anything but the console."""
    yield _call(visits.page_of, "admin")
    assert _call(visits.end) == []

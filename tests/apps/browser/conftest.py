"""Fixtures that run jobs in a real Chromium."""

import shutil
import tempfile
from pathlib import Path

import pytest

from apps.browser.chromium.launch import Chromium
from tests.apps.browser.support import build_spec, run_spec
from tests.support.machine import browsers


@pytest.fixture(scope="module")
async def chromium(chromium_path):
    folder = Path(tempfile.mkdtemp(prefix="ll-test-"))
    launched = await Chromium.launch(chromium_path, folder)
    yield launched
    await launched.close()
    shutil.rmtree(folder)


@pytest.fixture
def folder():
    with browsers.public_folder() as path:
        yield path


@pytest.fixture
def job(chromium, site):
    """Return a function that runs a job on a route that allows only `site`. Its first argument is the page's HTML."""

    async def job(page=None, /, hooks=None, **fields):
        if page is not None:
            fields["url"] = site.add("/", page)
        outcome = await run_spec(chromium, build_spec(site, **fields), hooks=hooks)
        assert outcome.closed
        return outcome

    return job

import os

import pytest
from hypothesis import settings

from tests.support.sites import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture
def site():
    with Site() as running:
        yield running


@pytest.fixture
def other_site():
    with Site() as running:
        yield running

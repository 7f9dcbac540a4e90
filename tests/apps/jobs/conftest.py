"""Fixtures for the tests of jobs."""

import pytest

from tests.support.factories.records import add_group


@pytest.fixture
def group(host):
    return add_group(host)

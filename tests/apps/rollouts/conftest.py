"""Fixtures for the tests of rollouts."""

import pytest

from tests.apps.capacity.support import default_class
from tests.support.factories.rollouts import candidate, place_of


@pytest.fixture
def new(host):
    """A candidate that the host holds."""
    return candidate("157.0.1", host)


@pytest.fixture
def scope(admin):
    return place_of(default_class())

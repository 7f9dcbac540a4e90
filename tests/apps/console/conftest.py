import pytest

from tests.apps.console.support import ConsoleClient


@pytest.fixture
def console(admin):
    """A test client that is signed in as the admin."""
    return ConsoleClient(admin)

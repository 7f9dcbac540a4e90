import pytest

from tests.apps.console.support import ConsoleClient


@pytest.fixture
def console(admin):
    """The console as the admin sees it."""
    return ConsoleClient(admin)

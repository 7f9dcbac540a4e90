import pytest

from tests.integration.console.pages import ConsoleClient


@pytest.fixture
def console(admin):
    """The console as the admin sees it."""
    return ConsoleClient(admin)

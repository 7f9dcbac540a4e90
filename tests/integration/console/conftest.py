import pytest

from tests.integration.console.pages import Console


@pytest.fixture(autouse=True)
def _no_static_index(settings):
    """Otherwise WhiteNoise would list every static file for each new client."""
    settings.WHITENOISE_AUTOREFRESH = True


@pytest.fixture
def console(admin):
    """The console as the admin sees it."""
    return Console(admin)

import pytest

from apps.egress.route_rules import RouteRules


@pytest.fixture
def other_site(site):
    """Return a function that serves a page as another site, and the route that allows both sites."""

    def add(path, page):
        return site.add(path, page).replace("127.0.0.1", "localhost")

    return add, RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))

"""The pure rules of a job's conditions and options."""

import pytest
from pydantic import ValidationError

from apps.browser.page.asset_server import ORIGIN
from apps.egress.route_rules import RouteRules, get_denial_reason
from apps.egress.url_parsing import url_matches
from apps.jobspec.work import Work


@pytest.mark.parametrize(
    ("pattern", "path", "matches"),
    [
        ("**/dashboard", "/a/dashboard", True),
        ("**/dashboard", "/dashboard?tab=1#top", True),
        ("**/dashboard", "/#/dashboard", True),
        ("**/dashboard", "/login?next=/dashboard", False),
        ("**/dashboard", "/#/login?next=/dashboard", False),
        ("**/dashboard", "/dashboard-old", False),
        ("/orders/*", "/orders/7", True),
        ("/orders/*", "/old/orders/7", False),
        ("shop.example/*", "/", True),
        ("https://shop.example/*/é[1]", "/a/%C3%A9[1]", True),
        ("*?next=/dashboard", "/login?next=/dashboard", True),
        ("/sent?*size=l", "/sent?size=large", False),
        ("orders", "/old/orders/7", True),
    ],
)
def test_a_url_pattern(pattern, path, matches):
    assert url_matches(f"https://shop.example{path}", pattern) == matches


@pytest.mark.parametrize(
    "options", [{"format": "A4", "margin": "20cm"}, {"format": "A4", "landscape": True, "margin": {"top": "21cm"}}]
)
def test_a_margin_that_leaves_no_room_is_refused(options):
    with pytest.raises(ValidationError, match="`margin` leaves no room"):
        Work.model_validate({"output": {"type": "pdf", **options}})


@pytest.mark.parametrize("opened", [(), ("localhost:80",)])
def test_no_route_reaches_the_host_of_submitted_documents_and_none_is_advised_to(opened):
    assert "allow" not in get_denial_reason(RouteRules(allow_private=opened), ORIGIN)

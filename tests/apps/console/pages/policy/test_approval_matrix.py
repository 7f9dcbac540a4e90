"""The matrix of profile approvals."""

import html
import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.policies.models import ProfileApproval
from apps.rollouts.promotion import services as promotion_services
from tests.apps.console.entry_forms.test_policy_forms import save_entry
from tests.apps.console.support import ConsoleClient, FormValueParser, page_text
from tests.support.factories.records import PAGE, add_user
from tests.support.factories.rollouts import candidate, evidenced

SHOP = {"class": "shop"}


@pytest.fixture
def shop(host):
    add_user("owner")
    save_entry("regions", "eu")
    save_entry("routes", "paris", region="eu")
    save_entry("profiles", "madrid", locale="es-ES")
    return save_entry("classes", "shop", owner="owner", routes=["default", "paris"], representative={"url": PAGE})


def cell(page, profile, place):
    row = re.search(f'<tr data-key="{profile}">.*?</tr>', page.text, re.DOTALL)[0]
    return re.search(f'<td [^>]*data-key="{place}".*?</td>', row, re.DOTALL)[0]


def decide(console, page, profile, place, **typed):
    form = cell(page, profile, place).replace('<input name="reason"', '<input type="text" name="reason"')
    return console.post(
        html.unescape(re.search('action="(.*?)"', form)[1]), FormValueParser(form).sent | typed, follow=True
    )


def test_a_cell_approves_and_revokes_its_own_place_alone(shop, host):
    candidate("157.0.1", host)
    console = ConsoleClient(shop.owner)
    page = decide(console, console.open(ProfileApproval), "madrid", "eu 157.0.1")
    assert [str(row) for row in shop.approvals.filter(profile__name="madrid")] == ["madrid for shop in eu on 157.0.1"]
    assert "by owner" in cell(page, "madrid", "eu 157.0.1")
    assert page.text.count("✓ Approved") == 3

    page = decide(console, console.open(shop), "default", "local 156.0.1", reason="Wrong locale")
    assert page.wsgi_request.path.endswith(f"/workloadclass/{shop.pk}/")
    assert all(text in cell(page, "default", "local 156.0.1") for text in ("Its jobs are refused", "Revoked by owner"))
    assert "Wrong locale" in page_text(page)


def test_others_see_the_matrix_and_cannot_decide(console, shop):
    viewer = ConsoleClient(add_user("viewer", "viewer"))
    page = viewer.open(ProfileApproval, **SHOP)
    assert "The class's owner, owner, or an approver decides" in page_text(page)
    assert "<form" not in cell(page, "madrid", "eu 156.0.1") + cell(page, "default", "eu 156.0.1")
    viewer.cookies["loadline_csrf"] = "t" * 32
    for profile in ("madrid", "default"):
        admins = console.open(ProfileApproval, **SHOP)
        assert decide(viewer, admins, profile, "eu 156.0.1", csrfmiddlewaretoken="t" * 32).status_code == 403


def test_the_columns_follow_promotions_and_the_queries_do_not_grow(console, shop, host):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            console.open(ProfileApproval, **SHOP)
        return len(captured)

    few = queries()
    for name in ("157.0.1", "158.0.1"):
        evidenced(release := candidate(name, host), shop, host)
        promotion_services.promote(shop.owner, release, shop, host.region)
    columns = "156.0.1 Active 158.0.1 Candidate 157.0.1 Rollback target 158.0.1 Active default"
    assert f"Region eu Region local {columns}" in page_text(console.open(ProfileApproval, **SHOP))
    assert queries() == few <= 9

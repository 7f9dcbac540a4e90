"""The order of sections on release and comparison pages, and their links."""

import re

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage

from apps.console.components import cells
from apps.policies.models import Release
from apps.rollouts.comparison import interval_chart
from apps.rollouts.models import Canary, Comparison, Promotion
from apps.rollouts.promotion import services as promotion_services
from tests.apps.console.pages.capacity.test_measurements_and_limits import assert_shows
from tests.apps.console.support import page_text
from tests.support.factories.evidence import approved
from tests.support.factories.records import PAGE, add_class
from tests.support.factories.rollouts import PICTURE, candidate, compared


@pytest.fixture
def shop(host):
    return add_class("shop", representative={"url": PAGE})


@pytest.fixture
def release(host):
    return candidate("157.0.1", host)


def unfolded(page):
    return re.findall('<section class="ll-card" data-key="(.*?)"', page.text)


def test_the_overview_says_blocked_until_a_pass_or_an_acceptance(console, shop, host, release):
    blocked = compared(release, shop, "blocked")
    compared(release, shop, "inconclusive")
    page = console.get("/admin/")
    assert 'll-warning" data-key="Release “157.0.1” is blocked for shop"' in page.text
    assert cells.object_url(blocked) in page.text
    compared(release, shop)
    assert_shows(console.get("/admin/"), "Release “157.0.1” is waiting")
    again = compared(release, shop, "blocked")
    approved(shop, host, release=release)
    promotion_services.accept_regression(shop.owner, again, reason="Urgent.")
    assert_shows(console.get("/admin/"), "Release “157.0.1” is waiting")


def test_a_new_system_says_how_to_add_a_candidate(console, host):
    for model in (Release, Comparison, Canary, Promotion):
        page = console.open(model)
        assert "<code>loadline release add NAME BROWSER_PATH</code>" in page.text
        assert model is Release or cells.anchor(cells.url(Release), "Releases") in page.text


def test_only_the_blocked_gate_is_unfolded(console, shop, release):
    compared(release, shop, "blocked")
    page = console.open(release)
    assert [title for title in unfolded(page) if "gate" in title] == ["The gate for shop in local, from 156.0.1"]
    assert page_text(page).index("The gate for shop") < page_text(page).index("The gate for default")


@pytest.mark.parametrize(("differs", "order"), [(True, ["Output", "Figures"]), (False, ["Figures", "Output"])])
def test_outputs_come_first_when_they_differ(console, shop, release, differs, order):
    page = console.open(compared(release, shop, "blocked", differs=differs))
    assert [title for title in unfolded(page) if title in order] == order
    assert ("Its output differs. Pixels: 7.5% of the picture differs." in page_text(page)) == differs


def test_values_are_left_out_when_neither_side_has_any(console, shop, release):
    comparison = compared(release, shop, "blocked", differs=True, files=True)
    assert ">Values</h2>" in console.open(comparison).text
    comparison.files.filter(name="").update(key=default_storage.save("comparisons/none", ContentFile(b"{}")), bytes=2)
    shown = console.open(comparison).text
    assert (">Values</h2>" in shown, f">{PICTURE}</h2>" in shown) == (False, True)


def test_a_change_is_better_or_worse_and_never_negative():
    assert [interval_chart.format_change(change) for change in (-137, 11.8, -0.001)] == [
        "137 better",
        "11.8 worse",
        "0",
    ]
    spans = [interval_chart.format_interval(*interval) for interval in ((-150, -120), (-5, 11), (0, 4))]
    assert spans == ["120 to 150 better", "5 better to 11 worse", "0 to 4 worse"]

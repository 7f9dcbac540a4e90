"""The pure rules by which a replay matches elements, frames and field values."""

import pytest

from apps.browser.recorder import field_formats, input_actions, selector_ranking, target_frames
from apps.jobspec.recording import Recording
from tests.support.factories.recordings import down, export, on, up


@pytest.mark.parametrize(
    ("typed", "held"),
    [
        *[("1500", held) for held in ("1,500", "$1,500.00", "1.500,00 €", "1500 kg")],
        *[("1.5", "1.50"), ("1225", "12/25"), ("5550100", "+1 555-0100"), ("ab1 2cd", "AB12CD"), ("", "__/__")],
    ],
)
def test_a_field_may_format_its_text(typed, held):
    assert field_formats.is_formatted(typed, held)


@pytest.mark.parametrize(
    ("typed", "held"),
    [
        *[("1500", held) for held in ("", "1", "15000", "15001500", "0051")],
        *[("1.5", "15"), ("-5", "5"), ("!?", ""), ("", "old"), ("new", "oldnew")],
    ],
)
def test_another_text_is_not_a_format(typed, held):
    assert not field_formats.is_formatted(typed, held)


@pytest.mark.parametrize(
    ("kind", "selectors"),
    [
        ("attribute", ["#pay", "pierce/form > #pay", "[data-test='pay']", 'xpath///*[@id="pay"]', "#\\31 23"]),
        ("position", ["#list > li", "#list li.row", "li:nth-of-type(2)", 'xpath///*[@id="a"]/b', "[type=submit]"]),
        ("name", ["aria/Pay", 'aria/Pay[role="button"]']),
    ],
)
def test_what_a_selector_goes_by(kind, selectors):
    assert [
        candidate.kind for candidate in selector_ranking.rank_for_action([[selector] for selector in selectors])
    ] == [kind] * len(selectors)


def test_a_modifier_is_released_only_by_the_next_step_with_its_key():
    click = on("click", "a")
    steps = [down("Alt"), click, down("Alt"), down("Alt"), click, up("Alt"), down("Enter"), down("Meta")]
    assert input_actions.find_unreleased_modifiers(Recording.model_validate(export(*steps)).steps) == {1, 8}


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("https://pay.shop.co.uk/a", "https://shop.co.uk:8443/", True),
        ("https://ads.co.uk/", "https://shop.co.uk/", False),
        ("http://shop.example/", "https://shop.example/", False),
        ("http://10.1.0.1/", "http://10.2.0.1/", False),
        ("data:text/html,a", "data:text/html,b", False),
    ],
)
def test_sites(one, other, is_same):
    assert target_frames.is_same_site(one, other) is is_same

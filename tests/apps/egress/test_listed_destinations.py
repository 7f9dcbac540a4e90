"""Which destinations a route lists explicitly."""

import pytest

from apps.egress.listed_destinations import DestinationUnlisted, check_listed
from apps.egress.route_rules import RouteRules, check_target
from apps.egress.url_parsing import get_target


def is_listed(entry, host, field):
    rules, target = RouteRules(**{field: (entry,)}), get_target(f"https://{host}/")
    try:
        check_listed(rules, target, check_target(rules, target))
    except DestinationUnlisted:
        return False
    return True


@pytest.mark.parametrize("field", ["allow", "allow_private"])
@pytest.mark.parametrize(
    ("entry", "host", "expected"),
    [
        ("example.com", "example.com", True),
        ("*.example.com", "cdn.example.com", True),
        ("*.example.co.uk", "a.b.example.co.uk", True),
        ("*.internal", "wiki.internal", True),
        ("someone.github.io", "someone.github.io", True),
        ("*.com", "example.com", False),
        ("*.uk", "example.co.uk", False),
        ("*.co.uk", "example.co.uk", False),
        ("*.github.io", "someone.github.io", False),
        ("*.amazonaws.com", "bucket.s3.amazonaws.com", False),
        ("93.184.216.34", "93.184.216.34", True),
        ("93.184.0.0/16", "93.184.216.34", True),
        ("2606:2800::/32", "[2606:2800::1]", True),
        ("0.0.0.0/0", "93.184.216.34", False),
        ("0.0.0.0/1", "93.184.216.34", False),
        ("2000::/3", "[2606:2800::1]", False),
        ("64:ff9b::/96", "[64:ff9b::5db8:d822]", False),
    ],
)
def test_an_entry_that_amounts_to_the_open_internet_lists_nothing(entry, host, expected, field):
    assert is_listed(entry, host, field) == expected


def test_a_private_range_of_any_size_is_listed():
    assert is_listed("10.0.0.0/8", "10.2.3.4", "allow_private")


def test_an_entry_lists_only_its_port():
    assert not is_listed("example.com:8443", "example.com", "allow_private")

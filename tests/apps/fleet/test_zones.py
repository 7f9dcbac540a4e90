"""A host's zone."""

import pytest

from apps.core.errors import Invalid
from apps.fleet.models import Host
from tests.support.factories.records import add_host


def test_the_longest_kubernetes_node_name_is_a_zone(admin):
    node = ".".join(["node-" + "a" * 58] * 4)[:253]
    add_host("one", zone=node)
    assert Host.objects.get(name="one").zone == node
    with pytest.raises(Invalid, match=r"^--zone: A zone is up to 253"):
        add_host("two", zone=f"{node}a")

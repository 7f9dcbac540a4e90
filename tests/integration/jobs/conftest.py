import pytest

from tests.support.records import add_group


@pytest.fixture
def group(host):
    return add_group(host)

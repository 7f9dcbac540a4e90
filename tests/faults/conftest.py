import sys

import pytest

pytest.register_assert_rewrite("tests.faults.storm")


@pytest.fixture(scope="package", autouse=True)
def _linux():
    if sys.platform != "linux":
        pytest.skip("The fault suite reads /proc, and has the kernel stamp the site's requests.")

"""No generated request gets a server error, or a response that the OpenAPI schema does not allow."""

import pytest
from drf_spectacular.generators import SchemaGenerator

SUCCESSES = range(200, 300)


def assert_clean(run):
    assert not run.faults, "\n\n".join(f"{label}: {title}\n{report}" for (label, title), report in run.faults.items())
    paths = SchemaGenerator().get_schema(public=True)["paths"]
    operations = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert {
        label for label, counts in run.statuses.items() if any(status in SUCCESSES for status in counts)
    } == operations
    assert run.count(SUCCESSES) > run.count() / 4


@pytest.mark.timeout(900)
def test_a_few_requests_to_every_operation(generated):
    assert_clean(generated(phases=("examples", "fuzzing"), examples=5, seed=1))


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_every_boundary_and_many_requests(generated):
    assert_clean(generated(phases=("examples", "coverage", "fuzzing"), examples=50, seed=2))

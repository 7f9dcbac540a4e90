"""Tests that the OpenAPI schema describes real requests and responses."""

import pytest
from drf_spectacular.generators import SchemaGenerator
from jsonschema import Draft202012Validator

from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture
from tests.support.factories.records import Api, add_group, finish, submit


@pytest.fixture(scope="module")
def document():
    return SchemaGenerator().get_schema(public=True)


def operation(document, label):
    method, path = label.split()
    return document["paths"][f"/api/v1/{path}"][method.lower()]


def schema_errors(document, part, value):
    schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
    return [error.message for error in Draft202012Validator(schema).iter_errors(value)]


def test_it_is_the_same_each_time(document):
    assert SchemaGenerator().get_schema(public=True) == document
    created = operation(document, "POST routes")["requestBody"]
    assert created["content"]["application/json"]["schema"] == {"$ref": "#/components/schemas/RouteEntry"}


def test_a_change_needs_no_name_and_has_no_defaults(document):
    assert schema_errors(document, operation(document, "PATCH classes/{name}")["requestBody"], {"timeout_s": 5}) == []
    assert schema_errors(document, operation(document, "PATCH classes/{name}")["requestBody"], {"timeout_s": 0}) != []
    assert schema_errors(document, operation(document, "POST classes")["requestBody"], {"timeout_s": 5}) != []
    assert "default" not in document["components"]["schemas"]["PatchedClassEntry"]["properties"]["timeout_s"]


@pytest.mark.parametrize("name", ["recording", "secrets", "params", "diagnostics", "webhook"])
def test_a_field_of_a_job_is_described(document, name):
    assert document["components"]["schemas"]["JobRequest"]["properties"][name]["description"]


def test_a_file_that_is_json_is_described_as_json(document, admin, host):
    submit()
    job = finish(claim_job(add_group(host)), captures=[Capture("rows.json", "application/json", b'[{"a": 1}]')])
    response = Api(admin).call("GET", f"jobs/{job.pk}/artifacts/rows.json")
    for label in ("GET jobs/{id}/artifacts/{name}", "GET comparisons/{id}/files/{file}"):
        assert schema_errors(document, operation(document, label)["responses"]["200"], response.json()) == []


def test_readiness_is_described_down_to_its_fixes(document, admin):
    described = operation(document, "GET readiness")["responses"]["200"]
    body = Api(admin).call("GET", "readiness").json()
    assert schema_errors(document, described, body) == []
    del next(fix for item in body["items"] for finding in item["findings"] for fix in finding["fixes"])["how"]
    assert schema_errors(document, described, body) == ["'how' is a required property"]


def test_a_refusal_may_say_how_long_to_wait(document):
    responses = operation(document, "POST jobs")["responses"]
    assert [responses[status]["headers"]["Retry-After"]["schema"]["type"] for status in ("4XX", "5XX")] == [
        "integer"
    ] * 2

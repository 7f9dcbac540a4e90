"""Measurements, requests and limits through the API."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.capacity.limits import staleness
from apps.capacity.models import LimitRequest, Measurement
from apps.fleet.models import Breach, Host, Level, Restraint
from apps.policies.models import WorkloadClass
from tests.support.factories.evidence import approved, measured, requested
from tests.support.factories.records import PAGE, Api, add_class, add_host, add_user


@pytest.fixture
def api(admin, host):
    return Api(admin)


@pytest.fixture
def default(host):
    return WorkloadClass.objects.get(name="default")


def problem(response):
    return response.status_code, response.json()["code"], response.json().get("field")


def listed(api, path):
    return api.call("GET", path).json()["results"]


def limit_on_host(api):
    (limit,) = api.call("GET", "hosts/one").json()["limits"]
    return limit["per_host"], limit["basis"]


def test_a_measurement_compares_warm_contexts_on_request(api):
    add_class("shop", isolation="warm", representative={"url": PAGE})
    refused = api.call("POST", "measurements?confirm=true", {"class": "shop", "compare_warm": True})
    assert problem(refused) == (400, "invalid", "compare_warm")
    started = api.call("POST", "measurements?confirm=true", {"class": "default", "compare_warm": True}).json()
    assert (started["compare_warm"], started["warm_comparison"]) == (True, None)


def test_a_measurement_starts_once_it_is_confirmed_and_cancelling_returns_its_host(api):
    unconfirmed = api.call("POST", "measurements", {"class": "default", "quick": True})
    assert problem(unconfirmed)[:2] == (409, "confirmation_required")
    assert unconfirmed.json()["notices"][0] == "The host one will take no other work for 2 minutes at most."
    assert not Measurement.objects.exists()

    started = api.call("POST", "measurements?confirm=true", {"class": "default", "quick": True})
    document = started.json()
    assert (started.status_code, document["state"], document["quick"], document["steps"]) == (202, "waiting", True, [])
    assert api.get(started["Location"]).json() == document
    assert api.call("GET", "hosts/one").json()["reserved_for"] == "a measurement of default"
    assert [row["host"] for row in listed(api, "reservations?state=waiting")] == ["one"]
    assert problem(api.call("POST", "measurements?confirm=true", {"class": "default"}))[1] == "no_eligible_host"

    for _ in range(2):
        assert api.call("POST", f"measurements/{document['id']}/cancel").json()["state"] == "cancelled"
    assert api.call("GET", "hosts/one").json()["reserved_for"] is None


def test_classes_are_confirmed_together_only_after_each_was_measured(api, default, host):
    other, body = add_class("other", representative={"url": PAGE}), {"class": "default", "with": ["other"]}
    measured(default, host)
    assert problem(api.call("POST", "measurements?confirm=true", body))[1] == "evidence_missing"
    measured(other, host)
    assert api.call("POST", "measurements?confirm=true", body).json()["mix"] == {"default": 0.5, "other": 0.5}


def test_a_report_has_its_evidence_and_conditions_but_nothing_of_the_jobs_content(api, host):
    reports = add_class("reports", representative={"url": f"{PAGE}?key=private"})
    measurement = measured(reports, host, limit=6)
    response = Api(add_user("viewer", "viewer")).call("GET", f"measurements/{measurement.pk}")
    document = response.json()
    assert (document["class"], document["release"], document["shape"], document["recommended_limit"]) == (
        "reports",
        "156.0.1",
        host.shape,
        6,
    )
    assert {name: document[name] for name in measurement.document} == measurement.document
    assert (document["conditions"]["representative"], document["stale"]) == ("a page, screenshot", [])
    assert "private" not in response.text
    (summary,) = listed(api, "measurements?class=reports&state=conclusive")
    assert "steps" not in summary and summary.items() < document.items()
    assert listed(api, "measurements?class=default") == []


def test_the_html_report_is_a_download_that_can_run_nothing(api, default, host):
    measurement = measured(default, host, inconclusive="<script>alert(1)</script>")
    answer = api.call("GET", f"measurements/{measurement.pk}/report.html")
    assert answer["Content-Type"] == "text/html; charset=utf-8"
    assert answer["Content-Disposition"] == f'attachment; filename="measurement-{measurement.pk}.html"'
    assert answer["Content-Security-Policy"].startswith("sandbox; default-src 'none'")
    assert "&lt;script&gt;alert(1)" in answer.text


def test_a_limit_is_requested_approved_marked_stale_and_lowered(api, default, host):
    measurement, approver = measured(default, host, limit=6), Api(add_user("approver", "approver"))
    above = api.call("POST", "limit-requests", {"measurement": measurement.pk, "per_host": 7})
    assert problem(above) == (409, "above_evidence", "per_host")
    asked = api.call("POST", "limit-requests", {"measurement": measurement.pk, "on_margin_lost": "drain"}).json()
    assert (asked["state"], asked["per_host"], asked["replaces"]["per_host"]) == ("pending", 6, 4)
    assert problem(api.call("POST", f"limit-requests/{asked['id']}/approve"))[:2] == (403, "forbidden")
    assert limit_on_host(api) == (4, "provisional")

    decided = approver.call("POST", f"limit-requests/{asked['id']}/approve", {"comment": "Fine."}).json()
    assert (decided["state"], decided["decided_by"], decided["comment"]) == ("approved", "approver", "Fine.")
    assert listed(api, f"limit-requests?measurement={measurement.pk}") == [decided]
    limit = api.call("GET", f"limits/{decided['limit']}").json()
    assert (limit["request"], limit["approved_by"], limit["measurement"]) == (asked["id"], "approver", measurement.pk)
    assert (limit["on_margin_lost"], limit_on_host(api)) == ("drain", (6, "approved"))

    api.call("PATCH", "classes/default", {"representative": {"url": PAGE}})
    staleness.update_staleness()
    assert [change["cause"] for change in listed(api, "limits")[0]["stale"]] == ["representative"]
    assert problem(api.call("POST", "limit-requests", {"measurement": measurement.pk, "on_margin_lost": "reduce"}))[
        1
    ] == ("evidence_stale")
    (fell,) = api.call("POST", "classes/default/lower-limit?reason=slow", {"per_host": 2}).json()["results"]
    assert (fell["id"], fell["per_host"], limit_on_host(api)) == (limit["id"], 2, (2, "stale"))


def test_a_lowered_provisional_limit_cites_nothing_and_an_approval_ends_it(api, default, host):
    (fell,) = api.call("POST", "classes/default/lower-limit", {"per_host": 1}).json()["results"]
    assert (fell["basis"], fell["request"], fell["approved_by"]) == ("provisional", None, None)
    assert limit_on_host(api) == (1, "provisional")
    request = approved(default, host)
    assert [limit["id"] for limit in listed(api, "limits?in_force=false")] == [fell["id"]]
    assert [(limit["id"], limit["is_own_approval"]) for limit in listed(api, "limits?in_force=true")] == [
        (request.limit_id, True)
    ]


def test_a_decision_is_made_once_and_nothing_rewrites_it(api, default, host):
    measurement = measured(default, host)
    rejected, withdrawn = (f"limit-requests/{requested(measurement, per_host=count).pk}" for count in (5, 6))
    assert problem(api.call("POST", f"{rejected}/reject")) == (400, "invalid", "comment")
    assert api.call("POST", f"{rejected}/reject", {"comment": "Not yet."}).json()["state"] == "rejected"
    assert api.call("POST", f"{withdrawn}/withdraw").json()["state"] == "withdrawn"
    assert {problem(api.call("POST", f"{url}/approve"))[1] for url in (rejected, withdrawn)} == {"conflict"}
    paths = [rejected, f"measurements/{measurement.pk}", f"limits/{approved(default, host).limit_id}"]
    assert {api.call(how, url, {}).status_code for url in paths for how in ("PUT", "PATCH", "DELETE")} == {405}


def test_a_host_shows_the_figures_of_now_for_the_classes_that_may_run_on_it(api, default, host):
    add_class("apart", isolation="host")
    approved(default, host, limit=6)
    Breach.objects.create(host=host, workload_class=default, action="reduce")
    (limit,) = api.call("GET", "hosts/one").json()["limits"]
    assert (limit["class"], limit["per_host"], limit["is_margin_lost"]) == ("default", 3, True)
    assert [(breach["host"], breach["class"]) for breach in listed(api, "breaches?open=true")] == [("one", "default")]


@pytest.mark.parametrize("is_short", [False, True])
def test_a_host_that_an_incident_stops_has_lost_its_margin_only_if_memory_is_short(api, default, host, is_short):
    approved(default, host, limit=6)
    Restraint.objects.create(incident_id=1, host=host, level=Level.STOPPED)
    Host.objects.update(memory_available_bytes=1 if is_short else host.memory_bytes)
    (limit,) = api.call("GET", "hosts/one").json()["limits"]
    assert (limit["per_host"], limit["is_margin_lost"]) == (0, is_short)


def test_lists_take_no_more_queries_as_they_grow(api, default, host):
    def counts():
        for path in ("hosts", "measurements", "limit-requests", "limits", "reservations"):
            with CaptureQueriesContext(connection) as queries:
                assert listed(api, path)
            yield len(queries)

    approved(default, host)
    before = list(counts())
    for name in ("two", "three"):
        approved(add_class(name), add_host(name))
    assert (list(counts()), Host.objects.count()) == (before, 3)


def test_bad_input_names_its_field_and_changes_nothing(api, default, host):
    measurement = measured(default, host)
    request = f"limit-requests/{requested(measurement, per_host=5).pk}"
    texts = ["5", "true", "[]", r'"a\u0000"', r'"\ud800"', f'"{"a" * 3000}"']
    counts = ['"2"', "true", "1.5", "0", "-1", "1e999", "9" * 30, "{}"]
    shares = ['"0.2"', "1e999", "-1e999", "9" * 400, "-1", "1"]
    names = dict.fromkeys(["class", "host", "region", "release"], (*texts, '""', '"missing"'))
    figures = {"per_host": counts, "per_group": counts}
    terms = figures | {"emergency_memory": shares, "on_margin_lost": texts, "reason": texts}
    cases = [
        ("measurements?confirm=true", {"class": '"default"'}, names | {"quick": ["1"], "with": ['"a"', '["missing"]']}),
        ("limit-requests", {"measurement": measurement.pk}, terms | {"measurement": [*counts, "999999"]}),
        (f"{request}/approve", {}, {"comment": texts}),
        (f"{request}/reject", {}, {"comment": texts}),
        (f"{request}/withdraw", {}, {}),
        (f"measurements/{measurement.pk}/cancel", {}, {}),
        ("classes/default/lower-limit", {}, figures | {"ceiling": counts}),
    ]
    for path, good, bad in cases:
        for field, values in (bad | {"unknown": ["1"]}).items():
            for value in values:
                body = "{" + ",".join(f'"{name}":{text}' for name, text in (good | {field: value}).items()) + "}"
                assert problem(api.call("POST", path, body)) == (400, "invalid", field), (path, body[:100])
        for body in ("[]", "null", "{", '{"per_host": NaN}'):
            assert problem(api.call("POST", path, body))[:2] == (400, "invalid"), (path, body)
    for query in ("limits?class=a%00", "limits?in_force=1", "limit-requests?measurement=1.5", "breaches?hots=one"):
        assert problem(api.call("GET", query)) == (400, "invalid", query.partition("?")[2].partition("=")[0])
    assert listed(api, f"limit-requests?measurement={'9' * 30}") == listed(api, "limits") == []
    assert (Measurement.objects.count(), LimitRequest.objects.get().state) == (1, "pending")


def test_the_openapi_document_describes_the_steps_of_a_measurement_and_not_those_of_a_job(db, client):
    schemas = client.get("/api/v1/schema").json()["components"]["schemas"]
    report = schemas["CapacityReport"]["properties"]
    assert {"id", "class", "recommended_limit", "stale"} < report.keys()
    step = schemas[report["steps"]["items"]["$ref"].rpartition("/")[2]]
    assert {"concurrency", "jobs_per_s"} < step["properties"].keys()

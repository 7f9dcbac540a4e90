"""The on-call API and commands, and who may use each."""

import io
import json

import pytest
from django.db import transaction

from apps.core.errors import Conflict, Forbidden, Invalid, NotFound
from apps.core.models import Event
from apps.incidents import periods
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, Incident
from tests.apps.capacity.support import queue_jobs
from tests.apps.incidents.support import (
    go_silent,
    group_on,
    move_time_back,
    report_resources,
    run_cycles,
    show_recovery,
    verified,
)
from tests.apps.incidents.support import short_of_memory as short
from tests.support.commands import command
from tests.support.factories.records import PAGE, Api, add_class, add_host, add_user, claim_all, finish, submit

OPERATORS = {"operator", "admin"}
WITH_A_ROLE = OPERATORS | {"viewer", "submitter", "approver", "owner", "other_owner"}
OF_THE_CLASS = OPERATORS | {"owner", "approver"}
READABLE = ("status", "readiness", "classes/reports/why", "readings", "alerts", "alerts/{alert}", "incidents")
TABLE = [
    *(
        (f"GET {path}", None, WITH_A_ROLE)
        for path in (*READABLE, "incidents/{on_host}", "incidents/{on_host}/export.md")
    ),
    ("GET /metrics", None, WITH_A_ROLE),
    ("POST incidents", {"class": "other", "reason": "Slow."}, OPERATORS | {"other_owner"}),
    ("POST incidents", {"host": "one", "reason": "Slow."}, OPERATORS),
    ("POST incidents/{on_host}/notes", {"text": "Seen."}, OF_THE_CLASS),
    ("POST incidents/{on_class}/notes", {"text": "Seen."}, OF_THE_CLASS),
    ("POST incidents/{on_class}/review", {"reason": "Mended."}, OPERATORS | {"owner"}),
    ("POST incidents/{declared}/review", {"reason": "Mended."}, OPERATORS),
    ("POST incidents/{on_host}/authorise", {}, OF_THE_CLASS),
]


def test_each_role_has_exactly_its_access(admin, host):
    users = {name: add_user(name, name) for name in ("viewer", "approver", "operator")}
    users |= {name: add_user(name) for name in ("owner", "other_owner", "roleless")} | {"admin": admin}
    reports = add_class("reports", owner="owner", representative={"url": PAGE})
    add_class("other", owner="other_owner")
    users["submitter"] = add_user("submitter", submits_to=["reports"])
    submit("reports")
    finish(*claim_all(group_on(host)))
    go_silent(two := add_host("two"))
    ids = {
        "on_host": verified(host).pk,
        "on_class": incident_services.declare(admin, reports, "Slow.").pk,
        "declared": incident_services.declare(admin, two, "Gone.").pk,
        "alert": Alert.objects.get().pk,
    }
    clients = {name: Api(user) for name, user in users.items()} | {"anonymous": Api(admin)}
    clients["anonymous"].defaults.clear()
    actual, intended, events = {}, {}, Event.objects.count()
    for operation, body, allowed in TABLE:
        method, path = operation.format(**ids).split()
        for name, client in clients.items():
            with transaction.atomic():
                status = (client.get(path) if path == "/metrics" else client.call(method, path, body)).status_code
                assert status < 300 or Event.objects.count() == events, f"{name} was refused {operation} too late"
                transaction.set_rollback(True)
            actual[operation, str(body), name] = "allowed" if status < 300 else status
            refusal = 401 if name == "anonymous" else 403
            intended[operation, str(body), name] = "allowed" if name in allowed else refusal
    assert actual == intended


def test_an_incident_by_rest(admin, host):
    api = Api(admin)
    opened = api.call("POST", "incidents", {"host": "one", "reason": "Smoke."})
    assert (opened.status_code, opened.json()["restraint"], opened.json()["opened_by"]) == (201, "stopped", "admin")
    path = f"incidents/{opened.json()['id']}"
    assert api.call("POST", f"{path}/authorise", {}).json()["code"] == "recovery_not_shown"
    assert api.call("POST", f"{path}/notes", {"text": "Looking."}).json()["timeline"][-1]["text"] == "Looking."
    assert api.call("POST", f"{path}/review", {"reason": "Toast."}).json()["state"] == "recovering"
    assert api.call("POST", f"{path}/review", {"reason": "Toast."}).status_code == 409
    show_recovery(host)
    closed = api.call("POST", f"{path}/authorise").json()
    assert (closed["state"], closed["authorised_by"], closed["restraint"]) == ("closed", "admin", None)
    exported = api.call("GET", f"{path}/export.md", Accept="text/markdown")
    assert (exported["Content-Type"], "| Authorised by | admin |" in exported.text) == (
        "text/markdown; charset=utf-8",
        True,
    )


def test_listings_filter(admin, host):
    short(host)
    go_silent(add_host("two"))
    run_cycles(readings=periods.SUMMARY)
    expected = {
        "incidents?open=true&host=one&cause=memory&state=containing&state=held": 1,
        "incidents?open=false": 0,
        "incidents?class=default": 0,
        "alerts?state=open&kind=silence&host=two": 1,
        "alerts?host=one": 0,
        "readings?scope=host&subject=one&is_summary=false": 2,
        "readings?is_summary=true&after=2020-01-01T00:00:00Z": 1,
    }
    assert {path: len(Api(admin).call("GET", path).json()["results"]) for path in expected} == expected


@pytest.mark.parametrize(
    ("operation", "body", "status"),
    [
        ("POST incidents", {"reason": "Slow."}, 400),
        ("POST incidents", {"class": "default", "host": "one", "reason": "Slow."}, 400),
        ("POST incidents", {"host": "none", "reason": "Slow."}, 400),
        ("POST incidents", {"class": "default", "reason": " "}, 400),
        ("POST incidents", {"class": "default", "reason": "\0"}, 400),
        ("POST incidents", {"host": "one", "reason": "Again."}, 409),
        ("POST incidents/{}/notes", {"text": "a" * 100_000}, 400),
        ("POST incidents/{}/notes", {"text": "\x1b[2J"}, 400),
        ("POST incidents/{}/review", {}, 400),
        ("POST incidents/0/authorise", {}, 404),
        ("DELETE incidents/{}", None, 405),
        ("GET incidents/99999999999999999999999", None, 404),
        ("GET incidents?stat=held", None, 400),
        ("GET readings?subject=%00", None, 400),
        ("GET classes/none/why", None, 404),
        ("GET classes/%00/why", None, 404),
    ],
)
def test_bad_input_is_refused(admin, host, operation, body, status):
    method, path = operation.format(incident_services.declare(admin, host, "Smoke.").pk).split()
    assert Api(admin).call(method, path, body).status_code == status


def test_status_goes_from_healthy_to_down(admin, host):
    def status():
        document = json.loads(command("status", "--json"))
        assert document.keys() == (by_rest := Api(admin).call("GET", "status").json()).keys()
        assert (document["summary"], document["summary"] in command("status")) == (by_rest["summary"], True)
        return document["health"], document["summary"]

    group_on(host), group_on(two := add_host("two"))
    run_cycles()
    assert status() == ("healthy", "2 hosts available, with no alert and no incident.")
    move_time_back(periods.to_seconds(periods.SUMMARY))
    assert status()[0] == "unknown"
    run_cycles()
    incident = short(two)
    assert status() == ("degraded", "1 incident open; 1 host short of memory.")
    assert f"Incident {incident.pk}" in command("status")
    report_resources(host, 0.01)
    assert status() == ("down", "Every host is short of memory.")


def test_status_and_why_say_what_a_backlog_waits_for(admin, host):
    assert command("why", "default") == "No job is waiting.\n"
    queue_jobs(7)
    finish(claim_all(group_on(host))[0])
    claim_all(group_on(host))
    run_cycles()
    move_time_back(2)
    [class_status] = Api(admin).call("GET", "status").json()["classes"]
    assert [class_status[field] for field in ("running", "limit", "queued", "basis")] == [4, 4, 2, "provisional"]
    assert class_status["why"] == json.loads(command("why", "default", "--json"))
    assert class_status["why"] == Api(admin).call("GET", "classes/default/why").json()
    headline = "100% of the wait is for a slot; more hosts would help."
    assert headline in command("status") and headline in command("why", "default")


def test_an_incident_by_commands(admin, host):
    assert command("incident") == "No incident is open.\n"
    number = json.loads(command("incident", "open", "--class", "default", "--reason", "[bold]Slow", "--json"))["id"]
    command("incident", "note", number, "[/red] stays")
    assert f"Incident {number}" in command("incident", "list")
    command("incident", "review", number, "--reason", "Mended.")
    assert all(text in command("incident", "show", number) for text in ("[bold]Slow", "[/red] stays", "not yet"))
    show_recovery(host)
    add_user("on-call", "operator")
    command("incident", "authorise", number, "--as", "on-call", "--comment", "Fine.")
    assert json.loads(command("incident", "--json")) == {"results": []}
    [closed] = json.loads(command("incident", "list", "--all", "--json"))["results"]
    assert (closed["state"], closed["authorised_by"]) == ("closed", "on-call")
    exported = command("incident", "export", number)
    assert exported.startswith(f"# Incident {number}: Opened by hand: class default\n")
    assert json.loads(command("incident", "export", number, "--json"))["markdown"] == exported


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        ("status --as roleless", Forbidden),
        ("why default --as roleless", Forbidden),
        ("why none", Invalid),
        ("incident list --as roleless", Forbidden),
        ("incident show 0", NotFound),
        ("incident open --host one --reason Slow --as viewer", Forbidden),
        ("incident authorise {}", Conflict),
    ],
)
def test_a_refused_command_still_prints_one_document(host, words, refusal):
    add_user("roleless"), add_user("viewer", "viewer")
    with pytest.raises(refusal) as raised:
        command(*words.format(short(host).pk).split(), "--json", out=(out := io.StringIO()))
    assert (json.loads(out.getvalue())["error"]["code"], Incident.objects.count()) == (raised.value.code, 1)

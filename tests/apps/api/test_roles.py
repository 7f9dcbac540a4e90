"""Test every role against every operation of the API."""

import base64
import re

import pytest
from django.db import transaction
from drf_spectacular.generators import SchemaGenerator

from apps.core.auth import tokens
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.fleet.models import Breach
from apps.identities import credentials
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture
from apps.notifications.models import Delivery, Reason
from apps.notifications.queue import backlog, dispatch
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from tests.apps.capacity.planner.test_plans_and_peaks import peak_of, schedule
from tests.apps.incidents.test_api import TABLE as ON_CALL
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, begun, requested
from tests.support.factories.records import PAGE, Api, add_class, add_group, add_host, add_user, finish, submit
from tests.support.factories.rollouts import candidate, compared, comparing, evidenced, place_of
from tests.support.servers.tls import make_ca

# `author` submitted the jobs, and `colleague` may submit to the same class.
WITH_A_ROLE = {
    "viewer",
    "author",
    "colleague",
    "other_submitter",
    "owner",
    "other_owner",
    "approver",
    "operator",
    "admin",
}
ADMIN = {"admin"}
MANAGERS = {"owner", "admin"}
SUBMITTERS = MANAGERS | {"author", "colleague"}
READERS = MANAGERS | {"author"}
APPROVERS = MANAGERS | {"approver"}
OPERATORS = ADMIN | {"operator"}
CONTROLS = ("pause", "resume", "drain")

JOB = {"class": "reports", "url": PAGE}
RECURRING = {"name": "nightly", "class": "reports", "cron": "0 3 * * *", "job": JOB}
SUBSCRIPTION = {"name": "ops", "events": ["job.failed"], "webhook": PAGE}
APPROVAL = {"profile": "spare", "class": "reports", "region": "local", "release": "156.0.1"}
ONE_OF = {
    "jobs": "{done}",
    "hosts": "one",
    "groups": "{group}",
    "leases": "{lease}",
    "releases": "156.0.1",
    "comparisons": "{blocked}",
    "canaries": "{canary}",
    "promotions": "{promotion}",
    "events": "{event}",
    "approvals": "{approval}",
    "regions": "spare",
    "routes": "spare",
    "profiles": "spare",
    "isolation-policies": "spare",
    "classes": "reports",
    "identities": "shop",
    "recurring-jobs": "nightly",
    "users": "viewer",
    "provider-groups": "spare",
    "subscriptions": "ops",
    "deliveries": "{delivery}",
    "measurements": "{measurement}",
    "limit-requests": "{request}",
    "limits": "{limit}",
    "reservations": "{reservation}",
    "breaches": "{breach}",
    "capacity/peaks": "{peak}",
}
PKCS12 = base64.b64encode(make_ca().issue_client().pkcs12()).decode()

TABLE = [
    *((f"GET {listing}", None, WITH_A_ROLE) for listing in [*ONE_OF, "tokens"]),
    *((f"GET {listing}/{one}", None, WITH_A_ROLE) for listing, one in ONE_OF.items()),
    *((f"POST {route}", JOB, SUBMITTERS) for route in ("jobs", "screenshot", "pdf", "content")),
    ("GET jobs/{done}/input", None, READERS),
    ("GET jobs/{done}/artifacts/page.pdf", None, READERS),
    ("POST jobs/{queued}/cancel", None, READERS | {"operator"}),
    ("POST jobs/{failed}/retry", None, READERS | {"operator"}),
    ("POST jobs/retry", {"class": "reports"}, SUBMITTERS | {"operator"}),  # each submitter gets their own
    ("POST jobs/batch", [JOB], SUBMITTERS),
    ("POST recurring-jobs", RECURRING | {"name": "new"}, MANAGERS),
    ("PATCH recurring-jobs/nightly", {"enabled": False}, MANAGERS),
    ("PATCH recurring-jobs/nightly", {"job": JOB}, MANAGERS),  # also as a right guess
    ("DELETE recurring-jobs/nightly", None, MANAGERS),
    ("GET recurring-jobs/nightly/status", None, WITH_A_ROLE),
    *((f"POST classes/reports/{control}", None, MANAGERS | OPERATORS) for control in CONTROLS),
    *((f"POST hosts/one/{control}", None, OPERATORS) for control in (*CONTROLS, "retire")),
    *((f"POST groups/{{group}}/{control}", None, OPERATORS) for control in CONTROLS),
    ("POST measurements?confirm=true", {"class": "reports"}, MANAGERS | OPERATORS),
    ("POST measurements/{running}/cancel", None, MANAGERS | OPERATORS),
    ("GET measurements/{measurement}/report.html", None, WITH_A_ROLE),
    ("POST limit-requests", {"measurement": "{measurement}", "on_margin_lost": "divert"}, APPROVERS | OPERATORS),
    ("POST limit-requests/{request}/approve", None, APPROVERS),
    ("POST limit-requests/{request}/reject", {"comment": "Not yet."}, APPROVERS),
    ("POST limit-requests/{request}/withdraw", None, {"operator"}),  # who asked for it
    ("POST classes/reports/lower-limit", {"per_host": 1}, APPROVERS | OPERATORS),
    ("GET releases/157/gate", None, WITH_A_ROLE),
    ("POST releases/157/compare?confirm=true", {"class": "reports"}, MANAGERS | OPERATORS),
    *(
        (f"POST releases/157/{action}", {"class": "reports"}, APPROVERS)
        for action in ("approve-profiles", "canary", "promote?confirm=true")
    ),
    ("POST releases/157/rollback", None, APPROVERS | OPERATORS),
    ("POST releases/rollback", None, APPROVERS | OPERATORS),
    ("POST releases/158/discard", None, ADMIN),
    ("POST comparisons/{comparing}/cancel", None, MANAGERS | OPERATORS),
    ("POST comparisons/{blocked}/accept", {"reason": "A security fix."}, {"owner"}),
    ("GET comparisons/{blocked}/files/{file}", None, MANAGERS),
    ("POST canaries/{canary}/stop", None, APPROVERS | OPERATORS),
    ("POST capacity/plan", {"per_host_rate": 220, "peak_rate": 440}, WITH_A_ROLE),
    ("GET capacity/autoscale?region=local", None, WITH_A_ROLE),
    ("GET capacity/hosts/one/removal", None, WITH_A_ROLE),
    ("POST capacity/peaks", peak_of("reports", 1, in_s=86_400), MANAGERS | OPERATORS),
    ("DELETE capacity/peaks/{peak}", None, MANAGERS | OPERATORS),
    ("POST subscriptions", SUBSCRIPTION | {"name": "new"}, ADMIN),
    ("PATCH subscriptions/ops", {"enabled": False}, ADMIN),
    ("PATCH subscriptions/ops", {"webhook": PAGE}, ADMIN),  # also as a right guess
    ("DELETE subscriptions/ops", None, ADMIN),
    ("GET subscriptions/ops/status", None, WITH_A_ROLE),
    ("POST subscriptions/ops/test", None, OPERATORS),
    *((f"{method} subscriptions/ops/secret", None, ADMIN) for method in ("GET", "POST")),
    *((f"{method} webhook-secret", None, WITH_A_ROLE) for method in ("GET", "POST")),  # each gets their own
    ("DELETE subscriptions/ops/secret/previous", None, ADMIN),
    ("DELETE webhook-secret/previous", None, WITH_A_ROLE),
    ("POST deliveries/{delivery}/resend", None, OPERATORS),
    ("POST deliveries/{own_delivery}/resend", None, READERS | {"operator"}),
    ("POST deliveries/resend", {}, WITH_A_ROLE),  # each sends those that they may
    ("POST deliveries/resend", {"subscription": "ops"}, OPERATORS),
    ("POST tokens", {}, WITH_A_ROLE),
    ("POST tokens", {"user": "author"}, {"author", "admin"}),
    ("GET tokens/{token}", None, {"author", "admin"}),
    ("POST tokens/{token}/revoke", None, {"author", "admin"}),
    ("POST approvals", APPROVAL, APPROVERS),
    ("POST approvals/{approval}/revoke", None, APPROVERS),
    *(
        (f"POST {kind}", {"name": "new"}, ADMIN)
        for kind in ("regions", "isolation-policies", "profiles", "classes", "users", "provider-groups")
    ),
    ("POST routes", {"name": "new", "region": "local"}, ADMIN),
    *(
        (f"DELETE {kind}/spare", None, ADMIN)
        for kind in ("regions", "routes", "isolation-policies", "profiles", "classes", "provider-groups")
    ),
    ("PATCH regions/spare", {}, WITH_A_ROLE),  # a region has nothing to change
    ("PATCH routes/default", {"allow_private": ["localhost:3000"]}, ADMIN),
    ("GET routes/default/stats", None, WITH_A_ROLE),
    ("PATCH isolation-policies/spare", {"require_sandbox": True}, ADMIN),
    ("PATCH profiles/spare", {"locale": "es-ES"}, ADMIN),
    ("PATCH profiles/spare", {"approved": [{"class": "reports", "region": "local", "release": "156"}]}, APPROVERS),
    ("PATCH classes/reports", {"timeout_s": 5}, MANAGERS),
    ("PATCH classes/reports", {"owner": "viewer"}, ADMIN),
    ("PATCH classes/reports", {"route": "spare"}, ADMIN),
    ("PATCH classes/reports", {"isolation": "instance"}, ADMIN),
    ("GET classes/reports/history", None, WITH_A_ROLE),
    ("PATCH users/viewer", {"roles": ["admin"]}, ADMIN),
    ("PATCH provider-groups/spare", {"roles": ["admin"]}, ADMIN),
    ("POST identities", {"name": "new", "class": "reports"}, MANAGERS),
    ("PATCH identities/shop", {}, WITH_A_ROLE),  # nor has an identity
    ("DELETE identities/shop", None, MANAGERS),
    ("GET identities/shop/status", None, WITH_A_ROLE),
    (
        "PUT identities/shop/session",
        {"cookies": [{"name": "a", "value": "1", "domain": "a.example", "path": "/"}]},
        MANAGERS,
    ),
    ("DELETE identities/shop/session", None, MANAGERS),
    ("POST identities/shop/allow-login", None, MANAGERS),
    ("PUT identities/shop/secrets/pin", {"value": "another value"}, MANAGERS),
    ("DELETE identities/shop/secrets/pin", None, MANAGERS),
    ("PUT identities/shop/certificate", {"origins": ["https://b.example"], "certificate": PKCS12}, MANAGERS),
    ("DELETE identities/shop/certificate", None, MANAGERS),
]


def roll_out(admin, reports, host):
    """A class at each stage, and a host of its own for the comparison that has not ended."""
    good, slow = candidate("157", host), candidate("158", host)
    tried, moved = (add_class(name, owner="owner") for name in ("tried", "moved"))
    for workload_class in (reports, tried, moved):
        evidenced(good, workload_class, host)
    blocked = compared(slow, reports, "blocked", files=True)
    approved(reports, host, release=slow)
    return {
        "blocked": blocked.pk,
        "file": blocked.files.filter(is_shown=True).first().pk,
        "canary": canaries.start(admin, place_of(tried), good).pk,
        "promotion": promotion_services.promote(admin, good, moved).done[0].pk,
        "comparing": comparing(candidate("159", add_host("three")), reports)[0].pk,
    }


def give_up_deliveries(admin):
    save_entry("subscriptions", admin, SUBSCRIPTION)
    dispatch.dispatch_events()
    backlog.give_up(Delivery.objects.all(), Reason.TOO_OLD)
    return {"delivery": Delivery.objects.get(job=None).pk, "own_delivery": Delivery.objects.exclude(job=None).get().pk}


@pytest.fixture
def world(admin, host, monkeypatch):
    # A request that waits gives its connection back, which here would end the test's transaction.
    monkeypatch.setattr("django.db.close_old_connections", lambda: None)
    users = {name: add_user(name, name) for name in ("viewer", "approver", "operator")}
    users |= {name: add_user(name) for name in ("owner", "other_owner", "roleless")} | {"admin": admin}
    reports, _ = add_class("reports", owner="owner"), add_class("other", owner="other_owner")
    users |= {name: add_user(name, submits_to=["reports"]) for name in ("author", "colleague", "disabled")}
    users["other_submitter"] = add_user("other_submitter", submits_to=["other"])
    for kind in ("regions", "isolation_policies", "profiles", "provider_groups"):
        save_entry(kind, admin, {"name": "spare"})
    save_entry("routes", admin, {"name": "spare", "region": "local"})
    shop = save_entry("identities", admin, {"name": "shop", "class": "reports"})
    credentials.set_secret(admin, shop, "pin", "a value")
    credentials.set_certificate(admin, shop, ["https://a.example"], PKCS12.encode())
    credentials.import_session(admin, shop, b"a.example\tFALSE\t/\tFALSE\t0\ta\t1\n")

    save_entry("recurring_jobs", admin, RECURRING)
    failed = submit("reports", user=users["author"], webhook=PAGE)
    job_transitions.fail_queued(failed, Failure(ErrorKind.NETWORK, "refused", "Refused."))
    submit("reports", user=users["author"])
    claimed = claim_job(add_group(host))
    ids = {
        "done": finish(claimed, captures=[Capture("page.pdf", "application/pdf", b"%PDF")]).pk,
        "queued": submit("reports", user=users["author"]).pk,
        "failed": failed.pk,
        "peak": schedule(Api(admin), "reports", 1)["id"],
        "group": claimed.lease.group_id,
        "lease": claimed.lease.pk,
        "event": Event.objects.latest("pk").pk,
        "approval": reports.approvals.get().pk,
        "token": tokens.issue(admin, users["author"])[0].pk,
    }
    ids |= give_up_deliveries(admin) | roll_out(admin, reports, host)
    save_entry("classes", admin, {"name": "spare"})
    evidence, running = approved(reports, host), begun(reports, add_host("two"))
    ids |= {
        "measurement": evidence.measurement_id,
        "limit": evidence.limit_id,
        "request": requested(evidence.measurement, by=users["operator"], on_margin_lost="drain").pk,
        "running": running.pk,
        "reservation": running.reservation_id,
        "breach": Breach.objects.create(host=running.host, workload_class=reports, action="reduce").pk,
    }
    clients = {name: Api(user) for name, user in users.items()}
    save_entry("users", admin, {"name": "disabled", "active": False})
    clients["anonymous"] = Api(admin)
    clients["anonymous"].defaults.clear()
    return clients, ids


def test_each_role_has_exactly_its_access(world):
    clients, ids = world
    actual, intended = {}, {}
    for operation, body, allowed in TABLE:
        method, path = operation.format(**ids).split()
        cites = {"measurement": ids["measurement"]} if body and "measurement" in body else None
        for name, client in clients.items():
            with transaction.atomic():
                events = Event.objects.count()
                response = client.call(method, path, body | cites if cites else body)
                status = response.status_code
                if path == "jobs/batch" and status == 200:
                    status = response.json()["results"][0]["status"]
                assert status < 300 or Event.objects.count() == events, f"{name} was refused {operation} too late"
                transaction.set_rollback(True)
            actual[operation, str(body), name] = "allowed" if status < 300 else status
            hidden = path.startswith("tokens/") and name in WITH_A_ROLE
            refusal = 401 if name in ("anonymous", "disabled") else 404 if hidden else 403
            intended[operation, str(body), name] = "allowed" if name in allowed else refusal
    assert actual == intended


def test_a_service_account_does_all_that_an_admin_does_but_what_needs_a_person(world, admin):
    _, ids = world
    client = Api(save_entry("users", admin, {"name": "robot", "service": True, "roles": ["admin"]}))
    refused = set()
    for operation, body, allowed in TABLE:
        method, path = operation.format(**ids).split()
        cites = {"measurement": ids["measurement"]} if body and "measurement" in body else None
        with transaction.atomic():
            response = client.call(method, path, body | cites if cites else body)
            transaction.set_rollback(True)
        if response.status_code >= 300 and "robot is a service account" in response.text:
            refused.add(operation)
        else:
            assert (response.status_code < 300) == ("admin" in allowed), operation
    assert refused == {
        *(f"POST limit-requests/{{request}}/{action}" for action in ("approve", "reject")),
        *(f"POST releases/157/{action}" for action in ("approve-profiles", "canary", "promote?confirm=true")),
        "POST comparisons/{blocked}/accept",
        "POST approvals",
        "PATCH profiles/spare",  # with `approved`
        "POST classes",  # with no person as its owner
        "PATCH classes/reports",  # with another owner
        "POST tokens",  # a person's
        "POST users",
        "PATCH users/viewer",
        "POST provider-groups",
        *(f"{verb} provider-groups/spare" for verb in ("PATCH", "DELETE")),
    }


def test_the_tables_have_every_operation():
    rows, missing = [row[0] for row in (*TABLE, *ON_CALL)], []
    for path, operations in SchemaGenerator().get_schema(public=True)["paths"].items():
        pattern = re.sub(r"\{\w+\}", "[^/]+", path.removeprefix("/api/v1/"))
        for method in operations:
            if not any(re.fullmatch(f"{method.upper()} {pattern}([?].*)?", row) for row in rows):
                missing.append(f"{method} {path}")
    assert missing == []

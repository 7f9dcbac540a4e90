"""Each role's access to every URL of the console.

Every URL name is in the READS or the ACTIONS of exactly one `test_*roles.py` in this folder.
"""

import copy
import io
import json
from importlib import import_module
from pathlib import Path

import pytest
from django.contrib import admin as django_admin
from django.contrib.auth.models import User
from django.db import transaction
from django.urls import URLResolver, reverse

from apps.capacity.planner import peaks
from apps.core.auth import tokens
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.identities import credentials
from apps.identities.models import Identity
from apps.jobs.controls import Control, apply
from apps.policies.models import Release
from controlplane import urls  # noqa: F401 (it registers the pages)
from tests.apps.capacity.planner.test_plans_and_peaks import peak_of
from tests.apps.console.incident_records import add_alert, add_incident
from tests.apps.console.support import ConsoleClient, form_values, run_job
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, begun, measured, requested
from tests.support.factories.records import PAGE, add_class, add_group, add_host, add_user, submit
from tests.support.servers.tls import make_ca

ADMIN = {"admin"}
MANAGERS = ADMIN | {"owner"}
APPROVERS = MANAGERS | {"approver"}
OPERATORS = ADMIN | {"operator"}
READERS = MANAGERS | {"its_submitter"}
ANY_ROLE = READERS | {"viewer", "submitter", "other_submitter", "other_owner", "approver", "operator"}
OUTSIDERS = {"no_role", "disabled", "signed_out"}
NOBODY = set()

FAILURE = Failure(ErrorKind.APPLICATION, "http_error", "It answered 500.")
PASSWORD = "a long and rare password"
PKCS12 = make_ca().issue_client().pkcs12()
SESSION = json.dumps({"cookies": [{"name": "a", "value": "b", "domain": "site.example", "path": "/"}]}).encode()
RELEASE = "156.0.1"
RECURRING = {"name": "nightly", "class": "shop", "cron": "0 3 * * *", "job": {"url": PAGE}}
PEAK = peak_of("shop", 1, in_s=86_400)

PAGES = {
    "fleet_peak": "peak",
    "jobs_job": "job",
    "jobs_lease": "lease",
    "jobs_recurringjob": "recurring",
    "core_event": "event",
    "fleet_host": "host",
    "fleet_group": "group",
    "fleet_limit": "limit",
    "incidents_incident": "incident",
    "incidents_alert": "alert",
    "capacity_measurement": "measurement",
    "capacity_limitrequest": "request",
    "policies_release": "release",
    "policies_workloadclass": "workload_class",
    "policies_isolationpolicy": "isolation",
    "policies_profile": "profile",
    "policies_profileapproval": "approval",
    "policies_route": "route",
    "policies_region": "region",
    "identities_identity": "identity",
    "auth_user": "its_submitter",
    "policies_providergroup": "provider_group",
}
READS = {
    # URL name: its arguments, and the roles that may read it
    "index": ([], ANY_ROLE),
    "fleet_host_map": ([], ANY_ROLE),
    **{f"{page}_changelist": ([], ANY_ROLE) for page in [*PAGES, "core_token"]},
    **{f"{page}_change": ([row], ANY_ROLE) for page, row in PAGES.items()},
    "core_token_change": (["token"], ADMIN | {"its_submitter"}),
    **{f"capacity_measurement_{view}": (["measurement"], ANY_ROLE) for view in ("json", "html")},
    **{f"fleet_peak_{view}": ([], ANY_ROLE) for view in ("plan", "autoscale")},
    "jobs_job_artifact": (["job", "artifact"], READERS),
}
ACTIONS = {
    # URL name: its arguments, the form data, and the roles that succeed
    "jobs_job_cancel": (["queued"], {}, READERS | {"operator"}),
    "jobs_job_retry": (["failed"], {}, READERS | {"operator"}),
    "jobs_recurringjob_add": ([], RECURRING | {"name": "new", "job": json.dumps(RECURRING["job"])}, MANAGERS),
    "jobs_recurringjob_edit": (["recurring"], {"cron": "0 4 * * *"}, MANAGERS),
    "jobs_recurringjob_delete": (["recurring"], {}, MANAGERS),
    **{f"policies_workloadclass_{view}": (["workload_class"], {}, MANAGERS | OPERATORS) for view in ("pause", "drain")},
    "policies_workloadclass_resume": (["paused_class"], {}, MANAGERS | OPERATORS),
    **{f"fleet_host_{view}": (["host"], {}, OPERATORS) for view in ("pause", "drain", "retire")},
    "fleet_host_resume": (["paused_host"], {}, OPERATORS),
    **{f"fleet_group_{view}": (["group"], {}, OPERATORS) for view in ("pause", "drain")},
    "fleet_group_resume": (["paused_group"], {}, OPERATORS),
    "policies_workloadclass_measure": (["workload_class"], {}, MANAGERS | OPERATORS),
    "policies_workloadclass_lower": (["workload_class"], {"per_host": 1}, APPROVERS | OPERATORS),
    "capacity_measurement_cancel": (["running_measurement"], {}, MANAGERS | OPERATORS),
    "capacity_measurement_request": (["measurement"], {}, APPROVERS | OPERATORS),
    "capacity_limitrequest_approve": (["request"], {}, APPROVERS - {"owner"}),
    "capacity_limitrequest_reject": (["request"], {"comment": "Not now."}, APPROVERS),
    "capacity_limitrequest_withdraw": (["request"], {}, {"owner"}),
    "policies_workloadclass_add": ([], {"name": "new"}, ADMIN),
    "policies_workloadclass_edit": (["workload_class"], {"weight": 2}, MANAGERS),
    "policies_workloadclass_function": (["workload_class"], {"function": "reports:run"}, OPERATORS),
    "policies_workloadclass_delete": (["unused_class"], {}, ADMIN),
    "policies_isolationpolicy_add": ([], {"name": "new"}, ADMIN),
    "policies_isolationpolicy_edit": (["isolation"], {"boundary": "host"}, ADMIN),
    "policies_isolationpolicy_delete": (["isolation"], {}, ADMIN),
    "policies_profile_add": ([], {"name": "new"}, ADMIN),
    "policies_profile_edit": (["profile"], {"locale": "de"}, ADMIN),
    "policies_profile_delete": (["profile"], {}, ADMIN),
    "policies_profileapproval_add": (
        [],
        {"profile": "spare", "workload_class": "shop", "region": "local", "release": RELEASE},
        APPROVERS,
    ),
    "policies_profileapproval_revoke": (["approval"], {}, APPROVERS),
    "policies_route_add": ([], {"name": "new", "region": "local"}, ADMIN),
    "policies_route_edit": (["route"], {"max_jobs": 2}, ADMIN),
    "policies_route_delete": (["route"], {}, ADMIN),
    "policies_region_add": ([], {"name": "new"}, ADMIN),
    "policies_region_delete": (["region"], {}, ADMIN),
    "identities_identity_add": ([], {"name": "new", "class": "shop"}, MANAGERS),
    "identities_identity_delete": (["identity"], {}, MANAGERS),
    "identities_identity_allow_login": (["identity"], {}, MANAGERS),
    "identities_identity_import": (["identity"], {"file": SESSION}, MANAGERS),
    "identities_identity_forget": (["identity", "session"], {}, MANAGERS),
    "identities_identity_set_secret": (["identity"], {"key": "pin", "value": "1234"}, MANAGERS),
    "identities_identity_delete_secret": (["identity", "secret"], {}, MANAGERS),
    "identities_identity_set_certificate": (["identity"], {"certificate": PKCS12, "origins": "a.example"}, MANAGERS),
    "identities_identity_delete_certificate": (["identity", "certificate"], {}, MANAGERS),
    "policies_providergroup_add": ([], {"name": "new"}, ADMIN),
    "policies_providergroup_edit": (["provider_group"], {"roles": ["admin"]}, ADMIN),
    "policies_providergroup_delete": (["provider_group"], {}, ADMIN),
    "auth_user_add": ([], {"name": "new"}, ADMIN),
    "auth_user_edit": (["its_submitter"], {"roles": ["admin"]}, ADMIN),
    "auth_user_delete": (["its_submitter"], {}, NOBODY),
    "auth_user_password": (
        ["its_submitter"],
        {"current": PASSWORD, "password": PASSWORD * 2, "again": PASSWORD * 2},
        ADMIN | {"its_submitter"},
    ),
    "fleet_peak_add": ([], PEAK, MANAGERS | OPERATORS),
    "fleet_peak_delete": (["peak"], {}, MANAGERS | OPERATORS),
    "core_token_add": ([], {}, ANY_ROLE),
    "core_token_revoke": (["token"], {}, ADMIN | {"its_submitter"}),
}
MORE_ROWS = [
    ("jobs_job", "queued"),
    ("jobs_job", "failed"),
    ("policies_workloadclass", "paused_class"),
    ("capacity_measurement", "running_measurement"),
    ("fleet_host", "paused_host"),
    ("fleet_group", "paused_group"),
]
WITHOUT_A_FORM = {
    "jobs_job_cancel",
    "capacity_measurement_cancel",
    "capacity_limitrequest_withdraw",
    "identities_identity_allow_login",
}
FOR_ANY_OWNER = {"fleet_peak_add", "identities_identity_add", "jobs_recurringjob_add", "policies_profileapproval_add"}
"""These ask for the class, so the owner of any class gets the form."""
TESTED_WITH_SIGNING_IN = {"login", "logout", "not_found", "sso_start", "sso_callback"}


@pytest.fixture
def url_of(admin, host):
    """Create a user for each role and a row for each page, and return a function that builds their URLs."""
    add_user("owner")
    add_user("other_owner")
    shop = add_class("shop", owner="owner")
    add_class("other", owner="other_owner")
    for role in ("viewer", "approver", "operator"):
        add_user(role, role)
    add_user("submitter", submits_to=["shop"])
    add_user("other_submitter", submits_to=["other"])
    its_submitter = add_user("its_submitter", submits_to=["shop"])
    its_submitter.set_password(PASSWORD)
    its_submitter.save()
    # Django's `is_staff` and `is_superuser` alone give no access.
    User.objects.create_user("no_role", is_staff=True)
    User.objects.create_superuser("disabled", is_active=False)

    group = add_group(host)
    job = run_job(group, "shop", user=its_submitter)
    identity = save_entry("identities", admin, {"name": "account", "class": "shop"})
    credentials.import_session(admin, identity, SESSION)
    credentials.set_secret(admin, identity, "password", "hunter2")
    certificate = credentials.set_certificate(admin, identity, ["https://site.example"], PKCS12)
    Identity.objects.update(needs_login=True)
    spare = {"isolation": "isolation_policies", "profile": "profiles", "route": "routes", "region": "regions"}
    rows = {name: save_entry(key, admin, {"name": "spare"}) for name, key in spare.items()} | {
        "job": job,
        "provider_group": save_entry("provider_groups", admin, {"name": "spare"}),
        "failed": run_job(group, "shop", user=its_submitter, outcome={"failure": FAILURE}),
        "recurring": save_entry("recurring_jobs", admin, RECURRING),
        "queued": submit("shop", user=its_submitter),
        "artifact": job.artifacts.get(),
        "lease": job.leases.get(),
        "event": Event.objects.last(),
        "host": host,
        "peak": peaks.schedule(admin, peaks.PeakRequest.model_validate(PEAK)),
        "group": group,
        "release": Release.objects.default(),
        "workload_class": shop,
        "unused_class": add_class("unused", owner="owner"),
        "approval": shop.approvals.get(),
        "identity": identity,
        "session": identity.sessions.get(),
        "its_submitter": its_submitter,
        "token": tokens.issue(admin, its_submitter)[0],
    }
    first = approved(shop, host, terms={"per_host": 4})
    rows |= {
        "incident": add_incident(add_host("troubled")),
        "alert": add_alert(shop),
        "limit": first.limit,
        "measurement": first.measurement,
        "request": requested(measured(shop, host), per_host=5),
        "running_measurement": begun(shop, add_host("three")),
    }
    paused = {"class": add_class("held", owner="owner"), "host": add_host("two"), "group": add_group(host)}
    for name, target in paused.items():
        apply(admin, target, Control.PAUSE)
        rows[f"paused_{name}"] = target
    keys = {name: row.pk for name, row in rows.items()} | {"secret": "password", "certificate": certificate.fingerprint}
    return lambda name, arguments: reverse(f"admin:{name}", args=[keys[argument] for argument in arguments])


def console_of(role):
    console = ConsoleClient(User.objects.filter(username=role).first())
    console.cookies["loadline_csrf"] = "t" * 32
    return console


def as_sent(form, typed):
    sent = form | typed | {"csrfmiddlewaretoken": "t" * 32}
    return {name: io.BytesIO(value) if isinstance(value, bytes) else value for name, value in sent.items()}


def filled_in(url, typed):
    return as_sent(form_values(console_of("admin").get(url)), typed)


def assert_refused(response, role, name):
    if role in OUTSIDERS:
        assert response.url.startswith("/admin/login/"), (role, name)
    else:
        assert response.status_code == (404 if name.startswith("core_token") else 403), (role, name)


def test_the_tables_have_every_url():
    def names(patterns):
        for pattern in patterns:
            yield from names(pattern.url_patterns) if isinstance(pattern, URLResolver) else [pattern.name]

    files = [import_module(f"{__package__}.{file.stem}") for file in Path(__file__).parent.glob("test_*roles.py")]
    tested = [name for module in files for name in (*module.READS, *module.ACTIONS)]
    assert sorted(names(django_admin.site.get_urls())) == sorted([*tested, *TESTED_WITH_SIGNING_IN])


def test_each_role_reads_exactly_its_pages(url_of):
    for role in sorted(ANY_ROLE | OUTSIDERS):
        console = console_of(role)
        for name, (arguments, allowed) in READS.items():
            response = console.get(url_of(name, arguments))
            if role in allowed:
                assert response.status_code == 200, (role, name)
            else:
                assert_refused(response, role, name)


def test_each_role_takes_exactly_its_actions(url_of):
    """Each role submits its own form. A role that gets no form submits the admin's."""
    consoles = {role: console_of(role) for role in sorted(ANY_ROLE | OUTSIDERS)}
    logged = Event.objects.count()
    for name, (arguments, typed, allowed) in ACTIONS.items():
        url = url_of(name, arguments)
        admins_form = form_values(consoles["admin"].get(url))
        for role, console in consoles.items():
            with transaction.atomic():
                cookies, page = copy.deepcopy(console.cookies), console.get(url)
                response = console.post(
                    url, as_sent(form_values(page) if page.status_code == 200 else admins_form, typed)
                )
                done_by = list(Event.objects.order_by("id")[logged:].values_list("actor", flat=True))
                if role in allowed:
                    assert response.status_code in (200, 302), (role, name)
                    assert set(done_by) - {""} == {role}, (role, name)  # follow-up events have no actor
                else:
                    assert_refused(response, role, name)
                    assert not done_by, (role, name)
                    if name not in WITHOUT_A_FORM and not (role == "other_owner" and name in FOR_ANY_OWNER):
                        assert_refused(page, role, name)
                transaction.set_rollback(True)
            console.cookies = cookies  # a new password gave it a new session, which has been rolled back


def test_nothing_changes_by_get_or_without_the_csrf_token(url_of):
    logged = Event.objects.count()
    console = console_of("admin")
    for name, (arguments, typed, _) in ACTIONS.items():
        url = url_of(name, arguments)
        console.get(url, sent := filled_in(url, typed))
        assert console.post(url, sent | {"csrfmiddlewaretoken": ""}).status_code == 403, name
    for name, (arguments, _) in READS.items():
        assert console.post(url_of(name, arguments), {"csrfmiddlewaretoken": "t" * 32}).status_code == 405, name
    assert Event.objects.count() == logged


@pytest.mark.parametrize("role", ["viewer", "operator", "other_owner", "owner"])
def test_pages_offer_no_action_that_would_be_refused(url_of, role):
    console = console_of(role)
    pages = "".join(str(console.get(url_of(name, arguments)).content) for name, (arguments, _) in READS.items())
    for page, row in MORE_ROWS:
        pages += console.get(url_of(f"{page}_change", [row])).text
    for name, (arguments, _, allowed) in ACTIONS.items():
        if arguments:
            assert (f'"{url_of(name, arguments)}"' in pages) == (role in allowed), name
        if name.startswith(("fleet_host", "fleet_group")):
            assert (f'"{url_of(name, arguments)}?from=fleet"' in pages) == (role in allowed), name

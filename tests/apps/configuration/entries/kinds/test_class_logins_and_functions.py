"""Tests of the `login` and `function` fields of a class."""

import pytest

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core.errors import Forbidden, Invalid
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.identities import credentials
from apps.identities.models import Identity
from apps.jobs.lifecycle import attempt_finish, attempt_progress
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.support.entries import save_entry
from tests.support.factories.records import PAGE, Api, add_class, add_group, add_user, finish, submit

CLASSES = ENTRY_KINDS["classes"]
LOGIN = {"url": PAGE, "logged_out": "#password", "steps": [{"do": "fill", "selector": "#password", "secret": "pw"}]}
FAILED = Failure(ErrorKind.APPLICATION, "login_required", "The login failed.", permanent=True)


def change(actor, **fields):
    return save_entry("classes", actor, {"name": "reports", **fields})


def run_python(admin, **fields):
    return Api(admin).call("POST", "jobs", {"class": "reports", **fields})


@pytest.fixture
def owner(host):
    user = add_user("owner")
    add_class("reports", owner="owner")
    return user


def test_only_an_operator_registers_python_and_changes_nothing_else_by_it(owner):
    operator = add_user("operator", "operator")
    with pytest.raises(Forbidden):
        change(owner, function="reports:run")
    for more in ({"weight": 9}, {"safe_to_rehearse": True}, {"login": LOGIN | {"check_url": PAGE}}):
        with pytest.raises(Forbidden):
            change(operator, function="reports:run", **more)
    assert change(operator, function=" reports.monthly:run ").function == "reports.monthly:run"
    assert change(operator, function=None).function == ""


@pytest.mark.parametrize("path", ["reports", "reports.py", "../x:run", "os:system('x')", "a:b:c", ""])
def test_a_function_is_an_import_path_and_never_code(admin, owner, path):
    with pytest.raises(Invalid, match="function"):
        change(admin, function=path)


def test_params_go_to_a_class_with_a_function_and_nothing_else_does(admin, owner):
    assert run_python(admin, params={}).json()["field"] == "params"
    change(admin, function="reports:run")
    assert run_python(admin, params={"month": 7}).status_code == 202
    for job in ({"url": PAGE}, {"params": {}, "url": PAGE}, {"params": {}, "html": "<p>"}, {"params": [1]}):
        assert run_python(admin, **job).json()["field"] == "params"
    with pytest.raises(Invalid, match=r"representative\.params"):
        change(admin, representative={"url": PAGE})
    assert change(admin, representative={"params": {"month": 7}}).representative == {"params": {"month": 7}}


def test_python_shares_a_browser_with_no_other_class(admin, owner, host):
    change(admin, function="reports:run")
    run_python(admin, params={})
    other = submit()
    shared, own = add_group(host), add_group(host, "class:reports")
    claims = [claim_job(own), claim_job(shared), claim_job(own), claim_job(shared)]
    assert claims[2:] == [None, None]
    assert (claims[0].spec.function, claims[1].lease.job) == ("reports:run", other)


def test_a_job_does_not_run_as_something_else_when_the_function_has_changed(admin, owner, host):
    job = submit("reports")
    change(admin, function="reports:run")
    assert claim_job(add_group(host, "class:reports")) is None
    job.refresh_from_db()
    assert job.error_code == "function_changed"


@pytest.mark.parametrize(
    ("login", "field"),
    [
        ({"url": PAGE, "steps": LOGIN["steps"]}, "login: Give `logged_in`"),
        ({"url": PAGE, "logged_in": "#out"}, "login: Give the `steps`"),
        (LOGIN | {"url": None}, "login: No page"),
        (LOGIN | {"logged_out": {}}, "login.logged_out"),
        (LOGIN | {"steps": [{"do": "tap"}]}, r"login.steps\[0\]"),
    ],
)
def test_a_login_that_is_not_whole_is_refused_by_its_field(owner, login, field):
    with pytest.raises(Invalid, match=field):
        change(owner, login=login)


def test_a_login_is_for_its_owner_to_see(owner):
    row = change(owner, login=LOGIN)
    assert CLASSES.to_entry_for(owner, row)["login"] == LOGIN
    assert "login" not in CLASSES.to_entry_for(add_user("viewer", "viewer"), row)
    assert PAGE not in str(list(Event.objects.values_list("data")))


@pytest.mark.parametrize("mended_by", ["secret", "word"])
def test_after_a_failed_login_no_job_tries_until_a_person_acts(owner, host, mended_by):
    change(owner, login=LOGIN)
    identity = Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get(name="reports"))
    first, second = (submit("reports", identity="shop") for _ in range(2))
    group = add_group(host)
    claimed = claim_job(group)
    assert claimed.spec.is_session_in_doubt
    assert finish(claimed, failure=FAILED, login_failed=True).error_code == "login_required"

    assert claim_job(group) is None
    second.refresh_from_db()
    assert (second.error_code, second.attempt_count) == ("login_required", 0)
    assert Event.objects.get(kind="identity.needs_login").data == {"class": "reports", "job": str(first.pk)}
    assert Api(owner).call("GET", "identities/shop/status").json()["needs_login"]

    if mended_by == "secret":
        credentials.set_secret(owner, identity, "pw", "a-new-password")
    else:
        assert Api(owner).call("POST", "identities/shop/allow-login").status_code == 204
    submit("reports", identity="shop")
    assert claim_job(group).spec.login


def test_two_logins_without_an_answer_stop_the_third_and_an_accepted_one_clears_the_count(owner, host):
    change(owner, login=LOGIN, attempts=1)
    identity = Identity.objects.create(name="shop", workload_class=WorkloadClass.objects.get(name="reports"))
    states = []
    for is_accepted in (False, True, False, False):
        submit("reports", identity="shop")
        claimed = claim_job(group := add_group(host))
        attempt_progress.record_login_attempt(claimed)
        if is_accepted:
            finish(claimed, logged_in=True)
        attempt_finish.close_group(group, "worker_died")
        with pytest.raises(attempt_progress.LeaseLost):
            attempt_progress.record_login_attempt(claimed)
        identity.refresh_from_db()
        states.append(identity.needs_login)
    assert states == [False, False, False, True]

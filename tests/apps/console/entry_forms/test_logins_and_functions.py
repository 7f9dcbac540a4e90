"""Editing a class's login and its Python function."""

import io
import json
import re

import pytest

from apps.console.components import cells
from apps.core.failures import ErrorKind, Failure
from apps.identities.models import Identity
from apps.jobs.models import Artifact, Job, RecurringJob
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import Capture
from apps.policies.models import WorkloadClass
from tests.apps.console.entry_forms.test_policy_forms import get_stored, save_entry
from tests.apps.console.pages.jobs.test_try_job import curl_arguments, tried
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text, run_job
from tests.support.factories.recordings import change, export, navigate, on, up
from tests.support.factories.records import PAGE, add_class, add_group, add_user, finish

CONSENT = {"do": "click", "selector": "#consent"}
USER = {"do": "fill", "selector": "#user", "value": "buyer"}
PASSWORD = {"do": "fill", "selector": "#password", "secret": "password", "frame": "#box"}
BUTTON = {"do": "click", "selector": "button"}
CODE = {"do": "fill", "selector": "#code", "secret": "code"}
LOGIN = {
    "logged_out": {"selector": "#password", "title": "Sign in"},
    "url": PAGE,
    "steps": [CONSENT, USER, PASSWORD, BUTTON, CODE],
}
USUAL = {"by": "steps", "url": PAGE, "user": "#user", "password": "#pin", "button": "button", "logged_out": "#pin"}


def recorded(field="#Password"):
    steps = [change("buyer", "#name"), change("tell", field), up("t"), change("telltale", field, "text/telltale")]
    return io.BytesIO(json.dumps(export(navigate(PAGE), *steps, on("click", "button"))).encode())


def edit(console, typed, login=None):
    return console.fill(
        save_entry("classes", login=login), "edit", {f"login.{name}": value for name, value in typed.items()}
    )


def secrets_typed():
    return [
        step.get("secret") for step in get_stored("classes")["login"]["recording"]["steps"] if step["type"] == "change"
    ]


def test_the_usual_login_needs_no_json_and_reads_back_in_words(console):
    shown = page_text(console.get(edit(console, USUAL | {"logged_in.text": "<b>Sign out"}).url))
    assert get_stored("classes")["login"] == {
        "url": PAGE,
        "logged_out": "#pin",
        "logged_in": {"text": "<b>Sign out"},
        "steps": [
            {"do": "fill", "selector": "#user", "secret": "user"},
            {"do": "fill", "selector": "#pin", "secret": "password"},
            BUTTON,
        ],
    }
    assert "element #pin Logged in, if a page has text <b>Sign out" in shown
    assert "1. Types the secret user into #user 2. Types the secret password into #pin 3. Clicks button" in shown
    assert "Login as JSON" not in shown
    assert "#pin" not in ConsoleClient(add_user("operator", "operator")).open(WorkloadClass.objects.get(name="it")).text


@pytest.mark.parametrize(
    ("typed", "differences"),
    [
        ({"check_url": PAGE}, {"check_url": PAGE}),
        ({"logged_out": "", "logged_out.url": "/login"}, {"logged_out": {"title": "Sign in", "url": "/login"}}),
        ({"user": "#mail"}, {"steps": [CONSENT, USER | {"selector": "#mail"}, PASSWORD, BUTTON, CODE]}),
        ({"user.secret": "code", "user": "#code"}, {"steps": [CONSENT, CODE, PASSWORD, BUTTON, CODE]}),
        ({"password.secret": "pin"}, {"steps": [CONSENT, USER, PASSWORD | {"secret": "pin"}, BUTTON, CODE]}),
        ({"user": "", "button": ""}, {"steps": [CONSENT, PASSWORD, CODE]}),
    ],
    ids=str,
)
def test_a_field_changes_its_own_part_of_a_login(console, typed, differences):
    assert edit(console, typed, LOGIN).status_code == 302
    assert get_stored("classes")["login"] == LOGIN | differences


def test_a_renamed_secret_is_renamed_in_every_step_that_types_it(console):
    again = PASSWORD | {"selector": "#again"}
    edit(console, {"password.secret": "pin"}, LOGIN | {"steps": [PASSWORD, again, CODE]})
    assert [step["secret"] for step in get_stored("classes")["login"]["steps"]] == ["pin", "pin", "code"]


def test_steps_come_around_the_password_and_a_login_can_be_taken_away(console):
    edit(console, {"user": "#code", "user.secret": "code", "button": "button"}, LOGIN | {"steps": [CONSENT, PASSWORD]})
    assert get_stored("classes")["login"]["steps"] == [CONSENT, CODE, PASSWORD, BUTTON]
    edit(console, {"by": ""}, LOGIN)
    assert get_stored("classes")["login"] is None


def test_a_recordings_password_is_swapped_for_a_secret(console):
    assert edit(console, {"by": "recording", "recording": recorded()}, LOGIN).status_code == 302
    assert secrets_typed() == [None, "password", "password"]
    assert "tell" not in json.dumps(get_stored("classes")["login"])
    row = WorkloadClass.objects.get(name="it")
    assert "Types a fixed text into #name 3. Types the secret password into #Password" in page_text(console.open(row))
    assert console.fill(row, "edit", {"login.user.secret": "mail", "login.password.secret": "pin"}).status_code == 302
    assert secrets_typed() == ["mail", "pin", "pin"]
    console.fill(row, "edit", {"login.by": "steps"})
    assert [step["selector"] for step in get_stored("classes")["login"]["steps"]] == ["#name", "#Password"]


def test_a_recording_whose_password_is_not_found_is_not_stored(console):
    typed = {"by": "recording", "logged_out": "#p"}
    refused = edit(console, typed | {"recording": recorded("#p")})
    assert "Those that type are: 2 #name, 3 #p, 5 #p." in field_errors(refused)["login.password"]
    assert ("telltale" in refused.text, get_stored("classes")["login"]) == (False, None)
    edit(console, typed | {"recording": recorded("#p"), "password": "5", "user": "#name"})
    assert secrets_typed() == ["user", "password", "password"]


def test_a_recording_whose_user_is_not_found_would_log_every_identity_in_as_one(console):
    typed = {"by": "recording", "logged_out": "#p"}
    assert (
        "Say which step types the user" in field_errors(edit(console, typed | {"recording": recorded()}))["login.user"]
    )
    edit(console, typed | {"recording": recorded(), "user.secret": ""})
    assert secrets_typed() == [None, "password", "password"]


def test_a_field_before_the_password_is_not_taken_for_it(console):
    steps = [navigate(PAGE), change("buyer", "#passwordless-email"), change("telltale", "#p")]
    upload = io.BytesIO(json.dumps(export(*steps)).encode())
    refused = edit(console, {"by": "recording", "logged_out": "#p", "recording": upload, "user.secret": ""})
    assert "Say which step types the password" in field_errors(refused)["login.password"]
    assert get_stored("classes")["login"] is None


@pytest.mark.parametrize(
    ("typed", "field"),
    [
        ({"password": ""}, "login.password"),
        ({"password.secret": ""}, "login.password.secret"),
        ({"logged_out": ""}, "login.by"),
        ({"url": "ftp://site.example"}, "login.url"),
        ({"check_url": "ftp://site.example"}, "login.check_url"),
        ({"by": "recording"}, "login.recording"),
        (
            {
                "by": "recording",
                "recording": io.BytesIO(b'{"steps": [1, {"type": "dance"}]}'),
                "user": "",
                "password": "",
            },
            "login.recording",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_of_a_login_lands_on_its_field(console, typed, field):
    assert field_errors(edit(console, USUAL | typed)).keys() == {field}


def test_a_stale_form_keeps_the_steps_that_someone_else_added(console):
    page = console.open(save_entry("classes", login=LOGIN | {"steps": [PASSWORD]}), "edit")
    save_entry("classes", login=LOGIN)
    asked = console.send(page, {"login.check_url": PAGE})
    assert "Someone has changed this login" in page_text(asked)
    console.send(asked)
    assert get_stored("classes")["login"] == LOGIN | {"check_url": PAGE}


def test_an_operator_registers_a_function_and_the_owner_gives_its_params(admin):
    owner, operator = ConsoleClient(add_user("owner")), ConsoleClient(add_user("operator", "operator"))
    row = save_entry("classes", owner="owner", representative={"url": PAGE, "wait_for": "#a", "output": "pdf"})
    assert not form_values(owner.open(row, "edit")).keys() & {"function", "representative.params"}
    assert field_errors(operator.fill(row, "function", function="no path")).keys() == {"function"}
    assert "Python function reports:run" in page_text(
        operator.get(operator.fill(row, "function", function="reports:run").url)
    )
    page = owner.get(owner.fill(row, "edit", {"representative.params": "{}"}).url)
    assert get_stored("classes")["representative"] == {"output": "pdf", "params": {}}
    assert "Calls the function with {}" in page_text(page)
    assert "representative.url" not in form_values(owner.open(row, "edit"))
    assert field_errors(owner.fill(row, "edit", {"representative.params": "[1]"})).keys() == {"representative.params"}

    owner.fill(RecurringJob, "add", {"name": "it", "class": "it", "cron": "0 3 * * *", "job.params": '{"a": 1}'})
    assert get_stored("recurring_jobs")["job"] == {"params": {"a": 1}}
    operator.fill(row, "function", function="")
    owner.fill(row, "edit", {"representative.url": PAGE})
    assert get_stored("classes")["representative"] == {"output": "pdf", "url": PAGE}


def test_a_function_is_tried_with_params_and_diagnostics(console, host):
    assert 'value="params"' not in console.open(Job, "try").text
    save_entry("classes", function="reports:run")
    assert field_errors(console.fill(Job, "try", {"class": "it"})).keys() == {"params"}
    asked = {"params": {"month": 7}, "diagnostics": ["console", "failed_requests"]}
    page = tried(console, asked | {"class": "it", "source": "params", "params": '{"month": 7}', "output.type": ""})
    assert json.loads(curl_arguments(page)[-1]) == {"class": "it"} | asked
    assert (form_values(page)["source"], form_values(page)["diagnostics"]) == ("params", asked["diagnostics"])

    kept = [Capture("console.json", "application/json", b'["<i>"]'), Capture("trace.zip", "application/zip", b"PK")]
    finish(claims.claim_job(add_group(host, "class:it")), captures=kept)
    Artifact.objects.update(purpose="diagnostic")
    assert re.search('"<i>".*playwright show-trace trace.zip', page_text(console.get(page.wsgi_request.path)))


def test_an_identity_that_needs_a_login_waits_for_its_owner(console, host):
    owner, viewer = ConsoleClient(add_user("owner")), ConsoleClient(add_user("viewer", "viewer"))
    shop = add_class("shop", owner="owner")
    first, _, _ = (Identity.objects.create(name=name, workload_class=shop, needs_login=name != "c") for name in "abc")
    failure = Failure(ErrorKind.APPLICATION, "login_required", "It showed the form.")
    job = run_job(add_group(host), "shop", outcome={"failure": failure})
    assert "Its identity is not logged in It showed the form. What to do: Open the job's" in page_text(
        console.open(job)
    )
    assert "2 identities of shop need a login" in page_text(owner.get("/admin/"))
    assert "need a login" not in page_text(viewer.get("/admin/"))
    assert page_text(viewer.open(Identity, state="needs_login")).count("shop Needs a login") == 2
    assert "Ask the class's owner, owner." in page_text(viewer.open(first))

    token = {"csrfmiddlewaretoken": form_values(owner.open(first))["csrfmiddlewaretoken"]}
    assert "A login has failed" not in page_text(
        owner.get(owner.post(cells.object_url(first, "allow_login"), token).url)
    )
    assert "The identity b needs a login" in page_text(owner.get("/admin/"))


TOTP = {"do": "fill", "selector": "#code", "totp": "totp"}
VERIFY = {"do": "click", "selector": "#verify"}


def test_a_one_time_code_is_added_to_a_form_login_and_then_moved_and_removed(console):
    def typed_steps(values):
        row = WorkloadClass.objects.get(name="it")
        assert console.fill(row, "edit", {f"login.{name}": value for name, value in values.items()}).status_code == 302
        return get_stored("classes")["login"]["steps"][1:]

    shown = page_text(console.get(edit(console, USUAL | {"code": "#code", "code.button": "#verify"}).url))
    assert "4. Types a one-time code from the secret totp into #code 5. Clicks #verify" in shown
    password, renamed = {"do": "fill", "selector": "#pin", "secret": "password"}, TOTP | {"totp": "seed"}
    assert typed_steps({"code.secret": "seed"}) == [password, BUTTON, renamed, VERIFY]
    assert typed_steps({"code.place": "beside_password"}) == [password, renamed, BUTTON]
    assert typed_steps({"user": "#mail"}) == [password, renamed, BUTTON]
    assert typed_steps({"code.place": ""}) == [password, BUTTON, renamed]
    assert typed_steps({"code": ""}) == [password, BUTTON]


@pytest.mark.parametrize(
    ("typing", "expected"),
    [
        ([change("48", "#d0"), change("481516", "#d0")], [{"value": ""}, {"totp": "totp"}]),
        ([change("4", f"#d{at}") for at in range(6)], [{"totp": "totp", "digit": at + 1} for at in range(6)]),
    ],
)
def test_a_recordings_code_is_swapped_for_a_one_time_code(console, typing, expected):
    def texts():
        steps = get_stored("classes")["login"]["recording"]["steps"][1:]
        return [{name: step[name] for name in step.keys() & {"value", "secret", "totp", "digit"}} for step in steps]

    file = io.BytesIO(json.dumps(export(navigate(PAGE), change("telltale", "#Password"), *typing)).encode())
    assert edit(console, {"by": "recording", "recording": file, "code": "#d0"}, LOGIN).status_code == 302
    assert texts() == [{"secret": "password"}, *expected]
    console.fill(WorkloadClass.objects.get(name="it"), "edit", {"login.code.secret": "seed"})
    assert texts()[1:] == [text | {"totp": "seed"} if "totp" in text else text for text in expected]

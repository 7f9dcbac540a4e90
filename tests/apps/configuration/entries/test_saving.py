"""Tests of validating, authorising, saving and logging policy entries."""

import pytest
from django.contrib.auth.models import User

from apps.configuration.entries.kinds.routes import allow_destination
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, Invalid, ProfileNotApproved, TooLarge
from apps.core.models import Event
from apps.policies import audit, profile_approvals
from apps.policies.models import Route, WorkloadClass
from apps.policies.passwords import set_password
from tests.apps.configuration.support import get_entry, refusal, save
from tests.support.entries import save_entry
from tests.support.factories.records import PAGE, add_class, add_user, create_system, submit
from tests.support.racing import race

PROXY = "http://crawler:hunter2@proxy.example:3128"


@pytest.mark.parametrize(
    ("key", "built_in"),
    [("routes", "default"), ("profiles", "default"), ("classes", "default"), ("isolation_policies", "context")],
)
def test_an_entry_has_the_defaults_of_its_model(admin, key, built_in):
    save(admin, key, "new")
    new = get_entry(key, "new")
    assert {field for field in new if new[field] != get_entry(key, built_in)[field]} <= {"name", "representative"}


def test_every_column_of_a_class_has_a_place_in_its_entry():
    apart = {"mode", "id", "name", "owner", "isolation", "profile", "changed_limits", "function"}
    assert {field.name for field in WorkloadClass._meta.fields} - apart == set(ENTRY_KINDS["classes"].columns.values())


def test_a_field_left_out_is_kept_and_null_clears(admin):
    save(admin, "classes", "c", queue={"max_jobs": 5, "max_age_s": 9}, objectives={"p95_s": 2}, limits={"steps": 3})
    row = save(admin, "classes", "c", queue={"max_jobs": 6}, objectives={"p95_s": None})
    assert (row.queue_max_jobs, row.queue_max_age_s, row.objective_p95_s, row.limits.steps) == (6, 9, None, 3)
    assert save(admin, "classes", "c", limits=None).changed_limits == {}
    assert refusal(Invalid, admin, "classes", "c", route=None) == "route: Must be text."


def test_a_change_logs_who_why_and_what_and_a_repeat_logs_nothing(admin):
    for _ in range(2):
        save_entry("classes", admin, {"name": "default", "queue": {"max_jobs": 7}, "weight": 1}, reason="Smaller")
    event = Event.objects.get(kind="class.changed")
    assert (event.subject, event.actor) == ("default", "admin")
    assert event.data == {"reason": "Smaller", "changes": {"queue.max_jobs": {"from": 1000, "to": 7}}}
    assert audit.get_class_history(WorkloadClass.objects.get())[0] == event


def test_the_log_says_that_private_values_changed_and_no_more(admin):
    for word in ("hunter2", "hunter3"):
        save(admin, "routes", "r", proxy=f"http://crawler:{word}@proxy.example:3128")
        save(admin, "classes", "c", representative={"url": f"{PAGE}?token={word}"})
        save(admin, "users", "u", email=f"{word}@example.com")
    changed = [event.data["changes"] for event in Event.objects.filter(kind__endswith=".changed")]
    assert [diff["from"] != diff["to"] for fields in changed for diff in fields.values()] == [True] * 3
    log = str(list(Event.objects.values_list("data")))
    assert "hunter" not in log and "crawler" not in log
    assert audit.fingerprint("class a", "guess") != audit.fingerprint("class b", "guess")


def test_masked_credentials_are_kept_only_for_the_same_proxy(admin):
    save(admin, "routes", "r", proxy=PROXY)
    assert get_entry("routes", "r")["proxy"] == "http://***@proxy.example:3128"
    assert save(admin, "routes", "r", proxy="http://***@proxy.example:3128", max_jobs=2).rules().proxy == PROXY
    for other in ("http://***@other.example:3128", "http://***@proxy.example:3129", "socks5://***@proxy.example:3128"):
        assert "has none for that address" in refusal(Invalid, admin, "routes", "r", proxy=other)
    assert "has none" in refusal(Invalid, admin, "routes", "new", proxy="http://***@proxy.example:3128")
    assert save(admin, "routes", "r", proxy=None).sealed_proxy is None


def test_a_route_whose_key_is_lost_can_be_shown_and_mended(admin, settings):
    save(admin, "routes", "r", proxy=PROXY)
    settings.SECRET_KEY = "another"
    assert get_entry("routes", "r")["proxy"] == "http://***@proxy.example:3128"
    assert save(admin, "routes", "r", proxy=PROXY).rules().proxy == PROXY


def test_credentials_in_a_representatives_headers_are_masked_and_kept_for_the_same_site(admin):
    job = {"url": PAGE, "headers": {"Authorization": "Bearer hunter2", "Accept": "text/html"}}
    save(admin, "classes", "c", representative=job)
    masked = get_entry("classes", "c")["representative"]
    assert masked["headers"] == {"Authorization": "***", "Accept": "***"}
    assert save(admin, "classes", "c", representative=masked).representative == job
    elsewhere = masked | {"url": "https://other.example/"}
    assert "headers.Authorization" in refusal(Invalid, admin, "classes", "c", representative=elsewhere)


@pytest.mark.parametrize(
    ("key", "fields", "message"),
    [
        ("routes", {"proxy_resolves": True}, "proxy_resolves: Without a `proxy`"),
        ("routes", {"proxy_resolves": True, "proxy": PROXY}, "list the names in `allow`"),
        ("routes", {"deny": ["a.example", "a.example/path"]}, "deny[1]: "),
        ("profiles", {"timezone": "europe/madrid"}, "Did you mean Europe/Madrid?"),
        ("profiles", {"timezone": "New York"}, "Did you mean America/New_York?"),
        ("profiles", {"timezone": "localtime"}, "Unknown time zone"),
        ("profiles", {"locale": "Spanish (Spain)"}, "locale: Must be a language tag"),
        ("profiles", {"user_agent": "a\r\nX: y"}, "user_agent: Must be one line"),
        ("profiles", {"geolocation": {"latitude": 1}}, "geolocation: Give both"),
        ("classes", {"limits": {"json_depth": 201}}, "limits.json_depth: Must be at most 200."),
        ("classes", {"timeout_s": 60, "limits": {"max_timeout_s": 40}}, "timeout_s: Must be at most"),
        ("classes", {"retry": {"errors": ["application"]}}, "retry.errors[0]: Must be"),
        ("classes", {"route": "default", "routes": ["default"]}, "not both"),
        ("classes", {"routes": ["default", "default"]}, "routes[1]: A class has one route in a region"),
        ("classes", {"representative": {}}, "representative.url: A job needs"),
        ("classes", {"representative": {"steps": [{"do": "clik"}]}}, "representative.steps[0].do: Unknown step"),
        ("identities", {}, "class: This field is required."),
        ("users", {"password": "x"}, "password: Unknown field."),
        ("users", {"submits_to": ["default", "all"]}, "submits_to[1]: There is no class named 'all'"),
    ],
)
def test_bad_entries(admin, key, fields, message):
    assert message in refusal(Invalid, admin, key, "new", **fields)
    assert "new" not in map(str, ENTRY_KINDS[key].get_queryset())


def test_limits_cannot_fall_below_the_representative(admin):
    save(admin, "classes", "c", representative={"steps": [{"do": "goto", "url": PAGE}] * 2})
    assert "representative.steps" in refusal(TooLarge, admin, "classes", "c", limits={"steps": 1})


def test_what_never_changes(admin):
    save(admin, "regions", "eu")
    add_class("other")
    save(admin, "identities", "i", **{"class": "default"})
    assert "never changes" in refusal(Invalid, admin, "routes", "default", region="eu")
    assert "never changes" in refusal(Invalid, admin, "identities", "i", **{"class": "other"})
    assert "keeps its boundary" in refusal(Invalid, admin, "isolation_policies", "host", True, boundary="context")


def test_the_default_profile_is_approved_for_a_new_region_and_never_revived(admin, host):
    row = save(admin, "classes", "c")
    assert submit("c").state == "queued"
    profile_approvals.revoke(admin, row.approvals.get())
    save(admin, "regions", "eu")
    save(admin, "routes", "eu", region="eu")
    save(admin, "classes", "c", routes=["default", "eu"])
    assert [approval.region.name for approval in profile_approvals.in_force().filter(workload_class=row)] == ["eu"]
    with pytest.raises(ProfileNotApproved):
        submit("c")


@pytest.mark.parametrize(
    ("key", "name", "fields", "message"),
    [
        ("classes", "pay", {"isolation": "context"}, "lowered from instance to context"),
        ("classes", "pay", {"isolation": "instance"}, "no longer require the sandbox"),
        ("isolation_policies", "strict", {"boundary": "context"}, "lowered from instance to context"),
        ("isolation_policies", "strict", {"boundary": None}, "lowered from instance to context"),
        ("isolation_policies", "strict", {"require_sandbox": False}, "no longer require the sandbox"),
        ("classes", "crawl", {"isolation": "context"}, "share browsers with: default"),
        ("isolation_policies", "apart", {"pool": "context"}, "share browsers with: default"),
        ("isolation_policies", "context", {"pool": "apart"}, "share browsers with: crawl"),
    ],
)
def test_less_isolation_needs_confirmation(admin, key, name, fields, message):
    save(admin, "isolation_policies", "strict", boundary="instance", require_sandbox=True)
    save(admin, "isolation_policies", "apart")
    add_class("pay", isolation="strict")
    add_class("crawl", isolation="apart")
    before = get_entry(key, name)
    assert message in refusal(ConfirmationRequired, admin, key, name, **fields)
    assert get_entry(key, name) == before
    save(admin, key, name, True, **fields)
    assert get_entry(key, name) != before


def test_more_isolation_and_a_renamed_pool_need_none(admin):
    add_class("other")
    assert save(admin, "isolation_policies", "context", pool="renamed").shared_pool == "renamed"
    assert save(admin, "classes", "other", isolation="host").isolation.boundary == "host"


def test_an_owner_changes_their_class_but_not_its_reach(admin):
    owner = add_user("owner")
    add_class("c", owner="owner")
    save(admin, "routes", "wide")
    assert save(owner, "classes", "c", weight=5, isolation="context", owner="owner").weight == 5
    for field, value in {"owner": "admin", "route": "wide", "isolation": "instance"}.items():
        assert refusal(Forbidden, owner, "classes", "c", **{field: value}).startswith(f"{field}: Only an admin")
    refusal(Forbidden, owner, "classes", "default", weight=5)
    refusal(Forbidden, owner, "classes", "new")
    refusal(Forbidden, owner, "users", "owner", roles=["admin"])
    refusal(Forbidden, owner, "identities", "i", **{"class": "default"})
    ENTRY_KINDS["identities"].delete(owner, save(owner, "identities", "i", **{"class": "c"}))
    assert not ENTRY_KINDS["identities"].get_queryset()


@pytest.mark.parametrize(
    ("key", "field", "right", "wrong"),
    [
        ("routes", "proxy", PROXY, PROXY.replace("hunter2", "guess")),
        ("classes", "representative", {"url": PAGE}, {"url": f"{PAGE}/guess"}),
        ("users", "email", "a@example.com", "guess@example.com"),
    ],
)
def test_a_right_guess_gets_the_same_answer_as_a_wrong_one(admin, key, field, right, wrong):
    viewer = add_user("viewer", "viewer")
    row = save(admin, key, "x", **{field: right})
    assert len({refusal(Forbidden, viewer, key, "x", **{field: guess}) for guess in (right, wrong)}) == 1
    assert ENTRY_KINDS[key].to_entry_for(viewer, row).get(field) != right
    assert save_entry(key, viewer, ENTRY_KINDS[key].to_entry_for(viewer, row)) == row


def test_deleting_names_what_still_uses_it(admin, host):
    route = save(admin, "routes", "r")
    workload_class = save(admin, "classes", "c", route="r")
    with pytest.raises(Conflict, match=r"still used by 1 class route \(c by r\)"):
        ENTRY_KINDS["routes"].delete(admin, route)
    with pytest.raises(Conflict, match="built in"):
        ENTRY_KINDS["routes"].delete(admin, Route.objects.get(name="default"))
    ENTRY_KINDS["classes"].delete(admin, workload_class)
    ENTRY_KINDS["routes"].delete(admin, route)
    assert Event.objects.get(kind="route.deleted").data["changes"]["region"] == {"from": "local", "to": None}
    used = save(admin, "classes", "used")
    job = submit("used")
    with pytest.raises(Conflict, match=str(job)):
        ENTRY_KINDS["classes"].delete(admin, used)


def test_the_last_admin_stays(admin):
    assert "last active admin" in refusal(Conflict, admin, "users", "admin", roles=["viewer"])
    assert "last active admin" in refusal(Conflict, admin, "users", "admin", active=False)
    with pytest.raises(Conflict, match="never deleted"):
        ENTRY_KINDS["users"].delete(admin, admin)


@pytest.mark.django_db(transaction=True)
def test_two_admins_cannot_both_step_down():
    first = create_system()
    second = save(first, "users", "second", roles=["admin"])
    results = race(lambda: save(first, "users", "admin", roles=[]), lambda: save(second, "users", "second", roles=[]))
    assert sorted(type(result).__name__ for result in results) == ["Conflict", "User"]
    assert User.objects.filter(is_superuser=True).count() == 1


def test_passwords(admin):
    user = save(admin, "users", "u", roles=["viewer"])
    assert not user.has_usable_password()
    with pytest.raises(Invalid, match="too short"):
        set_password(admin, user, "short")
    with pytest.raises(Forbidden):
        set_password(user, admin, "a long enough phrase")
    set_password(admin, user, "a long enough phrase")
    assert save(admin, "users", "u", roles=["operator"]).check_password("a long enough phrase")
    assert Event.objects.get(kind="user.password_set").data == {}


def test_allow(admin):
    assert (
        allow_destination(admin, "http://localhost:3000/", "default") == "The route default now reaches localhost:3000."
    )
    assert "already" in allow_destination(admin, "LOCALHOST:3000", "default")
    save(admin, "routes", "default", deny=["wiki.example"])
    with pytest.raises(Conflict, match="`deny` list"):
        allow_destination(admin, "wiki.example:80", "default")
    with pytest.raises(Forbidden):
        allow_destination(add_user("operator", "operator"), "localhost:1", "default")
    assert Route.objects.get().allow_private == ["localhost:3000"]

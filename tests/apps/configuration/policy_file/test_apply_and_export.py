"""Tests of parsing, applying and exporting policy files."""

import json
import unicodedata

import pytest
from django.core.management import call_command
from django.db import transaction
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.configuration.policy_file import export as policy_export
from apps.core.errors import ConfirmationRequired, Forbidden, Invalid
from apps.core.models import Event
from apps.egress.proxy_url import parse_proxy
from apps.policies import profile_approvals, releases
from apps.policies.models import Region, Route, WorkloadClass
from tests.apps.configuration.support import apply, faults, get_entry, read, save
from tests.support.factories.records import add_class, add_user
from tests.support.system import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "policy.yaml"
PASSWORD = "p@ss:/#%25 x"
APPROVED = "profiles: [{name: madrid, %s approved: [{class: default, region: local, release: 156, %s}]}]"


def in_force():
    return sorted(map(str, profile_approvals.in_force().filter(profile__name="madrid")))


def test_the_example_of_the_docs_applies_and_exports_without_its_secret(admin, monkeypatch, capsys):
    assert EXAMPLE.read_text() in (CHECKOUT / "docs" / "policy.md").read_text()
    monkeypatch.setenv("PROXY_PASSWORD", PASSWORD)
    call_command("apply", str(EXAMPLE))
    call_command("export")
    assert parse_proxy(Route.objects.get(name="intranet").rules().proxy).password == PASSWORD
    assert in_force() == ["madrid for reports in local on 156.0.1"]
    printed = capsys.readouterr().out
    assert "Applied: 8 created" in printed
    assert "crawler" not in printed and "%40ss" not in printed


def test_a_dry_run_shows_the_difference_and_changes_nothing(admin, tmp_path, capsys):
    add_class("c", isolation="instance")
    (file := tmp_path / "p.yaml").write_text("classes: [{name: c, isolation: context, queue: {max_age_s: 5}}]")
    logged = Event.objects.count()
    call_command("apply", str(file), "--dry-run")
    assert capsys.readouterr().out.splitlines() == [
        "~ class c",
        '    isolation: "instance" -> "context"',
        "    queue.max_age_s: 600 -> 5",
        "    Needs --yes: The class c would have its boundary lowered from instance to context.",
        "Dry run, nothing was applied: 0 created, 1 changed, 0 unchanged.",
    ]
    with pytest.raises(ConfirmationRequired, match=r"p\.yaml:1:21: classes\[0\]\.isolation: .* --yes"):
        call_command("apply", str(file), "--json")
    assert json.loads(capsys.readouterr().out)["code"] == "confirmation_required"
    assert (Event.objects.count(), get_entry("classes", "c")["isolation"]) == (logged, "instance")
    call_command("apply", str(file), "--json", "--yes")
    assert json.loads(capsys.readouterr().out)["entries"][0]["changes"]["queue.max_age_s"] == {"from": 600, "to": 5}
    assert get_entry("classes", "c")["isolation"] == "context"


def test_every_fault_comes_at_once_with_its_place(admin):
    text = """\
        regions: [{name: eu}, {name: eu}]
        routes:
          - name: r
            proxy: "http://u:${UNSET}@proxy.example:port"
        profiles:
          - {name: p, timezone: Europe/Madird}
        classes:
          - name: c
            route: r
            wieght: 2
            isolation: instanse
          - {name: d, profile: p}
        identitys: []
        """
    assert faults(admin, text) == [
        "p.yaml:1:24: regions[1].name: regions[0] has this name too.",
        "p.yaml:4:5: routes[0].proxy: The environment variable UNSET is not set.",
        "p.yaml:6:15: profiles[0].timezone: Unknown time zone 'Europe/Madird'. Did you mean Europe/Madrid?",
        "p.yaml:10:5: classes[0].wieght: Unknown field. Did you mean `weight`?",
        "p.yaml:11:5: classes[0].isolation: There is no isolation policy named 'instanse'. Did you mean 'instance'?",
        "p.yaml:13:1: identitys: Unknown key. Did you mean `identities`?",
    ]
    assert Region.objects.count() == 1


def test_entries_name_each_other_in_any_order_with_one_event_each(admin):
    admin.set_unusable_password()  # or the new admin would need one first
    admin.save()
    apply(
        admin,
        """
        identities: [{name: i, class: c}]
        classes: [{name: c, owner: new, profile: p}]
        profiles: [{name: p, approved: [{class: c, region: local, release: 156.0}]}]
        users: [{name: admin, roles: [viewer]}, {name: new, roles: [admin], submits_to: [c]}]
        """,
    )
    assert get_entry("users", "new")["submits_to"] == ["c"]
    assert get_entry("profiles", "p")["approved"] == [{"class": "c", "region": "local", "release": "156.0.1"}]
    assert Event.objects.filter(subject="new").count() == 1


def test_a_file_reads_the_same_as_editors_save_it(admin):
    text = (
        "regions:\n  - name: 156.0\n  - name: 1.10\n  - name: 007\n  - name: no\n  - name: 2027-01-01\n  - name: año\n"
    )
    apply(admin, unicodedata.normalize("NFD", text).replace("\n", "\r\n").encode("utf-8-sig"))
    names = {"local", "156.0", "1.10", "007", "no", "2027-01-01", "año"}
    assert set(Region.objects.values_list("name", flat=True)) == names


def test_variables(admin):
    text = """
        routes:
          - name: ${NAME}
            max_jobs: "${PORT}"
            proxy: socks5://${USER}:${PASSWORD}@${HOST}
          - {name: whole, proxy: "${URL}"}
        classes:
          - name: c
            representative:
              url: "https://${HOST}/$${x}"
              steps: [{do: evaluate, script: "`${a + 1} $${PORT} ${PORT}`"}]
        """
    values = {"NAME": "1.10", "PORT": "8", "USER": "a@b", "PASSWORD": PASSWORD, "HOST": "h.example:1"}
    apply(admin, text, values | {"URL": "http://u:p%40@h.example:2"})
    route = Route.objects.get(name="1.10")
    proxy = parse_proxy(route.rules().proxy)
    assert (route.max_jobs, proxy.username, proxy.password, proxy.port) == (8, "a@b", PASSWORD, 1)
    assert Route.objects.get(name="whole").rules().proxy == "http://u:p%40@h.example:2"
    job = WorkloadClass.objects.get(name="c").representative
    assert (job["url"], job["steps"][0]["script"]) == ("https://h.example:1/${x}", "`${a + 1} $${PORT} ${PORT}`")
    assert "URL is empty" in faults(admin, text, environment=values | {"URL": ""})[0]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "routes:\n  - name: a\n    name: b",
            r"p\.yaml:3:5: routes\[0\]\.name: This key is given twice: first on line 2",
        ),
        ("routes:\n\t- name: a", r"p\.yaml:2:1: .* spaces, not tabs"),
        ('routes:\n  - proxy: "http://u:hunter2@h\n', r"p\.yaml:3:1: This is not valid YAML"),
        ("regions: []\n# año".encode("latin-1"), r"p\.yaml:2:4: The file is not UTF-8"),
        ("regions: \0", r"p\.yaml:1:10: YAML does not allow"),
        ('regions: "\\UFFFFFFFF"', "not valid YAML"),
        ("regions: !!python/name:os.getcwd", "no YAML tags"),
        ("regions: " + "9" * 5000, "Cannot read this value"),
        ("regions:\n  - name:\xa0eu", r"p\.yaml:2:5: This has a no-break space"),
        ("a: 1\n---\nb: 2", "single document"),
        ("a: &a [*a]", "nested past the limit"),
        ("a: &a {<<: *a}", "nested past the limit"),
        ("- " * 5000, "nested past the limit"),
        (BOMB, "With its aliases written out"),
        (b"#" * 6_000_000, "past the limit of 5 MB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_unreadable_files(text, message):
    with pytest.raises(Invalid, match=message) as refused:
        read(text)
    assert "hunter2" not in str(refused.value)


def test_anchors_and_merges(admin):
    apply(admin, "classes: [&base {name: a, weight: 3, attempts: 1}, {<<: *base, name: b, attempts: 2}]")
    assert WorkloadClass.objects.values_list("weight", "attempts").get(name="b") == (3, 2)


def test_a_major_version_means_its_releases_known_now(admin):
    releases.register("156.0.2", "second", "image")
    releases.register("1560.0.1", "third", "image")
    apply(admin, APPROVED % ("", ""))
    releases.register("156.0.3", "fourth", "image")
    assert in_force() == [f"madrid for default in local on 156.0.{n}" for n in (1, 2)]
    [fault] = faults(admin, APPROVED.replace("156", "155") % ("", ""))
    assert "profiles[0].approved[0].release: There is no release" in fault


def test_a_partial_file_drops_no_approval(admin):
    add_class("c")
    apply(admin, APPROVED % ("", ""))
    apply(admin, "profiles: [{name: madrid}]")
    [change] = apply(admin, APPROVED.replace("default", "c") % ("", ""))
    assert len(in_force()) == 2
    assert "madrid for default in local on 156.0.1 is not listed, and stays" in change.notes[0]
    apply(admin, APPROVED % ("", "revoke: true"))
    assert in_force() == ["madrid for c in local on 156.0.1"]
    apply(admin, "profiles: [{name: madrid, approved: []}]")
    assert in_force() == []


def test_an_edit_ends_approvals_and_those_listed_are_given_anew(admin):
    apply(admin, APPROVED % ("", ""))
    [change] = apply(save(admin, "users", "second", roles=["admin"]), APPROVED % ("locale: es_es,", ""))
    assert change.fields == {"locale": {"from": "en-US", "to": "es-ES"}}
    assert [effect.split()[0] for effect in change.effects] == ["ends", "approves"]
    assert profile_approvals.in_force().get(profile__name="madrid").approved_by.username == "second"
    apply(admin, "profiles: [{name: madrid, scale: 2}]")
    assert in_force() == []


def test_an_old_file_revives_a_revoked_approval_only_when_confirmed(admin):
    apply(admin, APPROVED % ("", ""))
    profile_approvals.revoke(add_user("careful", "approver"), profile_approvals.in_force().get(profile__name="madrid"))
    for edit in ("", "scale: 2,"):
        assert "careful revoked" in faults(admin, APPROVED % (edit, ""), ConfirmationRequired)[0]
    apply(admin, APPROVED % ("", ""), confirmed=True)
    assert len(in_force()) == 1


def test_an_approver_adds_approvals_and_nothing_else(admin):
    save(admin, "profiles", "madrid", scale=2)
    approver, viewer = add_user("approver", "approver"), add_user("viewer", "viewer")
    faults(viewer, APPROVED % ("", ""), Forbidden)
    faults(approver, APPROVED % ("scale: 3,", ""), Forbidden)
    apply(approver, APPROVED % ("scale: 2,", ""))
    faults(viewer, "profiles: [{name: madrid, approved: []}]", Forbidden)
    assert len(in_force()) == 1


names = st.one_of(
    st.sampled_from(["true", "null", "No", "1e3", "0x10", "156.0", "1_000", "2027-01-01", "año", "東京"]),
    st.from_regex(r"[a-c0-9][a-c0-9._-]{0,8}", fullmatch=True),
)
tricky = st.sampled_from(
    ["${A}", "$${A}", "$", "\n", "\r\n", " ", "\t", "#", ": ", "'", "\\", "\x85", "\ufeff", "a", "---"]
)
texts = st.lists(tricky | st.text(min_size=1, max_size=5), min_size=1, max_size=8).map("".join)
ascii_lines = st.text(st.characters(min_codepoint=32, max_codepoint=126), max_size=30)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(names, texts, ascii_lines, st.floats(1e-9, 3600), st.floats(-90, 90), st.booleans())
def test_export_then_apply_changes_nothing(admin, name, text, line, seconds, degrees, flag):
    with transaction.atomic():
        viewer = save(admin, "users", name, email="a@example.com", roles=["viewer"], submits_to=["default"])
        save(admin, "regions", name)
        save(admin, "routes", name, region=name, proxy="socks5://u:hunter2@[::1]:9", allow=["*.a.example", "::2"])
        save(admin, "isolation_policies", name, pool=name, require_sandbox=flag)
        steps = [{"do": "evaluate", "script": text}, {"do": "fill", "selector": text, "value": text}]
        job = {"html": text, "steps": steps, "headers": {"Cookie": "hunter2", "X-Note": line}}
        job["origins"] = ["https://a.example"]
        owner = name if flag else "admin"
        save(admin, "classes", name, owner=owner, routes=[name, "default"], timeout_s=seconds, representative=job)
        approved = [{"class": name, "region": name, "release": 156}]
        place = {"latitude": degrees, "longitude": degrees}
        save(admin, "profiles", name, user_agent=line + "${A}", geolocation=place, approved=approved)
        save(admin, "identities", name, **{"class": name})
        logged = Event.objects.count()
        for actor in (admin, viewer):
            exported = policy_export.to_yaml(policy_export.get_policy(actor))
            assert "hunter2" not in exported
            assert ("a@example.com" in exported) == (actor == admin)
            assert not [change for change in apply(actor, exported.encode()) if change.changed or change.notes]
        assert Event.objects.count() == logged
        transaction.set_rollback(True)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ('{url: "https://a.example/?key=${PW}"}', "representative.url: Here the value would be exported"),
        ('{url: "https://bob:${PW}@a.example/"}', "representative.url: Export would print these credentials"),
        ('{url: a.example, steps: [{do: fill, selector: a, value: "${PW}"}]}', "steps[0].value: Here the value"),
        ("{url: a.example, identity: nope}", "representative.identity: There is no identity"),
        ("{url: a.example, profile: nope}", "representative.profile: There is no profile"),
        ("{url: a.example, region: nope}", "representative.region: The class c has no route"),
    ],
)
def test_a_representative_keeps_no_secret_that_export_would_print_and_no_dangling_name(admin, job, words):
    (fault,) = faults(admin, f"classes: [{{name: c, representative: {job}}}]", environment={"PW": "hunter2"})
    assert (words in fault, "hunter2" in fault) == (True, False)


def test_a_header_from_a_variable_is_never_exported(admin):
    apply(admin, 'classes: [{name: c, representative: {url: a.example, headers: {X-Any: "${PW}"}}}]', {"PW": "hunter2"})
    assert "hunter2" not in policy_export.to_yaml(policy_export.get_policy(admin))


@pytest.mark.parametrize(
    "text", ["routes:\n- name: default\n  proxy:\n", "profiles:\n- name: default\n  approved:\n  # - a"]
)
def test_a_key_left_blank_drops_nothing(admin, text):
    assert ":3:3: " in (fault := faults(admin, text)[0]) and "has no value" in fault


def test_a_revocation_outranks_the_default_approval_of_a_class_in_the_same_file(admin):
    text = """
        profiles: [{name: default, approved: [{class: locked, region: local, release: 156, revoke: true}]}]
        classes: [{name: locked}]
        """
    apply(admin, text)
    assert not WorkloadClass.objects.get(name="locked").approvals.filter(ended_at=None).exists()

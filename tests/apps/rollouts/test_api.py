"""Releases, comparisons, canaries and promotions over REST."""

import pytest
from drf_spectacular.drainage import GENERATOR_STATS
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.validation import validate_schema

from apps.fleet.models import Host
from apps.policies.models import Release, WorkloadClass
from apps.rollouts.models import Canary, Comparison, Promotion
from tests.support.factories.evidence import approved
from tests.support.factories.records import Api, add_class, add_host, add_user
from tests.support.factories.rollouts import PICTURE, candidate, compared, evidenced, picture, ran


@pytest.fixture
def api(admin):
    return Api(admin)


@pytest.fixture
def default(host):
    return WorkloadClass.objects.get(name="default")


@pytest.fixture
def new(host):
    return candidate("157.0.1", host)


def answer(api, request, body=None, status=200):
    response = api.call(*request.split(), body)
    assert response.status_code == status, response.content
    return response.json()


def test_a_release_goes_through_canary_promotion_and_rollback_with_empty_bodies(api, default, host, new):
    comparison = compared(new, default)
    approved(default, host, release=new, limit=5)
    assert [approval["profile"] for approval in answer(api, "POST releases/157.0.1/approve-profiles")["results"]] == [
        "default"
    ]

    (canary,) = answer(api, "POST releases/157.0.1/canary", status=201)["results"]
    ran(new, default, host, 12, failed=1)
    live = answer(api, f"GET canaries/{canary['id']}")
    assert (live["hosts"], live["figures"]["candidate"]["jobs"], live["figures"]["candidate"]["failed"]) == (
        ["one"],
        12,
        1,
    )
    (checklist,) = answer(api, "GET releases/157.0.1/gate")["checklists"]
    assert (checklist["passes"], checklist["state"], checklist["canary"]) == (True, "canary", live)

    (promotion,) = answer(api, "POST releases/157.0.1/promote")["results"]
    assert answer(api, f"GET promotions/{promotion['id']}") == promotion
    assert (promotion["actor"], promotion["limits"][0]["per_host"]) == ("admin", 5)
    assert promotion["evidence"][0]["rests_on"] == {"comparison": comparison.pk}
    after, before = answer(api, "GET releases")["results"]
    assert (after["is_default"], after["hosts"], after["options"]) == (True, ["one"], [])
    assert before["classes"] == [{"class": "default", "region": "local", "state": "retired", "active": "157.0.1"}]

    (rollback,) = answer(api, "POST releases/rollback")["results"]
    assert (rollback["undoes"], rollback["release"]) == (promotion["id"], "156.0.1")
    assert answer(api, "GET releases/157.0.1")["classes"][0]["state"] == "rolled_back"
    assert answer(api, "POST releases/157.0.1/rollback", status=409)["code"] == "conflict"


def test_promotion_is_refused_with_the_code_of_what_is_wrong(api, default, host, new):
    def refused():
        return answer(api, "POST releases/157.0.1/promote?confirm=true", status=409)["code"]

    assert refused() == "evidence_missing"
    evidenced(new, default, host)
    Host.objects.update(os_image="Patched")
    assert refused() == "evidence_stale"
    compared(new, default, "blocked")
    assert refused() == "gate_blocked"
    assert not Promotion.objects.exists()


def test_a_class_without_evidence_is_held_and_leaving_hosts_behind_needs_confirmation(api, host, new):
    evidenced(new, add_class("reports"), host)
    add_host("two")
    assert "?confirm=true" in answer(api, "POST releases/157.0.1/promote", status=409)["detail"]
    outcome = answer(api, "POST releases/157.0.1/promote?confirm=true", {"reason": "A fix."})
    assert [(promotion["class"], promotion["reason"]) for promotion in outcome["results"]] == [("reports", "A fix.")]
    assert [(refusal["class"], refusal["code"]) for refusal in outcome["held"]] == [("default", "evidence_missing")]


def test_a_comparison_starts_once_confirmed_and_can_be_cancelled(api, default, new):
    add_class("unrehearsed")
    assert "The host one" in answer(api, "POST releases/157.0.1/compare", status=409)["notices"][0]
    assert not Comparison.objects.exists()
    started = answer(api, "POST releases/157.0.1/compare?confirm=true", {"quick": True}, 202)
    (comparison,) = started["results"]
    assert (started["verdict"], comparison["state"], comparison["quick"]) == (None, "waiting", True)
    assert [(refusal["class"], refusal["code"]) for refusal in started["skipped"]] == [
        ("unrehearsed", "cannot_rehearse")
    ]
    assert answer(api, f"POST comparisons/{comparison['id']}/cancel")["state"] == "cancelled"
    assert [row["id"] for row in answer(api, "GET comparisons?state=cancelled")["results"]] == [comparison["id"]]


def test_outputs_and_their_names_are_only_for_those_who_manage_the_class(api, default, new):
    path = f"comparisons/{compared(new, default, 'blocked', differs=True, files=True).pk}"
    file = next(
        file for file in answer(api, f"GET {path}")["files"] if (file["side"], file["name"]) == ("candidate", PICTURE)
    )
    download = api.call("GET", f"{path}/files/{file['id']}")
    assert download.content == picture("orange")
    assert download["Content-Disposition"] == 'attachment; filename="candidate-screenshot.png"'
    assert download["Content-Security-Policy"].startswith("sandbox")
    answer(api, f"GET {path}/files/{Comparison.objects.get().files.filter(is_shown=False).first().pk}", status=404)

    seen = answer(Api(add_user("viewer", "viewer")), f"GET {path}")
    assert any(difference["differs"] for difference in seen["output"])
    assert PICTURE not in str(seen)


def test_the_owner_accepts_a_regression_and_a_canary_keeps_its_threshold_and_stops(api, default, host, new):
    evidenced(new, default, host)
    accept = f"POST comparisons/{compared(new, default, 'blocked').pk}/accept"
    assert [answer(api, accept, body, 400)["field"] for body in (None, {"reason": " "})] == ["reason"] * 2
    assert answer(api, accept, {"reason": "Urgent."})["acceptance"]["reason"] == "Urgent."
    (canary,) = answer(api, "POST releases/157.0.1/canary", {"slowdown": 2, "groups": 1}, 201)["results"]
    stopped = answer(api, f"POST canaries/{canary['id']}/stop", {"reason": "Later."})
    assert (stopped["state"], stopped["slowdown"], stopped["why"]) == ("stopped", 2, "admin stopped it. Later.")
    assert answer(api, "POST releases/157.0.1/discard")["state"] == "retired"


def test_bad_input_names_its_field(api, default, host, new):
    evidenced(new, default, host)
    for action, field, value in [
        *((action, "class", "nope") for action in ("compare", "canary", "approve-profiles", "promote", "rollback")),
        *(
            (action, "reason", text)
            for action in ("canary", "promote", "rollback", "discard")
            for text in ("\0", "x" * 9999)
        ),
        ("promote", "region", "\0"),
        ("promote", "class", "\ud800"),
        ("promote", "force", True),
        ("compare", "quick", "yes"),
        *(("canary", "groups", value) for value in (0, 2, 10**30, "1")),
        *(("canary", name, value) for name in ("slowdown", "failure_rise") for value in (0, -1, 99, 10**400, None)),
    ]:
        assert answer(api, f"POST releases/157.0.1/{action}", {field: value}, 400)["field"] == field
    for query in ("class=nope", "class=", "region=%00", "clas=default"):
        assert answer(api, f"GET releases/157.0.1/gate?{query}", status=400)["field"] == query.partition("=")[0]
    answer(api, "POST releases/157.0.1/promote", [], 400)
    for path in ("releases/nope/gate", "releases/%00", "comparisons/0", f"canaries/{10**17}"):
        answer(api, f"GET {path}", status=404)
    assert not Canary.objects.exists()
    assert not Promotion.objects.exists()


def test_a_release_cannot_be_added_or_edited(api, new):
    for request in ("POST releases", *(f"{method} releases/157.0.1" for method in ("PUT", "PATCH", "DELETE"))):
        answer(api, request, {"name": "other", "state": "active"}, 405)
    assert list(Release.objects.order_by("pk").values_list("state", flat=True)) == ["active", "candidate"]


def test_the_schema_describes_the_documents(api, default, host, new):
    GENERATOR_STATS.reset()
    validate_schema(schema := SchemaGenerator().get_schema(public=True))
    assert not GENERATOR_STATS
    comparison = evidenced(new, default, host)
    for name, path in (
        ("ReleaseReport", "releases/157.0.1"),
        ("GateReport", "releases/157.0.1/gate"),
        ("ComparisonReport", f"comparisons/{comparison.pk}"),
    ):
        assert (
            schema["components"]["schemas"][f"Rollout{name}"]["properties"].keys() == answer(api, f"GET {path}").keys()
        )

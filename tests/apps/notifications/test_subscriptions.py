import json

import pytest

from apps.configuration import key_rotation
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file import export as policy_export
from apps.core.errors import Conflict, Forbidden, Invalid
from apps.core.models import Event
from apps.notifications import deliveries, subscription_health
from apps.notifications.models import Delivery, FailureReason, Receiver, Subscription
from apps.notifications.sending import signing
from tests.apps.configuration.support import apply
from tests.apps.notifications.support import HOOK, happen, save, subscribe
from tests.support.commands import command
from tests.support.factories.records import Api, add_class, add_user

pytestmark = pytest.mark.usefixtures("admin")


def test_urls_and_secrets_are_encrypted_and_never_read_back(admin):
    text = """
    subscriptions:
      - {name: ops, events: ["job.succeeded", "incident.*"], webhook: "https://u:${PW}@hooks.example/telltale"}
      - {name: chat, events: ["alert.*"], slack: "${SLACK}"}
      - {name: mail, events: ["class.release_*"], email: oncall@ops.example}
    """
    apply(admin, text, {"PW": "tell#tale/", "SLACK": HOOK})
    ops, viewer = Subscription.objects.get(name="ops"), add_user("viewer", "viewer")
    assert ops.url() == "https://u:tell%23tale%2F@hooks.example/telltale"
    exported = policy_export.to_yaml(policy_export.get_policy(admin))
    shown = [exported, Api(admin).call("GET", "subscriptions").text, str(list(Event.objects.values()))]
    stored = str(
        [
            [bytes(value) if isinstance(value, memoryview) else value for value in row]
            for row in Subscription.objects.values_list()
        ]
    )
    assert not [output for output in (*shown, stored) if "telltale" in output or "whsec_" in output]
    assert "https://hooks.example/***" in exported
    assert "oncall" in exported and "oncall" not in str(policy_export.get_policy(viewer)) + shown[2]
    assert not [change for change in apply(admin, exported) if change.fields]
    assert Subscription.objects.get(name="ops").secret() == ops.secret()


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"events": ["job.suceeded"]}, r"events\[0\]: No event .* Did you mean `job.succeeded`"),
        ({"events": ["alerts.*"]}, "Did you mean `alert.\\*`"),
        ({"events": ["job.queued"]}, "No event"),
        ({"events": []}, "events: Name at least one"),
        ({"classes": ["defualt"]}, r"classes\[0\]: .* Did you mean 'default'"),
        ({"webhook": None}, "exactly one"),
        ({"slack": HOOK}, "exactly one"),
        ({"webhook": "file:///telltale"}, "Only http and https"),
        ({"webhook": "https://hooks.example/***"}, "there is none at that origin"),
        ({"secret": "whsec_telltale"}, "secret: Must be whsec_"),
        ({"webhook": None, "slack": HOOK, "secret": signing.generate_secret()}, "Only a `webhook` is signed"),
        ({"webhook": None, "email": "a@b.example\nBcc: c@d.example"}, "email: Must be one"),
        ({"webhook": None, "email": "a@b.example, c@d.example"}, "email: Must be one"),
    ],
)
def test_what_cannot_work_is_refused(fields, fault):
    with pytest.raises(Invalid, match=fault) as refused:
        save("subscriptions", "ops", **{"events": ["alert.*"], "webhook": HOOK} | fields)
    assert "telltale" not in str(refused.value)


def test_one_that_its_route_denies_is_saved_with_a_note_and_tells_nobody(admin):
    entry = '{name: ops, events: ["alert.*"], webhook: "http://127.0.0.1:8902/telltale"}'
    [change] = apply(admin, f"subscriptions: [{entry}]")
    assert "`loadline allow 127.0.0.1:8902`" in change.notes[0]
    assert "telltale" not in change.notes[0]
    assert not deliveries.are_all_alerts_subscribed()
    save("routes", "default", allow_private=["127.0.0.1:8902"])
    assert deliveries.are_all_alerts_subscribed()


def test_a_chosen_class_cannot_be_deleted_from_under_it(admin):
    reports = save("classes", "reports")
    subscribe(classes=["reports"])
    with pytest.raises(Conflict, match=r"1 subscription \(ops\)"):
        ENTRY_KINDS["classes"].delete(admin, reports)


def test_disabling_gives_up_what_waits_and_deleting_removes_it(admin):
    row = subscribe()
    happen()
    save("subscriptions", "ops", enabled=False)
    happen()
    assert list(Delivery.objects.values_list("state", "reason")) == [("given_up", "disabled")]
    assert deliveries.resend_all(admin) == (0, 1)
    ENTRY_KINDS["subscriptions"].delete(admin, row)
    assert not Delivery.objects.exists()


def test_secrets_can_be_given_read_and_replaced(admin):
    supplied = signing.generate_secret()
    subscribe(secret=supplied)
    assert command("notifications", "secret", "ops") == f"{supplied}\n"
    replaced = json.loads(command("notifications", "secret", "ops", "--replace", "--json"))["secret"]
    assert supplied != replaced == Api(admin).call("GET", "subscriptions/ops/secret").json()["secret"]
    app = add_user("app", submits_to=["default"])
    own = Api(app).call("GET", "webhook-secret").json()["secret"]
    assert command("notifications", "secret", "--as", "app").strip() == own != signing.get_own_secret(admin).secret
    assert Api(app).call("POST", "webhook-secret").json()["secret"] == signing.get_own_secret(app).secret != own
    with pytest.raises(Forbidden):
        command("notifications", "secret", "ops", "--as", "app")


def test_key_rotation_reencrypts_secrets_and_a_lost_one_can_be_replaced(admin, settings):
    secret, own = subscribe().secret(), signing.get_own_secret(admin)
    settings.ENCRYPTION_KEYS = lambda: ["first"]
    assert key_rotation.reencrypt_all(admin).values == 4  # with the default class's representative job
    row = Subscription.objects.get()
    assert (row.url(), row.secret(), signing.get_own_secret(admin)) == (HOOK, secret, own)
    settings.ENCRYPTION_KEYS = list
    assert (
        ENTRY_KINDS["subscriptions"].to_entry(save("subscriptions", "ops", enabled=False))["webhook"].endswith("/***")
    )
    mended = save("subscriptions", "ops", webhook=HOOK)
    assert mended.url() == HOOK and signing.validate_secret(mended.secret()) != secret


def test_whether_all_alerts_have_a_subscription():
    add_class("reports")
    subscribe("jobs", ["job.*"])
    subscribe("one", classes=["reports"])
    assert not deliveries.are_all_alerts_subscribed()
    subscribe("other", ["alert.raised"], classes=["default"])
    assert deliveries.are_all_alerts_subscribed()
    subscription_health.record_failure(Receiver.objects.get(subscription__name="other").pk, FailureReason.REFUSED)
    assert not deliveries.are_all_alerts_subscribed()
    subscribe("all", enabled=False)
    assert not deliveries.are_all_alerts_subscribed()
    save("subscriptions", "all", enabled=True)
    assert deliveries.are_all_alerts_subscribed()

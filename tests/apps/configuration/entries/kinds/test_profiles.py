"""A profile's `mobile` and `touch` in policy files, and what changing them does to approvals and evidence."""

import pytest

from apps.capacity.conditions import get_current_conditions
from apps.configuration.policy_file import export as policy_export
from apps.core.models import Event
from apps.policies import audit, profile_approvals
from apps.policies.models import Profile, Region, WorkloadClass
from tests.apps.configuration.support import apply

STORED_BY_0_1_0 = {
    "locale": "en-US",
    "timezone": "UTC",
    "width": 1280,
    "height": 720,
    "scale": 1.0,
    "color_scheme": "light",
    "user_agent": "",
    "latitude": None,
    "longitude": None,
}


@pytest.mark.parametrize(
    ("edits", "size"),
    [
        (["mobile: true, touch: true"], (390, 844)),
        (["touch: true"], (1280, 720)),
        (["mobile: true, viewport: {width: 360}"], (360, 844)),
        (["mobile: true, viewport: {width: 1280, height: 720}"], (1280, 720)),
        (["locale: de", "mobile: true"], (390, 844)),
        (["mobile: true", "mobile: false"], (1280, 720)),
        (["viewport: {height: 900}", "mobile: true"], (1280, 900)),
        (["mobile: true, viewport: {width: 820, height: 1180}", "viewport: null"], (390, 844)),
    ],
)
def test_the_default_viewport_follows_mobile_and_an_export_changes_nothing(admin, edits, size):
    for fields in edits:
        apply(admin, f"profiles: [{{name: phone, {fields}}}]")
    assert Profile.objects.values_list("width", "height").get(name="phone") == size
    logged = Event.objects.count()
    apply(admin, f"profiles: [{{name: phone, {edits[-1]}}}]")
    apply(admin, policy_export.to_yaml(policy_export.get_policy(admin)))
    assert Event.objects.count() == logged


@pytest.mark.parametrize("flag", ["mobile", "touch"])
def test_evidence_of_0_1_0_is_current_until_a_flag_is_set_which_also_ends_approvals(admin, flag):
    def get_digest():
        return get_current_conditions(WorkloadClass.objects.get(), Region.objects.get())["profile"]["digest"]

    released = audit.fingerprint("profile of default", ["default", STORED_BY_0_1_0])
    assert (get_digest(), profile_approvals.in_force().count()) == (released, 1)
    apply(admin, f"profiles: [{{name: default, {flag}: true, viewport: {{width: 1280, height: 720}}}}]")
    assert get_digest() != released
    assert not profile_approvals.in_force().exists()

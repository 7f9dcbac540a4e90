"""A `tap` step needs a profile with a touch screen."""

import pytest

from apps.core.errors import Invalid
from apps.policies.models import Profile
from tests.apps.configuration.support import save
from tests.support.factories.records import PAGE, submit

STEPS = [{"do": "hover", "selector": "a"}, {"do": "tap", "selector": "a"}]
JOB = {"url": PAGE, "steps": STEPS}
ADVICE = r"steps\[1\]: `tap` needs a touch screen. Set `touch: true` on the profile default"


def test_a_tap_is_accepted_only_on_a_profile_with_touch(host):
    with pytest.raises(Invalid, match=f"^{ADVICE}"):
        submit(**JOB)
    Profile.objects.update(touch=True)
    assert submit(**JOB).state == "queued"


@pytest.mark.parametrize(
    ("kind", "name", "field", "value", "more"),
    [
        ("recurring_jobs", "nightly", "job", JOB, {"class": "default", "cron": "0 3 * * *"}),
        ("classes", "default", "representative", JOB, {}),
        ("classes", "default", "login", JOB | {"logged_in": "#account"}, {}),
    ],
)
def test_policy_with_a_tap_is_saved_only_on_a_profile_with_touch(admin, host, kind, name, field, value, more):
    with pytest.raises(Invalid, match=f"^{field}.{ADVICE}"):
        save(admin, kind, name, **{field: value}, **more)
    Profile.objects.update(touch=True)
    assert getattr(save(admin, kind, name, **{field: value}, **more), field)["steps"] == STEPS

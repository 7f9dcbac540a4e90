"""Each role's access to the URLs of the readiness checklist and the approval matrix."""

import html
import re

from django.db import transaction
from django.urls import reverse

from apps.console.components import cells
from apps.core.models import Event
from tests.apps.console.test_release_roles import ROLES, shop  # noqa: F401 (a fixture)
from tests.apps.console.test_roles import ADMIN, ANY_ROLE, assert_refused, console_of

READS = {"readiness": ANY_ROLE, "policies_profileapproval_decisions": ANY_ROLE}
ACTIONS = {"policies_workloadclass_keep_boundary": ADMIN}
TOKEN = {"csrfmiddlewaretoken": "t" * 32}


def test_each_role_reads_exactly_its_pages(shop):  # noqa: F811
    for role in ROLES:
        console = console_of(role)
        for name, allowed in READS.items():
            response = console.get(reverse(f"admin:{name}"))
            if role not in allowed:
                assert_refused(response, role, name)
                continue
            assert response.status_code == 200
            for url in set(re.findall('class="ll-button[^"]*" href="(/admin/.*?)"', response.text)):
                assert console.get(html.unescape(url)).status_code == 200, (role, url)


def test_only_an_admin_keeps_a_boundary_and_only_by_a_post(shop):  # noqa: F811
    [(name, allowed)], url, logged = ACTIONS.items(), cells.object_url(shop, "keep_boundary"), Event.objects.count()
    assert (console_of("admin").get(url).status_code, console_of("admin").post(url).status_code) == (405, 403)
    for role in ROLES:
        console = console_of(role)
        assert (url in console.get(reverse("admin:readiness")).text) == (role in allowed)
        with transaction.atomic():
            response = console.post(url, TOKEN)
            if role not in allowed:
                assert_refused(response, role, name)
            assert Event.objects.count() - logged == (role in allowed)
            transaction.set_rollback(True)

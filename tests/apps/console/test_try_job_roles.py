"""Each role's access to the "Try a job" form."""

import pytest

from apps.console.components import cells
from apps.jobs.models import Job
from tests.apps.console.support import form_values
from tests.apps.console.test_roles import ANY_ROLE, OUTSIDERS, READERS, assert_refused, console_of, url_of  # noqa: F401 (a fixture)

READS = {}
ACTIONS = {
    # URL name: its arguments, the roles that get the form, and those that can submit to the class `shop` with it
    "jobs_job_try": ([], READERS | {"submitter", "other_submitter", "other_owner"}, READERS | {"submitter"}),
    "jobs_job_tried": (["job"], READERS, READERS),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_each_role_submits_only_where_it_may(url_of, name):  # noqa: F811
    arguments, offered, allowed = ACTIONS[name]
    url = url_of(name, arguments)
    sent = form_values(console_of("admin").get(url)) | {"class": "shop", "csrfmiddlewaretoken": "t" * 32}
    before = set(Job.objects.all())
    console_of("admin").get(url, sent)
    assert console_of("admin").post(url, sent | {"csrfmiddlewaretoken": ""}).status_code == 403
    for role in ANY_ROLE | OUTSIDERS:
        console = console_of(role)
        assert (console.get(url).status_code == 200) == (role in offered), role
        response = console.post(url, sent)
        if role in allowed:
            job = Job.objects.latest("created_at")
            assert (response.url, job.submitter.username) == (f"{cells.object_url(job, 'tried')}#sections", role)
        else:
            assert_refused(response, role, name)
    assert sorted(job.submitter.username for job in set(Job.objects.all()) - before) == sorted(allowed)

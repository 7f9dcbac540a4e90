"""The jobs API, as far as it can be tested without a worker."""

import json

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.core.management import call_command
from django.db.models.functions import Now
from django.test import Client
from openapi_spec_validator import validate

from apps.core.failures import ErrorKind, Failure
from apps.core.models import Token
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture, JobWarning
from tests.support.factories.records import PAGE, Api, add_class, add_user, finish, submit


@pytest.fixture
def api(admin, host):
    return Api(admin)


def problem(response):
    assert response["Content-Type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == response.status_code
    return response.status_code, document["code"], document.get("field")


def multipart(*parts):
    body = b"".join(
        b'--cut\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n'
        % (name.encode(), b'; filename="%s"' % file.encode() if file else b"", data)
        for name, file, data in parts
    )
    return {"data": body + b"--cut--\r\n", "content_type": "multipart/form-data; boundary=cut"}


def test_a_job_is_accepted_read_and_cancelled(api):
    created = api.call("POST", "jobs", {"url": PAGE})
    job = created.json()
    assert (created.status_code, job["state"], job["waiting_for"], job["class"]) == (202, "queued", "slot", "default")
    assert api.get(created["Location"]).json() == job
    assert api.call("GET", f"jobs/{job['id']}/input").json() == {"url": PAGE, "output": {"type": "screenshot"}}
    cancelled = api.call("POST", f"jobs/{job['id']}/cancel")
    assert (cancelled.status_code, cancelled.json()["state"]) == (200, "cancelled")


def test_cancelling_a_running_job_returns_202(api, group):
    job = submit()
    claim_job(group)
    response = api.call("POST", f"jobs/{job.pk}/cancel")
    assert (response.status_code, response.json()["state"], response.json()["cancel_requested"]) == (
        202,
        "running",
        True,
    )


@pytest.mark.parametrize(
    ("path", "body", "headers", "expected"),
    [
        ("jobs", {"url": PAGE, "colour": 1}, {}, (400, "invalid", "colour")),
        ("jobs", {"steps": [{"do": "click", "selctor": "a"}]}, {}, (400, "invalid", "steps[0].selector")),
        ("jobs", [], {}, (400, "invalid", None)),
        ("jobs", None, {}, (400, "invalid", None)),
        ("jobs", {"url": PAGE, "class": 7}, {}, (400, "invalid", "class")),
        ("jobs", {"url": PAGE, "\ud800": 1}, {}, (400, "invalid", None)),
        ("jobs", {"url": PAGE}, {"Prefer": "wait=soon"}, (400, "invalid", "Prefer")),
        ("jobs", {"url": PAGE}, {"Idempotency-Key": "k" * 256}, (400, "invalid", "Idempotency-Key")),
        ("jobs", {"steps": [{}] * 501}, {}, (413, "too_large", "steps")),
        ("screenshot", {"url": "localhost:3000"}, {}, (403, "destination_denied", "url")),
        ("screenshot", {"url": PAGE, "output": "pdf"}, {}, (400, "invalid", "output.type")),
        ("pdf", {"url": PAGE, "output": {"full_page": True}}, {}, (400, "invalid", "output.full_page")),
        ("content", {"url": PAGE, "not_before": "2027-01-01T00:00:00Z"}, {}, (400, "invalid", "not_before")),
    ],
)
def test_a_refusal_is_a_problem_that_names_the_field(api, path, body, headers, expected):
    assert problem(api.call("POST", path, body, **headers)) == expected
    assert not Job.objects.exists()


def test_a_full_queue_says_when_to_come_back(api):
    submit(add_class("small", queue_max_jobs=1).name)
    response = api.call("POST", "jobs", {"url": PAGE, "class": "small"})
    assert problem(response) == (429, "queue_full", None)
    assert int(response["Retry-After"]) > 0


def test_an_idempotency_key(api):
    first, again = (api.call("POST", "jobs", {"url": PAGE}, **{"Idempotency-Key": "k"}).json() for _ in range(2))
    assert first["id"] == again["id"]
    other = api.call("POST", "jobs", {"html": "<p>"}, **{"Idempotency-Key": "k"})
    assert problem(other) == (409, "idempotency_conflict", "Idempotency-Key")


def test_curl_without_a_content_type_works(api):
    response = api.post("/api/v1/jobs", json.dumps({"url": PAGE}), content_type="application/x-www-form-urlencoded")
    assert response.status_code == 202


def test_multipart_keeps_the_documents_bytes_and_the_assets_folders(api, group):
    document = "<p>é".encode("utf-16")
    parts = [("job", "", b'{"output": "pdf"}'), ("html", "a.html", document), ("assets", "css/é a.css", b"p{}")]
    parts += [("img/logo.png", "logo.png", b"logo"), ("class", "", b"default"), ("assets", "empty.js", b"")]
    assert api.post("/api/v1/jobs", **multipart(*parts)).status_code == 202
    spec = claim_job(group).spec
    assert (spec.work.output.type, spec.bundle.html) == ("pdf", document)
    assert spec.bundle.assets == {"css/é a.css": b"p{}", "img/logo.png": b"logo", "empty.js": b""}


def test_a_text_part_keeps_a_documents_bytes_and_reads_numbers(api, group):
    document = "<meta charset=windows-1252>é".encode("cp1252")
    parts = [("html", "", document), ("timeout_s", "", b"7"), ("output", "", b"pdf"), ("wait_for", "", "#é".encode())]
    assert api.post("/api/v1/jobs", **multipart(*parts)).status_code == 202
    spec = claim_job(group).spec
    assert (spec.bundle.html, spec.timeout_s, spec.work.wait_for.selector) == (document, 7, "#é")


def test_a_jobs_input_reads_back_without_its_credentials(api):
    login = "https://user:hunter2@site.example/a@b"
    job = submit(url=login, headers={"X-Key": "hunter2"}, steps=[{"do": "goto", "url": login}])
    shown = api.call("GET", f"jobs/{job.pk}/input")
    assert (shown.json()["url"], "hunter2" in shown.text) == ("https://***@site.example/a@b", False)


def test_bad_multipart_is_refused(api):
    page = ("html", "a.html", b"<p>")
    assert problem(api.post("/api/v1/jobs", **multipart(page, ("colour", "", b"red"))))[2] == "colour"
    assert problem(api.post("/api/v1/jobs", **multipart(page, page)))[2] == "html"
    assert problem(api.post("/api/v1/jobs", **multipart(page, ("job", "", b"[]"))))[2] == "job"
    assert problem(api.post("/api/v1/jobs", {"file": SimpleUploadedFile("a.html", b"<p>")}))[2] == "url"
    cut_short = multipart(("html", "a.html", b"<p>" * 100))
    assert problem(api.post("/api/v1/jobs", **cut_short | {"data": cut_short["data"][:-50]}))[0] == 400


def test_pages_hold_every_job_once_while_more_arrive(api, django_assert_max_num_queries):
    expected = [str(submit().pk) for _ in range(7)][::-1]
    seen, url = [], "/api/v1/jobs?limit=3"
    while url:
        with django_assert_max_num_queries(8):
            page = api.get(url).json()
        seen += [job["id"] for job in page["results"]]
        url = page["next"]
        submit()
    assert seen == expected


def test_filters(api, admin, group):
    add_class("reports")
    done = submit("reports")
    finish(claim_job(group))
    queued = submit()

    def listed(query):
        return [job["id"] for job in api.call("GET", f"jobs?{query}").json()["results"]]

    assert listed("class=reports") == listed("state=succeeded") == [str(done.pk)]
    assert listed("state=queued&state=succeeded") == [str(queued.pk), str(done.pk)]
    assert listed(f"created_after={queued.created_at:%Y-%m-%dT%H:%M:%S.%fZ}") == [str(queued.pk)]
    for query in (
        "stat=queued",
        "state=done",
        "limit=0",
        "cursor=x",
        "cursor=cD1ub29u",
        "class=%00",
        "created_after=x",
    ):
        assert problem(api.call("GET", f"jobs?{query}")) == (400, "invalid", query.partition("=")[0])


@pytest.mark.parametrize("path", ["jobs/7", "jobs/%00", "hosts/%00", "groups/x", "groups/" + "9" * 30, "tokens/x"])
def test_an_address_that_names_nothing_is_404(api, path):
    assert problem(api.call("GET", path)) == (404, "not_found", None)


def test_captured_html_is_never_a_page_of_our_origin(api, group):
    submit()
    job = finish(claim_job(group), captures=[Capture('é "a".html', "text/html", b"<script>1</script>", is_output=True)])
    (artifact,) = api.call("GET", f"jobs/{job.pk}").json()["artifacts"]
    download = api.get(artifact["url"])
    assert (download.content, artifact["bytes"]) == (b"<script>1</script>", 18)
    assert download["Content-Disposition"].startswith("attachment")
    assert download["Content-Security-Policy"].startswith("sandbox")
    assert download["X-Content-Type-Options"] == "nosniff"


def test_a_viewer_sees_the_lifecycle_and_none_of_the_content(group):
    submit(url=f"{PAGE}?private")
    job = finish(
        claim_job(group),
        failure=Failure(ErrorKind.APPLICATION, "step_failed", "private"),
        warnings=[JobWarning("denied", "private")],
        result={"private": 1},
        captures=[Capture("private.pdf", "application/pdf", b"")],
    )
    viewer = Api(add_user("viewer", "viewer"))
    for path in (f"jobs/{job.pk}", "jobs", f"events?subject={job.pk}"):
        shown = viewer.call("GET", path).content
        assert (b"step_failed" in shown, b"private" in shown) == (True, False)


def test_the_fleet_reads_back_with_its_limit_called_provisional(api, group):
    job = submit()
    claimed = claim_job(group)
    (host,), (shown,) = (api.call("GET", listing).json()["results"] for listing in ("hosts", "groups"))
    assert (host["running"], host["reserved_for"]) == (1, None)
    assert [(limit["class"], limit["per_host"], limit["basis"]) for limit in host["limits"]] == [
        ("default", 4, "provisional")
    ]
    assert (shown["running"], shown["limit"]) == (1, 4)
    assert [lease["job"] for lease in api.call("GET", "leases?live=true").json()["results"]] == [str(job.pk)]
    finish(claimed)
    assert api.call("GET", "leases?live=true").json() == {"results": [], "next": None}
    assert len(api.call("GET", "leases?live=false").json()["results"]) == 1


def test_a_token_is_stored_as_a_digest_and_ends_by_revocation_expiry_or_its_users_end(api, admin):
    def status_with(token):
        return Client(headers={"Authorization": f"Bearer {token['token']}"}).get("/api/v1/jobs").status_code

    user = add_user("viewer", "viewer")
    revoked, expired, orphaned = (api.call("POST", "tokens", {"user": "viewer"}).json() for _ in range(3))
    assert [status_with(token) for token in (revoked, expired, orphaned)] == [200] * 3
    assert revoked["token"] not in str(list(Token.objects.values())) + api.call("GET", "events").text

    api.call("POST", f"tokens/{revoked['id']}/revoke")
    Token.objects.filter(pk=expired["id"]).update(expires_at=Now())
    assert [status_with(token) for token in (revoked, expired, orphaned)] == [401, 401, 200]
    user.is_active = False
    user.save()
    assert status_with(orphaned) == 401


def test_a_token_cannot_make_one_that_outlives_it(api):
    brief = api.call("POST", "tokens", {"expires_days": 1}).json()
    client = Client(headers={"Authorization": f"Bearer {brief['token']}"})
    assert client.post("/api/v1/tokens", "{}", "application/json").json()["expires_at"] == brief["expires_at"] != None  # noqa: E711


def test_a_console_session_is_no_key_to_the_api(admin, client):
    client.force_login(admin, "apps.console.backend.People")
    response = client.get("/api/v1/jobs")
    assert (problem(response)[:2], response["WWW-Authenticate"]) == ((401, "unauthenticated"), "Bearer")


def test_the_openapi_document_is_valid_and_has_no_gaps(db, client, tmp_path):
    call_command("spectacular", "--fail-on-warn", file=str(tmp_path / "schema"))
    document = client.get("/api/v1/schema").json()
    validate(document)
    assert "image/png" in document["paths"]["/api/v1/screenshot"]["post"]["responses"]["200"]["content"]
    assert {"class", "url", "html", "steps"} <= document["components"]["schemas"]["JobRequest"]["properties"].keys()

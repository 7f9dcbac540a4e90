"""List and detail pages: job content, filters, pagination, events and query counts."""

import re
from datetime import timedelta

import pytest
from django.contrib import admin as django_admin
from django.contrib.auth.models import User
from django.core.files.storage import default_storage
from django.db import connection
from django.db.models.functions import Now
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.capacity.limits import staleness
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.pages.jobs import explanations, waterfall
from apps.core.auth import tokens
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event
from apps.fleet import groups
from apps.fleet.models import Host
from apps.jobs.models import Job, Lease
from apps.jobs.queue.wait_reasons import WaitingFor
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import Capture, JobWarning
from apps.policies.models import Route
from tests.apps.console.support import PNG, ConsoleClient, form_values, page_text, run_job
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, requested
from tests.support.factories.records import add_class, add_group, add_host, add_user, ask_for_group, finish, submit

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def group(host):
    return add_group(host)


@pytest.fixture
def failed(group):
    """A failed job with a distinct marker in each part of its content."""
    outcome = {
        "failure": Failure(ErrorKind.APPLICATION, "step_failed", f"error-words {MARKUP} \ud83d", step=2),
        "warnings": [JobWarning("console_error", f"warning-words {MARKUP}")],
        "result": {"value": f"result-words {MARKUP} \0 \ud83d"},
        "captures": [PNG, Capture(f"artifact-words {MARKUP}.html", "text/html", b"<script>1</script>")],
        "timings_ms": {"context": 12, "navigation": 1500},
    }
    return run_job(group, url="https://site.example/input-words", outcome=outcome)


def test_a_new_system_says_what_to_do_next(console):
    home = page_text(console.get("/admin/"))
    assert "No job can run No host is ready" in home
    assert "loadline worker --host" in home
    assert "loadline submit" in page_text(console.open(Job))
    assert "Nothing matches" in page_text(console.open(Job, state="failed"))


def test_a_hosts_limit_is_called_provisional_wherever_it_appears(console, host):
    for target in (Host, host, host.region):
        shown = page_text(console.open(target))
        assert shown.count("0 of 4 Provisional") == shown.count("0 of 4 ") > 0


def test_a_hosts_page_says_whether_the_sandbox_is_on(console, host):
    assert "The sandbox is unknown" in page_text(console.open(host))
    add_group(host)
    assert "The sandbox is on" in page_text(console.open(host))
    starting = ask_for_group(host)
    groups.activate(starting, {}, sandboxed=False, sandbox_note="No user namespaces.")
    assert "The sandbox is off No user namespaces." in page_text(console.open(host))


def test_a_jobs_page_explains_its_failure_and_its_attempt(console, failed):
    shown = page_text(console.open(failed))
    assert "The page or a step went wrong error-words" in shown
    assert "code step_failed · step 2" in shown
    assert "What to do: Compare the selector" in shown
    assert "Opening its context 12 ms Loading the page 1.5 s" in shown
    assert "Route default in local" in shown
    assert "Job failed" in shown
    assert "State Failed The page or a step went wrong" in shown
    assert "Failed The page or a step went wrong" in page_text(console.open(Job))


def test_content_is_only_for_those_who_may_see_it(console, failed):
    parts = [f"{part}-words" for part in ("input", "result", "error", "warning", "artifact")]
    assert all(part in console.open(failed).text for part in parts)

    operator = ConsoleClient(add_user("operator", "operator"))
    pages = operator.open(failed).text + operator.open(Job).text + operator.open(Event).text
    assert not [part for part in parts if part in pages]
    assert "step_failed" in page_text(operator.open(failed))


def test_a_sites_text_stays_text(console, failed):
    page = console.open(failed)
    assert MARKUP not in page.text
    assert page_text(page).count(MARKUP) == 4
    assert MARKUP not in console.open(Job, q=f'">{MARKUP}').text


def test_an_image_is_previewed_and_html_is_only_text_or_a_download(console, failed):
    image, captured = (cells.object_url(failed, "artifact", artifact.pk) for artifact in failed.artifacts.all())
    page = console.open(failed).text
    assert f'<img src="{image}"' in page
    assert f'src="{captured}"' not in page
    assert "&lt;script&gt;1&lt;/script&gt;" in page
    download = console.get(captured)
    assert download["Content-Disposition"].startswith("attachment")
    assert download["Content-Security-Policy"].startswith("sandbox")


def test_a_long_text_is_previewed_in_part_and_a_pdf_not_at_all(console, group):
    captures = [Capture("a.json", "application/json", b"7" * 10**6), Capture("a.pdf", "application/pdf", b"%PDF-1.7")]
    job = run_job(group, outcome={"captures": captures})
    page = console.open(job)
    assert "77 … The rest is in the file." in page_text(page)
    assert len(page.content) < 60_000
    assert not re.search("%PDF|<(iframe|embed|object)", page.text)

    default_storage.delete(job.artifacts.first().key)
    assert "a.json application/json" in page_text(console.open(job))


def test_the_waterfall_has_every_attempt_on_one_axis(console, group):
    job = submit()
    lost = Failure(ErrorKind.INFRASTRUCTURE, "browser_lost", "Gone.")
    finish(claims.claim_job(group), failure=lost, timings_ms={"context": 1000, "navigation": 3000})
    Job.objects.update(due_at=Now())
    claims.claim_job(group)
    start = timezone.now() - timedelta(days=1)
    job.attempts.filter(number=1).update(
        started_at=start, finished_at=start + timedelta(seconds=5), timings_ms={"context": 1000, "navigation": 3000}
    )
    job.attempts.filter(number=2).update(started_at=start + timedelta(seconds=8), timings_ms={"queued": 2000})
    drawn = waterfall.build_waterfall(list(job.attempts.all()), start + timedelta(seconds=10))
    assert [[(bar.name, float(bar.left), float(bar.width)) for bar in bars] for _, bars in drawn.attempts] == [
        [
            ("Queued", 0, 0),
            ("Opening its context", 0, 10),
            ("Loading the page", 10, 30),
            ("Storing, and the rest", 40, 10),
        ],
        [("Queued", 60, 20), ("Running", 80, 20)],
    ]
    assert "Attempt 1 browser_lost" in page_text(console.open(job))
    assert f'data-key="{job.pk}"' in console.open(Job, state="running").text


def test_every_wait_and_every_kind_of_error_has_an_explanation():
    assert (explanations.WAIT_REASONS.keys(), explanations.ERROR_KINDS.keys()) == (set(WaitingFor), set(ErrorKind))


def test_the_sidebar_marks_one_entry_and_leads_to_every_list(console, failed):
    def current(address):
        return re.findall(r'href="([^"]+)" aria-current="page"', console.get(address).text)

    assert current(cells.object_url(failed)) == [cells.url(Job)]
    assert current(cells.object_url(failed, "tried")) == [cells.url(Job, "try")]
    assert current(cells.url(Host, "map")) == [cells.url(Host, "map")]
    page = console.open(Lease).text
    assert re.findall(r"<details open>\s*<summary>(\w+)", page) == ["Records"]
    assert [model for model in django_admin.site.get_models() if f'href="{cells.url(model)}"' not in page] == []


def test_an_artifact_is_reached_only_through_its_own_job(failed):
    submitter = add_user("submitter", submits_to=["default"])
    own = submit(user=submitter)
    assert ConsoleClient(submitter).open(own, "artifact", failed.artifacts.first().pk).status_code == 404


def test_a_large_result_is_cut_short(console, group):
    page = console.open(run_job(group, outcome={"result": {"value": "x" * 4_000_000}}))
    assert len(page.content) < 200_000
    assert "the API has all of it" in page_text(page)


def test_a_queued_job_says_what_it_waits_for_and_can_be_cancelled(console, group):
    job = submit()
    page = console.open(job)
    assert "Waiting for a slot" in page_text(page)
    after = console.post(cells.object_url(job, "cancel"), form_values(page), follow=True)
    assert "State Cancelled" in page_text(after)
    assert "Cancel job" not in after.text


def test_jobs_are_found_by_filters_and_search(console, failed):
    add_class("other")
    queued = submit("other")

    def found(**query):
        page = console.open(Job, **query).text
        return [job for job in (failed, queued) if f'data-key="{job.pk}"' in page]

    assert found(state="", q="") == [failed, queued]
    assert found(state="failed") == found(q="step_failed") == found(q=f" {str(failed.pk).upper()} ") == [failed]
    assert found(**{"class": "other"}) == found(q=str(queued.pk)[:8]) == [queued]
    assert found(state="nonsense") == found(identity="nobody") == found(**{"class": "\0"}) == []


def test_the_log_is_searched_by_subject_or_kind(console, failed):
    assert console.open(Event, q=failed.pk).text.count(cells.object_url(failed)) == 3
    assert console.open(Event, q="job.failed").text.count(cells.object_url(failed)) == 1


@pytest.mark.parametrize(
    ("model", "lookup"), [(Job, "result__contains"), (User, "password__startswith"), (User, "email__startswith")]
)
def test_a_list_cannot_be_asked_about_what_it_hides(console, model, lookup):
    assert console.open(model, **{lookup: "a"}).status_code == 400


@pytest.mark.parametrize(
    "query", [{"q": "\0"}, {"q": "9" * 40}, {"p": "9" * 40}, {"p": "-1"}, {"o": "99"}, {"all": ""}]
)
def test_no_list_fails_on_an_odd_query(console, query):
    console.get("/admin/")
    for model in django_admin.site.get_models():
        assert console.open(model, **query).status_code == 200, model


def test_pages_of_a_list_cover_every_row_once(console, host):
    jobs = [submit() for _ in range(51)]
    first, second = console.open(Job).text, console.open(Job, p=2).text
    assert [(first + second).count(f'data-key="{job.pk}"') for job in jobs] == [1] * 51
    assert (">Next<" in first, ">Next<" in second) == (True, False)


def test_a_list_ends_at_its_last_page_and_says_how_to_reach_the_rest(console, monkeypatch):
    monkeypatch.setattr("apps.console.components.changelist._MAX_PAGES", 2)
    Event.objects.bulk_create(Event(kind="host.ready", subject=f"host-{number}-") for number in range(101))
    last = console.open(Event, p=5000).text
    assert ("host-1-" in last, "host-0-" in last, ">Next<" in last) == (True, False, False)
    assert "Filter or search" in last
    console.get(cells.url(Event), {"p": 2}, headers={"Loadline-Live": "1"})
    assert "Filter or search" not in console.open(Event).text


def test_pages_follow_what_their_figures_come_from(console, host):
    for target in (Job, submit()):
        assert console.open(target).watches >= {"job", "host", "class"}
    assert "clock" in console.open(Route.objects.get()).watches


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"expected_s": 120}, "expected 2 min"),
        ({"jobs_per_s": 120}, "jobs per s 120"),
        ({"expires_at": "2027-01-01 13:41:47.527152+01:00"}, "expires at 2027-01-01 12:41:47"),
        ({"digest": "ab" * 32}, "digest abababababab"),
        ({"open_job": "8441664d-a118-4885-93e5-79662457da2f"}, "open job 8441664d"),
        ({"summary": MARKUP, "next": "Wait.", "note": "Mine."}, f"{MARKUP} note Mine."),
        ({"changes": {"queue.max_age_s": {"from": 3600, "to": 3601}}}, "queue max age 3600 s → 3601 s"),
    ],
)
def test_an_events_data_is_formatted(console, data, expected):
    event = Event.objects.create(kind="host.margin_lost", subject="it", data=data)
    assert page_text(console.open(Event, q="it")).endswith(f"Host margin lost it Loadline {expected}")
    assert f">Event {event.pk}<" in console.open(event).text


def test_a_jobs_page_says_what_it_was_asked_to_do(console, host):
    url = "https://site.example/"
    for job, expected in [
        ({"url": url, "wait_for": "#a", "output": "pdf"}, f"Opens {url} Waits for selector #a Steps — Output PDF"),
        ({"html": "<p>", "output": {"type": "content"}}, "Opens HTML of 3 bytes Waits for — Steps — Output HTML"),
        ({"url": url, "output": {"type": "screenshot", "full_page": True}}, "Output Screenshot of the whole page"),
        ({"url": url}, "Output Screenshot of the window"),
    ]:
        assert expected in page_text(console.open(submit(**job)))


def test_a_route_says_what_an_unset_field_means(console, admin):
    shown = page_text(console.open(Route.objects.get()))
    assert "Most jobs at once No limit" in shown
    assert "Allow only Any public address Deny None Proxy Proxy Direct" in shown
    ENTRY_KINDS["routes"].update(admin, Route.objects.get(), {"proxy": "http://proxy.example:3128"})
    assert "Direct" not in page_text(ConsoleClient(add_user("viewer", "viewer")).open(Route.objects.get()))


def test_a_policy_names_the_pool_that_it_has_by_default(console, admin):
    save_entry("isolation_policies", admin, {"name": "apart", "boundary": "context"})
    assert "Pool apart" in page_text(console.open(ENTRY_KINDS["isolation_policies"].get_queryset().get(name="apart")))


def test_a_live_fetch_leaves_a_message_for_the_page_that_it_is_meant_for(console):
    saved = console.fill(ENTRY_KINDS["regions"].model, "add", name="eu")
    assert "Saved the region" not in console.get("/admin/", headers={"Loadline-Live": "1"}).text
    assert "Saved the region eu" in console.get(saved.url).text


def test_queries_do_not_grow_with_the_rows(console, admin):
    def grow(name):
        add_user(name, "viewer", submits_to=["default"])
        for key in ("regions", "routes", "profiles", "isolation_policies"):
            save_entry(key, admin, {"name": name})
        workload_class = add_class(name, owner=name)
        save_entry("identities", admin, {"name": name, "class": name})
        tokens.issue(admin, admin)
        host = add_host(name)
        requested(approved(workload_class, host, terms={"per_host": 5}).measurement)
        workload_class.representative = {"html": "Changed"}
        workload_class.save()
        staleness.update_staleness()
        return run_job(add_group(host), name, identity=name)

    def queries(url):
        with CaptureQueriesContext(connection) as captured:
            assert console.get(url).status_code == 200
        return [query["sql"] for query in captured]

    job = grow("first")
    lists = ["/admin/", cells.url(Host, "map"), *map(cells.url, django_admin.site.get_models())]
    few = {url: len(queries(url)) for url in lists}
    for number in range(3):
        grow(f"more-{number}")
    assert {url: len(queries(url)) for url in lists} == few
    assert few.pop("/admin/") <= 28
    assert max(few.values()) <= 9
    assert len(queries(cells.object_url(job))) <= 14

    for _ in range(20):
        submit()
    assert len(queries(cells.url(Job))) <= 11
    for statement in (sql for model in (Job, Event, Lease) for sql in queries(cells.url(model))):
        assert '"result"' not in statement
        assert not statement.startswith("SELECT COUNT(")


def test_a_list_is_planned_for_its_own_filter_however_often_it_is_read(console):
    for _ in range(8):
        console.get("/admin/jobs/job/?state=queued")
    with connection.cursor() as cursor:
        prepared = [text for (text,) in cursor.execute("SELECT statement FROM pg_prepared_statements")]
    assert prepared
    assert [sql for sql in prepared if 'ORDER BY "jobs_job"."created_at" DESC LIMIT 51' in sql] == []

"""Pages for incidents and alerts, and their sections on class and host pages."""

import re

from asgiref.sync import async_to_sync
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.console.components import cells
from apps.fleet.models import Level, Restraint
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, AlertKind, Incident
from apps.incidents.sections import export_markdown
from apps.jobs import controls
from apps.policies.models import WorkloadClass
from tests.apps.console.browser_support import open_browser_page
from tests.apps.console.incident_records import add_alert, add_readings
from tests.apps.console.support import ConsoleClient, field_errors, page_text, run_job
from tests.apps.console.test_accessibility import DESKTOP, PHONE, find_accessibility_faults
from tests.apps.console.test_release_roles import promoted, shop  # noqa: F401 (a fixture)
from tests.apps.incidents.support import NOT_FOUND, get_restraints, run_cycles, short_of_memory, state, verified
from tests.apps.notifications.support import subscribe
from tests.support.factories.records import add_class, add_group, add_user, submit
from tests.support.factories.rollouts import candidate

MARKUP = "<img src=x onerror=alert(1)> `rm`"


def default():
    return WorkloadClass.objects.get(name="default")


def queries(console, row):
    with CaptureQueriesContext(connection) as captured:
        assert console.open(row).status_code == 200
    return len(captured)


def test_an_incident_is_walked_to_its_authorised_end(console, host):
    run_job(add_group(host))
    incident = verified(host)
    page = console.open(incident)
    shown = page_text(page)
    assert re.search("1 Containing .* 2 Recovering .* 3 Waiting for authorisation .* Closed to come", shown)
    assert "Representative work Passed" in shown
    assert re.search("default Before its own jobs 1 of 1 .* default After its representative job 6 of 6", shown)
    for title in ("Available memory", "Running", "Queue depth", "Queue age", "Throughput", "p95", "Close time"):
        assert f"<figcaption>{title}" in page.text
    assert page.text.count('<path class="ll-mark"') == 3 * page.text.count("<figcaption>")

    form = console.open(incident, "authorise")
    assert "default on one goes from 2 to 4 at once, its provisional limit." in page_text(form)
    after = console.send(form, comment="Looks well.")
    assert (state(incident), get_restraints()) == ("closed", {})
    page = console.get(after.url)
    assert "admin authorised the normal limit. Looks well." in page_text(page)
    assert "Available memory" in page.text
    assert "clock" not in page.watches
    assert console.fill(incident, "authorise").status_code == 409


def test_a_class_that_an_incident_holds_back_says_so_beside_its_mode(console, host):
    for number, level in enumerate((Level.STOPPED, Level.RATIONED)):
        Restraint.objects.create(incident_id=number, workload_class=default(), level=level)
    for target in (WorkloadClass, default(), default().isolation, add_alert(default())):
        assert "Serving Takes no new jobs" in page_text(console.open(target))


def test_authorising_says_when_another_incident_still_holds_the_limit_down(console, host):
    incident = verified(host)
    Restraint.objects.create(incident_id=incident.pk + 1, host=host, level=Level.REDUCED)
    assert "stays at 2 at once. Something else keeps it below its provisional limit of 4." in page_text(
        console.open(incident, "authorise")
    )


def test_one_is_opened_by_hand_and_reviewed(console, host):
    reports = add_class("reports", incident_queued="cancel", incident_finish_within_s=30)
    job = submit("reports")
    assert "refuse new jobs: default, reports." in page_text(console.open(Incident, "open", host="one"))
    form = console.open(Incident, "open", **{"class": "reports"})
    assert "Running jobs of reports are cancelled after 30 s. Queued jobs of reports are cancelled." in page_text(form)
    assert "reason" in field_errors(console.send(form, reason=" "))
    page = console.get(console.send(form, reason=MARKUP).url)
    job.refresh_from_db()
    assert (get_restraints(), job.state) == ({"reports": "stopped"}, "cancelled")
    assert "is open on the class reports already" in page_text(console.send(form, reason="Again."))

    incident = Incident.objects.get()
    for response in (page, console.open(reports)):
        assert MARKUP in page_text(response)
        assert "<img src=x" not in response.text
    assert "That is for its owner or an operator." in page_text(
        ConsoleClient(add_user("viewer", "viewer")).open(incident)
    )
    console.fill(incident, "review", reason="It is over.")
    assert state(incident) == "recovering"
    assert "Observation Not yet" in page_text(console.open(incident))
    for odd in ({"host": "none"}, {"host": "one", "class": "reports"}, {"class": "\0"}, {"x": "1"}):
        assert console.open(Incident, "open", **odd).status_code in (400, 404)


def test_a_note_stays_text_and_one_that_is_refused_is_not_lost(console, host):
    incident = short_of_memory(host)
    page = console.get(console.fill(incident, "note", text=MARKUP).url)
    assert f"Note by admin {MARKUP}" in page_text(page)
    assert "<img src=x" not in page.text
    refused = console.fill(incident, "note", text="rings a \a bell")
    assert ("printable" in field_errors(refused)["text"], "rings a" in refused.text) == (True, True)
    download = console.open(incident, "markdown")
    assert download["Content-Disposition"] == f'attachment; filename="incident-{incident.pk}.md"'
    assert download.text == export_markdown(incident)


def test_a_longer_timeline_takes_no_more_queries(console, admin, host):
    incident = verified(host)
    rows = [incident, add_alert(default()), host, default()]
    few = [queries(console, row) for row in rows]
    for _ in range(3):
        incident_services.add_note(admin, incident, "More.")
        run_cycles()
    assert [queries(console, row) for row in rows] == few
    assert few[0] <= 32
    assert few[1] <= 10


def test_an_open_incidents_page_refreshes_without_events(console, host):
    assert "clock" in console.open(verified(host)).watches


def test_an_alert_leads_to_its_action_until_that_is_taken(console, admin, host):
    alert = add_alert(default())
    add_readings("class", "default", 20, lambda index: {"levels": {"queue_age_s": 5 * index}})
    page = console.open(alert)
    assert "between 0 and 95 s" in page.text
    assert alert.command in page_text(page)
    assert cells.object_url(alert) in console.open(default()).text
    drain = f'"{cells.object_url(default(), "drain")}"'
    assert drain in page.text
    assert drain not in ConsoleClient(add_user("viewer", "viewer")).open(alert).text
    controls.apply(admin, default(), controls.Control.DRAIN)
    assert drain not in console.open(alert).text

    group = add_group(host)
    for kind in AlertKind:
        Alert.objects.update(kind=kind, workload_class=None, host=host, group=group)
        assert f'"{cells.object_url(group, "drain")}"' in console.open(alert).text


def test_an_alert_about_a_new_release_leads_to_its_rollback(console, shop, host):  # noqa: F811
    alert, release = add_alert(shop), candidate("157.0.1", host)
    Alert.objects.update(action="roll_back", command=f"loadline release rollback {release} --class {shop}")
    rollback = cells.object_url(release, "rollback")
    assert rollback not in console.open(alert).text
    promoted(release, shop, host)
    assert f'"{rollback}?class={shop}">Roll back {release}<' in console.open(alert).text
    assert rollback not in ConsoleClient(add_user("reader", "viewer")).open(alert).text
    Alert.objects.update(workload_class=None, host=host, command=f"loadline release rollback {release}")
    assert f'"{rollback}">Roll back {release}<' in console.open(alert).text


def test_a_class_and_a_host_show_their_signals(console, host):
    assert "No job is waiting. The last hour It has had no job" in page_text(console.open(default()))
    assert "There is no reading of the last hour" in page_text(console.open(host))
    group = add_group(host)
    run_job(group, outcome={"timings_ms": {"navigation": 2000}})
    run_job(group, outcome={"failure": NOT_FOUND})
    run_cycles()
    controls.apply(default().owner, host, controls.Control.PAUSE)
    submit()
    shown = page_text(console.open(default()))
    assert "100% of the wait is for the hosts' pause or drain to end; more hosts would not help." in shown
    assert "Admitted 2 Succeeded 1 Retried 0 Cancelled 0 Failed or expired, by kind 1 application" in shown
    assert "Loading the page 2 s 2 s 2 s" in shown
    assert re.search("Available memory .* Emergency threshold .* CPU in use .* Residual", page_text(console.open(host)))


def test_the_on_call_pages_are_accessible(console, admin, host, chromium_path):
    subscription = subscribe()
    incident = verified(host)
    incident_services.add_note(admin, incident, "x" * 300)
    submit()
    addresses = [*map(cells.object_url, (incident, default())), cells.object_url(subscription, "edit")]

    async def look():
        async with open_browser_page(console, chromium_path) as page:
            for address in addresses:
                await page.goto(address)
                for theme, size in (("light", PHONE), ("dark", DESKTOP)):
                    await page.set_viewport_size(size)
                    await page.evaluate("theme => document.documentElement.className = theme", theme)
                    assert await find_accessibility_faults(page) == [], (address, theme)
            await page.get_by_role("radio", name="Webhook").press("ArrowRight")
            assert [await page.get_by_label(label).is_visible() for label in ("Webhook URL", "Slack URL")] == [
                False,
                True,
            ]

    async_to_sync(look)()

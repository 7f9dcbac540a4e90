"""The chapters of the demo. Each acts through the API and the commands, and reports only what their responses show."""

from importlib import resources
from string import Template
from typing import Any

from controlplane.demo import traffic
from controlplane.demo.site import DEPOTS, INVOICES_AT_ONCE
from controlplane.demo.system import ChapterFailed, DemoSystem
from controlplane.demo.tour import Chapter, ChapterResult, Tour

BURST_PER_S = 15
CANDIDATE = "next"

_REJECTIONS_TO_WAIT_FOR = 60
_TRIAL_TIMEOUT_S = 900
"""A measurement and a comparison both finish well within this."""
_SHORT_JOB_TIMEOUT_S = 1
"""The alert needs eight timeouts in 12 s, even from a host with few slots."""


def _wait_for_results(system: DemoSystem, path: str, failure_message: str) -> Any:
    return system.wait_for(lambda: system.api("GET", path)["results"], failure_message)


def _wait_until_finished(system: DemoSystem, path: str) -> dict[str, Any]:
    def finished() -> dict[str, Any] | None:
        trial: dict[str, Any] = system.api("GET", path)
        return trial if trial["finished_at"] else None

    return system.wait_for(finished, "It had not ended", _TRIAL_TIMEOUT_S)


def show_classes(tour: Tour, result: ChapterResult) -> None:
    system, site = tour.system, tour.site
    policy = Template((resources.files("controlplane.demo") / "policy.yaml").read_text(encoding="utf-8"))
    system.run_command("apply", "-", input_text=policy.substitute(site=site.address))
    for depot, account in site.accounts.items():
        for key, value in account._asdict().items():
            system.api("PUT", f"identities/{depot}/secrets/{key}", {"value": value})
    tour.cleanup.enter_context(traffic.light_load(system, site))
    tour.say(result, "Screenshots of a catalogue, invoices as PDF and reports behind a login are now coming in.", "")

    def first_job(query: str) -> str:
        succeeded = _wait_for_results(system, f"jobs?state=succeeded&{query}", f"No job with {query} had succeeded")
        return str(succeeded[-1]["id"])

    jobs = {name: first_job(f"class={name}") for name in ("screenshots", "invoices")}
    jobs |= {depot: first_job(f"identity={depot}") for depot in DEPOTS}
    result.facts = {"jobs": jobs, "logins": len(site.sessions)}
    text = f"The identities {', '.join(DEPOTS)} have each logged in, and keep their sessions. This is one's report:"
    tour.say(result, text, f"jobs/job/{jobs[DEPOTS[0]]}/")


def show_burst(tour: Tour, result: ChapterResult) -> None:
    system = tour.system
    text = f"Invoices are asked for at {BURST_PER_S} a second, of a site that makes {INVOICES_AT_ONCE} at a time."
    tour.say(result, text, "")
    with traffic.fixed_rate_load(system, traffic.invoice_jobs(tour.site), BURST_PER_S) as submitter:
        system.wait_for(lambda: submitter.rejections.total() >= _REJECTIONS_TO_WAIT_FOR, "The queue had not filled")
        why = system.api("GET", "classes/invoices/why")
    result.facts = {"accepted": submitter.accepted, "refused": dict(submitter.rejections), "why": why["cause"]}
    refused = " and ".join(f"{count} got 429 {code}" for code, count in submitter.rejections.items())
    tour.say(result, f"{submitter.accepted} were accepted, and {refused}, with the time to wait.")
    tour.say(result, f"`loadline why invoices`: {why['headline']} {why['advice']}")


def show_measurement(tour: Tour, result: ChapterResult) -> None:
    system = tour.system
    owner = system.api("POST", "tokens", {"user": "billing"})["token"]
    for text in (
        "The user billing, who owns invoices, measures it. The host takes no other work for up to 2 minutes.",
        "It is measured once more.",
    ):
        started = system.api("POST", "measurements?confirm=true", {"class": "invoices", "quick": True}, token=owner)
        tour.say(result, text, f"capacity/measurement/{started['id']}/")
        report = _wait_until_finished(system, f"measurements/{started['id']}")
        result.facts = {"measurement": report["id"], "state": report["state"]}
        if report["state"] != "inconclusive":
            break
        tour.say(result, f"That was inconclusive. {report['progress']}")
    if report["state"] != "conclusive":
        raise ChapterFailed(f"The measurement was {report['state']}, so there is no limit to ask for.")
    limit, bottleneck = report["recommended_limit"], report["bottleneck"]
    tour.say(result, f"It recommends {limit} at once. {bottleneck['explanation']}")
    body = {"measurement": report["id"], "reason": "Invoices run at a limit that nobody has measured."}
    request = system.api("POST", "limit-requests", body, token=owner)
    result.facts |= {"recommended_limit": limit, "bottleneck": bottleneck["cause"], "request": request["id"]}
    text = "billing has asked for that limit, and cannot approve it. You can:"
    tour.say(result, text, f"capacity/limitrequest/{request['id']}/")


def show_release(tour: Tour, result: ChapterResult) -> None:
    system = tour.system
    system.run_command("release", "add", CANDIDATE, str(system.browser), "--option=--disable-remote-fonts")
    system.wait_for(lambda: system.api("GET", f"releases/{CANDIDATE}")["hosts"], "No host held the candidate")
    compared = system.api("POST", f"releases/{CANDIDATE}/compare?confirm=true", {"class": "screenshots"})
    number = compared["results"][0]["id"]
    text = f"The candidate `{CANDIDATE}` is this browser without web fonts. It takes turns with the active release."
    tour.say(result, text, f"rollouts/comparison/{number}/")
    report = _wait_until_finished(system, f"comparisons/{number}")
    result.facts = {"comparison": number, "state": report["state"], "why": report["progress"]}
    if report["state"] != "blocked":
        raise ChapterFailed(f"The comparison ended as {report['state']}. {report['progress']}")
    tour.say(result, f"It is blocked, and cannot be promoted. {report['progress']}")


def show_incident(tour: Tour, result: ChapterResult) -> None:
    system, site = tour.system, tour.site
    tour.say(result, f"In a moment the catalogue hangs, under callers who give a job {_SHORT_JOB_TIMEOUT_S} s.", "")
    with traffic.fixed_rate_load(system, traffic.screenshot_jobs(site), 1):
        system.sleep(10)  # the incident's charts begin with this
    impatient = (job | {"timeout_s": _SHORT_JOB_TIMEOUT_S} for job in traffic.screenshot_jobs(site))
    with site.hanging(), traffic.fixed_rate_load(system, impatient, 3):
        alerts = _wait_for_results(system, "alerts?class=screenshots&kind=timeouts", "There was no alert")
        tour.say(result, f"An alert is raised. {alerts[0]['summary']}")
        opened = _wait_for_results(system, "incidents?class=screenshots&cause=timeouts", "Nothing had opened")
    number = opened[0]["id"]
    result.facts = {"alert": alerts[0]["id"], "incident": number}
    text = "The alert stood, so an incident has stopped the class's admission. Now the site mends."
    tour.say(result, text, f"incidents/incident/{number}/")
    incident: dict[str, Any] = {}

    def has_recovered() -> bool:
        incident.update(system.api("GET", f"incidents/{number}"))
        result.facts["state"] = incident["state"]
        return incident["state"] in ("verified", "closed")  # the user may authorise it before the next poll

    try:
        system.wait_for(has_recovered, "The recovery had not passed")
    except ChapterFailed as failure:
        unmet = [check["detail"] for check in incident["checks"] if not check["is_met"]]
        raise ChapterFailed(" ".join([str(failure), *unmet])) from None
    tour.say(result, "The recovery has passed its checks. The class runs at a reduced limit until it is authorised.")
    delivered = len(system.api("GET", "deliveries?subscription=pager&state=delivered")["results"])
    result.facts["delivered"] = delivered
    tour.say(result, f"Along the way, the subscription `pager` has delivered {delivered} webhooks.")


CHAPTERS = [
    Chapter("classes", "Three classes of work", show_classes),
    Chapter("burst", "A burst meets backpressure", show_burst),
    Chapter("measurement", "A limit is measured", show_measurement, "Approve the limit"),
    Chapter("release", "A browser upgrade is compared", show_release, "See what the candidate broke"),
    Chapter("incident", "An incident", show_incident, "Authorise the normal limit"),
]

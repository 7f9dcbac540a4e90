"""The story. Each chapter acts through the API and the commands, and says only what their answers show."""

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
"""A measurement and a comparison end by themselves, well within this."""
_SHORT_JOB_TIMEOUT_S = 1
"""The alert needs eight timeouts in 12 s, also from a host with few slots."""


def _get_results(system: DemoSystem, path: str) -> list[dict[str, Any]]:
    return list(system.ask("GET", path)["results"])


def _wait_until_finished(system: DemoSystem, path: str) -> dict[str, Any]:
    def finished() -> dict[str, Any] | None:
        trial: dict[str, Any] = system.ask("GET", path)
        return trial if trial["finished_at"] else None

    return system.until(finished, "It had not ended", _TRIAL_TIMEOUT_S)


def show_classes(stage: Tour, told: ChapterResult) -> None:
    system, site = stage.system, stage.site
    policy = Template((resources.files("controlplane.demo") / "policy.yaml").read_text(encoding="utf-8"))
    system.command("apply", "-", given=policy.substitute(site=site.address))
    for depot, account in site.accounts.items():
        for key, value in account._asdict().items():
            system.ask("PUT", f"identities/{depot}/secrets/{key}", {"value": value})
    stage.cleanup.enter_context(traffic.light_load(system, site))
    stage.say(told, "Screenshots of a catalogue, invoices as PDF and reports behind a login are now coming in.", "")

    def first_job(of: str) -> str:
        found = system.until(
            lambda: _get_results(system, f"jobs?state=succeeded&{of}"), f"No job with {of} had succeeded"
        )
        return str(found[-1]["id"])

    jobs = {name: first_job(f"class={name}") for name in ("screenshots", "invoices")}
    jobs |= {depot: first_job(f"identity={depot}") for depot in DEPOTS}
    told.facts = {"jobs": jobs, "logins": len(site.sessions)}
    words = f"The identities {', '.join(DEPOTS)} have each logged in, and keep their sessions. This is one's report:"
    stage.say(told, words, f"jobs/job/{jobs[DEPOTS[0]]}/")


def show_burst(stage: Tour, told: ChapterResult) -> None:
    system = stage.system
    words = f"Invoices are asked for at {BURST_PER_S} a second, of a site that makes {INVOICES_AT_ONCE} at a time."
    stage.say(told, words, "")
    with traffic.fixed_rate_load(system, traffic.invoice_jobs(stage.site), BURST_PER_S) as caller:
        system.until(lambda: caller.rejections.total() >= _REJECTIONS_TO_WAIT_FOR, "The queue had not filled")
        why = system.ask("GET", "classes/invoices/why")
    told.facts = {"accepted": caller.accepted, "refused": dict(caller.rejections), "why": why["cause"]}
    refused = " and ".join(f"{count} got 429 {code}" for code, count in caller.rejections.items())
    stage.say(told, f"{caller.accepted} were accepted, and {refused}, with the time to wait.")
    stage.say(told, f"`loadline why invoices`: {why['headline']} {why['advice']}")


def show_measurement(stage: Tour, told: ChapterResult) -> None:
    system = stage.system
    owner = system.ask("POST", "tokens", {"user": "billing"})["token"]
    for words in (
        "The user billing, who owns invoices, measures it. The host takes no other work for up to 2 minutes.",
        "It is measured once more.",
    ):
        begun = system.ask("POST", "measurements?confirm=true", {"class": "invoices", "quick": True}, token=owner)
        stage.say(told, words, f"capacity/measurement/{begun['id']}/")
        report = _wait_until_finished(system, f"measurements/{begun['id']}")
        told.facts = {"measurement": report["id"], "state": report["state"]}
        if report["state"] != "inconclusive":
            break
        stage.say(told, f"That was inconclusive. {report['progress']}")
    if report["state"] != "conclusive":
        raise ChapterFailed(f"The measurement was {report['state']}, so there is no limit to ask for.")
    limit, bottleneck = report["recommended_limit"], report["bottleneck"]
    stage.say(told, f"It recommends {limit} at once. {bottleneck['explanation']}")
    asked = {"measurement": report["id"], "reason": "Invoices run at a limit that nobody has measured."}
    request = system.ask("POST", "limit-requests", asked, token=owner)
    told.facts |= {"recommended_limit": limit, "bottleneck": bottleneck["cause"], "request": request["id"]}
    words = "billing has asked for that limit, and cannot approve it. You can:"
    stage.say(told, words, f"capacity/limitrequest/{request['id']}/")


def show_release(stage: Tour, told: ChapterResult) -> None:
    system = stage.system
    system.command("release", "add", CANDIDATE, str(system.browser), "--option=--disable-remote-fonts")
    system.until(lambda: system.ask("GET", f"releases/{CANDIDATE}")["hosts"], "No host held the candidate")
    compared = system.ask("POST", f"releases/{CANDIDATE}/compare?confirm=true", {"class": "screenshots"})
    number = compared["results"][0]["id"]
    words = f"The candidate `{CANDIDATE}` is this browser without web fonts. It takes turns with the active release."
    stage.say(told, words, f"rollouts/comparison/{number}/")
    report = _wait_until_finished(system, f"comparisons/{number}")
    told.facts = {"comparison": number, "state": report["state"], "why": report["progress"]}
    if report["state"] != "blocked":
        raise ChapterFailed(f"The comparison ended as {report['state']}. {report['progress']}")
    stage.say(told, f"It is blocked, and cannot be promoted. {report['progress']}")


def show_incident(stage: Tour, told: ChapterResult) -> None:
    system, site = stage.system, stage.site
    stage.say(told, f"In a moment the catalogue hangs, under callers who give a job {_SHORT_JOB_TIMEOUT_S} s.", "")
    with traffic.fixed_rate_load(system, traffic.screenshot_jobs(site), 1):
        system.wait(10)  # the incident's charts begin with this
    impatient = (it | {"timeout_s": _SHORT_JOB_TIMEOUT_S} for it in traffic.screenshot_jobs(site))
    with site.hanging(), traffic.fixed_rate_load(system, impatient, 3):
        alerts = system.until(
            lambda: _get_results(system, "alerts?class=screenshots&kind=timeouts"), "There was no alert"
        )
        stage.say(told, f"An alert is raised. {alerts[0]['summary']}")
        opened = system.until(
            lambda: _get_results(system, "incidents?class=screenshots&cause=timeouts"), "Nothing had opened"
        )
    number = opened[0]["id"]
    told.facts = {"alert": alerts[0]["id"], "incident": number}
    words = "The alert stood, so an incident has stopped the class's admission. Now the site mends."
    stage.say(told, words, f"incidents/incident/{number}/")
    story: dict[str, Any] = {}

    def has_recovered() -> bool:
        story.update(system.ask("GET", f"incidents/{number}"))
        told.facts["state"] = story["state"]
        return story["state"] in ("verified", "closed")  # the visitor may be quicker than the next look

    try:
        system.until(has_recovered, "The recovery had not passed")
    except ChapterFailed as missed:
        raise ChapterFailed(
            " ".join([str(missed), *(it["detail"] for it in story["checks"] if not it["is_met"])])
        ) from None
    stage.say(told, "The recovery has passed its checks. The class runs at a reduced limit until it is authorised.")
    told.facts["delivered"] = delivered = len(_get_results(system, "deliveries?subscription=pager&state=delivered"))
    stage.say(told, f"Along the way, the subscription `pager` has delivered {delivered} webhooks.")


CHAPTERS = [
    Chapter("classes", "Three classes of work", show_classes),
    Chapter("burst", "A burst meets backpressure", show_burst),
    Chapter("measurement", "A limit is measured", show_measurement, "Approve the limit"),
    Chapter("release", "A browser upgrade is compared", show_release, "See what the candidate broke"),
    Chapter("incident", "An incident", show_incident, "Authorise the normal limit"),
]

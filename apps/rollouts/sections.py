"""Terminal output for releases, gate checklists, comparisons, canaries and promotions."""

from collections.abc import Sequence

from rich.text import Text

from apps.core.rendering.terminal import JsonDocument, TerminalOutput, fact, line, table
from apps.rollouts import gate_schemas

_STYLES = {
    **dict.fromkeys(("pass", "met", "active", "same"), "green"),
    **dict.fromkeys(("inconclusive", "missing", "stale", "canary"), "yellow"),
    **dict.fromkeys(("blocked", "rolled_back", "differs"), "red"),
}
_NEED_LABELS = {
    "host": "Host",
    "comparison": "Compare",
    "measurement": "Measure",
    "profiles": "Profiles",
    "limit": "Limit",
    "live_jobs": "Live jobs",
    "canary": "Canary",
}
_INDENT = " " * 22


def _format_state(state: str, width: int = 0) -> Text:
    return line(state.replace("_", " ").ljust(width), _STYLES.get(state, ""))


def _format_scope(record: JsonDocument) -> str:
    return f"{record['class']} in {record['region']}"


def _format_number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def format_next_step(gate: JsonDocument) -> TerminalOutput:
    if step := gate["next_step"]:
        yield fact("Next", f"{step['what']}:")
        yield line(f"  {step['command']}", "bold")
    else:
        yield fact("Next", f"Nothing: {gate['release']} is active. `loadline release list` shows the others.")


def _format_scopes_in_state(release: JsonDocument, state: str) -> str:
    scopes = [_format_scope(standing) for standing in release["classes"] if standing["state"] == state]
    return "every class" if len(scopes) == len(release["classes"]) > 1 else ", ".join(scopes) or "-"


def format_releases(releases: Sequence[JsonDocument]) -> TerminalOutput:
    rows, waiting = [], []
    for release in releases:
        scopes = [_format_scopes_in_state(release, state) for state in ("active", "canary")]
        state = _format_state(release["state"])
        rows.append([release["name"], release["version"], state, len(release["hosts"]), *scopes])
        if any(standing["state"] in ("candidate", "canary") for standing in release["classes"]):
            waiting.append(release)
    yield from table("Releases", ["Name", "Version", "State", ">Hosts", "Active for", "Canary for"], rows)
    if not releases:
        yield fact("Next", "loadline up, whose browser becomes the first release")
    elif waiting:
        yield fact("Next", f"loadline release status {waiting[0]['name']}")
    else:
        yield fact("Next, for another browser", "loadline release add NAME BROWSER_PATH")


def format_release(release: JsonDocument, missing_hosts: Sequence[str]) -> TerminalOutput:
    """Describe a release. `missing_hosts` names the live hosts that do not have its build."""
    yield line(f"Release {release['name']}: ", "bold") + _format_state(release["state"])
    yield fact("Browser", " ".join([release["version"], f"({release['digest'][:12]})", *release["options"]]))
    yield fact("Held by", ", ".join(release["hosts"]) or "no live host")
    if missing_hosts:
        yield fact("Not held by", ", ".join(missing_hosts), "yellow")
        yield line("  To give it to one, run this on its machine, as its worker's user, with the same build:")
        yield line(f"  {gate_schemas.build_add_command(release['name'], release['options'])}")
    yield line()


def _format_row(step: str, status: str, message: str) -> Text:
    return line(f"  {step:<11}") + _format_state(status, 9) + line(message)


def format_checklist(checklist: JsonDocument) -> TerminalOutput:
    active = "" if checklist["state"] == "active" else f", while {checklist['active']} is active"
    yield line(f"{_format_scope(checklist)}: ", "bold") + _format_state(checklist["state"]) + line(active)
    has_shapes = len({item["shape"] for item in checklist["items"]} - {""}) > 1
    for item in checklist["items"]:
        shape = f"On {item['shape']}: " if has_shapes and item["shape"] else ""
        yield _format_row(_NEED_LABELS[item["need"]], item["status"], shape + item["message"])
        for number, fix in enumerate(item["fixes"]):
            yield line(f"{_INDENT}{'or ' if number else ''}{fix['command']}", "cyan")
    if running := checklist["canary"]:
        yield _format_row("Canary", "running", f"Canary {running['id']}, on {', '.join(running['hosts'])}.")
        yield from (line(_INDENT + text) for text in _format_live_figures(running))
    elif checklist["items"]:
        yield _format_row("Canary", *(("ready", "It can start.") if checklist["passes"] else ("later", "")))
    if checklist["items"]:
        yield _format_row("Promote", *(("ready", "The gate passes.") if checklist["passes"] else ("later", "")))
    yield line()


def _format_live_figures(canary: JsonDocument) -> list[str]:
    figures, lines = canary["figures"], []
    for name, traffic in ((canary["release"], figures["candidate"]), (canary["baseline"], figures["baseline"])):
        times = ", p50 {p50_s:.2f} s, p95 {p95_s:.2f} s".format_map(traffic) if traffic["p95_s"] is not None else ""
        unsettled = f", {traffic['unsettled']} did not settle" if traffic["unsettled"] else ""
        lines.append(f"{name}: {traffic['jobs']} live jobs, {traffic['failed']} failed{unsettled}{times}")
    return lines


def _format_figure_row(figure: JsonDocument) -> list[object]:
    interval = f"{_format_number(figure['low'], '+')} to {_format_number(figure['high'], '+')}"
    numbers = [_format_number(figure["baseline"]), _format_number(figure["candidate"])]
    numbers += [_format_number(figure["worse_by"], "+"), interval]
    label = f"{figure['name']} {figure['unit'].removeprefix('jobs')}"  # to fit in 80 columns
    return [label, *numbers, _format_number(figure["tolerated"]), _format_state(figure["verdict"])]


def format_comparison(comparison: JsonDocument) -> TerminalOutput:
    quick = " (quick)" if comparison["quick"] else ""
    sides = f"{comparison['release']} against {comparison['baseline']}"
    title = f"Comparison {comparison['id']}{quick}, {sides} for {_format_scope(comparison)}: "
    yield line(title, "bold") + _format_state(comparison["state"])
    yield line(comparison["progress"])
    hosts = " and ".join(dict.fromkeys([comparison["host"], comparison["baseline_host"]]))
    ran = f"; {len(comparison['blocks'])} blocks, {comparison['concurrency']} at once" if comparison["blocks"] else ""
    yield fact("Host", f"{hosts} ({comparison['shape']}){ran}")
    yield from (fact("Stale", change, "yellow") for change in comparison["stale"])
    if accepted := comparison["acceptance"]:
        yield fact(f"Accepted by {accepted['owner']}", accepted["reason"])
    yield line()
    yield from table(
        "Figures. One passes when all of its interval is below what is tolerated",
        ["", ">Baseline", ">Candidate", ">Worse by", ">Interval", ">Tolerated", ""],
        map(_format_figure_row, comparison["figures"]),
    )
    outputs = comparison["output"] or ()
    rows = [
        [row["name"] or "-", row["aspect"], _format_state("differs" if row["differs"] else "same"), row["summary"]]
        for row in outputs
    ]
    yield from table("Output", ["Name", "Aspect", "", ""], rows)
    if comparison["files"] and any(row["differs"] for row in outputs):
        yield line(f"The console shows the outputs side by side, on the page of comparison {comparison['id']}.")
        yield line()


def _format_refusals(title: str, refusals: Sequence[JsonDocument]) -> TerminalOutput:
    for refusal in refusals:
        scope = _format_scope(refusal)
        yield fact(f"{title}, {scope}", refusal["message"].removeprefix(f"For {scope}: "), "yellow")


def format_comparison_results(results: JsonDocument) -> TerminalOutput:
    for comparison in results["results"]:
        yield from format_comparison(comparison)
    yield from _format_refusals("Skipped", results["skipped"])
    yield line("Verdict: ", "bold") + _format_state(results["verdict"])


def format_canaries(outcome: JsonDocument) -> TerminalOutput:
    for canary in outcome["results"]:
        title = f"Canary {canary['id']} of {canary['release']}, for {_format_scope(canary)}"
        if canary["state"] == "running":
            yield fact(title, f"running, with one group on {', '.join(canary['hosts'])}")
            failures, slowdown = (f"{canary[name] * 100:g}%" for name in ("failure_rise", "slowdown"))
            yield line(f"  It is drained by itself if failures rise by {failures} of jobs, or p95 by {slowdown}.")
            yield line(f"  `loadline release status {canary['release']}` shows its live figures.")
        else:
            yield fact(title, canary["why"])
            yield from (line(f"  {text}") for text in _format_live_figures(canary))
    yield from _format_refusals("Held", outcome["held"])


def format_promotions(outcome: JsonDocument) -> TerminalOutput:
    for promotion in outcome["results"]:
        title = "Rolled back" if promotion["undoes"] else "Promoted"
        change = f"{promotion['release']} is active, in place of {promotion['baseline']}."
        yield fact(f"{title}, {_format_scope(promotion)}", change, "green")
        for limit in promotion["limits"]:
            terms = f"{limit['per_host']} per host, {limit['per_group']} per group"
            yield line(f"  Limit {limit['id']}: {terms}, on {limit['shape'] or 'any host shape'}")
        if not promotion["limits"]:
            yield line("  It runs at each host's provisional limit.")
        unmet = [item for item in promotion["evidence"] if item["status"] != "met"]
        yield from (fact("  To do", item["message"], "yellow") for item in unmet)
    yield from _format_refusals("Held", outcome["held"])
    first = outcome["results"][0]
    undo = "" if first["undoes"] else f" `loadline release rollback {first['release']}` takes it back."
    yield line(f"The old groups finish the jobs that they have.{undo}")


def format_profile_approvals(outcome: JsonDocument) -> TerminalOutput:
    for approval in outcome["results"]:
        yield fact(f"Approved, {_format_scope(approval)}", f"the profile {approval['profile']}")
    if not outcome["results"]:
        yield line("No profile was left to approve.")
    yield from _format_refusals("Held", outcome["held"])

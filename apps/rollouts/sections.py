"""Releases, their checklists, comparisons, canaries and promotions for a person at a terminal."""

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


def _format_scope(it: JsonDocument) -> str:
    return f"{it['class']} in {it['region']}"


def _format_number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def format_next_step(gate: JsonDocument) -> TerminalOutput:
    if step := gate["next_step"]:
        yield fact("Next", f"{step['what']}:")
        yield line(f"  {step['command']}", "bold")
    else:
        yield fact("Next", f"Nothing: {gate['release']} is active. `loadline release list` shows the others.")


def format_releases(found: Sequence[JsonDocument]) -> TerminalOutput:
    def on(release: JsonDocument, state: str) -> str:
        places = [_format_scope(it) for it in release["classes"] if it["state"] == state]
        return "every class" if len(places) == len(release["classes"]) > 1 else ", ".join(places) or "-"

    yield from table(
        "Releases",
        ["Name", "Version", "State", ">Hosts", "Active for", "Canary for"],
        (
            [
                it["name"],
                it["version"],
                _format_state(it["state"]),
                len(it["hosts"]),
                on(it, "active"),
                on(it, "canary"),
            ]
            for it in found
        ),
    )
    waiting = [it for it in found if any(its["state"] in ("candidate", "canary") for its in it["classes"])]
    if not found:
        yield fact("Next", "loadline up, whose browser becomes the first release")
    elif waiting:
        yield fact("Next", f"loadline release status {waiting[0]['name']}")
    else:
        yield fact("Next, for another browser", "loadline release add NAME BROWSER_PATH")


def format_release(it: JsonDocument, lacking: Sequence[str]) -> TerminalOutput:
    """`lacking` are the live hosts that do not hold it."""
    yield line(f"Release {it['name']}: ", "bold") + _format_state(it["state"])
    yield fact("Browser", " ".join([it["version"], f"({it['digest'][:12]})", *it["options"]]))
    yield fact("Held by", ", ".join(it["hosts"]) or "no live host")
    if lacking:
        yield fact("Not held by", ", ".join(lacking), "yellow")
        yield line("  To give it to one, run this on its machine, as its worker's user, with the same build:")
        yield line(f"  {gate_schemas.build_add_command(it['name'], it['options'])}")
    yield line()


def _format_checklist_row(step: str, status: str, message: str) -> Text:
    return line(f"  {step:<11}") + _format_state(status, 9) + line(message)


def format_checklist(it: JsonDocument) -> TerminalOutput:
    on = "" if it["state"] == "active" else f", while {it['active']} is active"
    yield line(f"{_format_scope(it)}: ", "bold") + _format_state(it["state"]) + line(on)
    has_shapes = len({item["shape"] for item in it["items"]} - {""}) > 1
    for item in it["items"]:
        shape = f"On {item['shape']}: " if has_shapes and item["shape"] else ""
        yield _format_checklist_row(_NEED_LABELS[item["need"]], item["status"], shape + item["message"])
        for number, fix in enumerate(item["fixes"]):
            yield line(f"{_INDENT}{'or ' if number else ''}{fix['command']}", "cyan")
    if running := it["canary"]:
        yield _format_checklist_row("Canary", "running", f"Canary {running['id']}, on {', '.join(running['hosts'])}.")
        yield from (line(_INDENT + text) for text in _format_live_figures(running))
    elif it["items"]:
        yield _format_checklist_row("Canary", *(("ready", "It can start.") if it["passes"] else ("later", "")))
    if it["items"]:
        yield _format_checklist_row("Promote", *(("ready", "The gate passes.") if it["passes"] else ("later", "")))
    yield line()


def _format_live_figures(canary: JsonDocument) -> list[str]:
    figures, lines = canary["figures"], []
    for name, traffic in ((canary["release"], figures["candidate"]), (canary["baseline"], figures["baseline"])):
        times = ", p50 {p50_s:.2f} s, p95 {p95_s:.2f} s".format_map(traffic) if traffic["p95_s"] is not None else ""
        lines.append(f"{name}: {traffic['jobs']} live jobs, {traffic['failed']} failed{times}")
    return lines


def _format_threshold(it: JsonDocument) -> str:
    return f"failures rise by {it['failure_rise'] * 100:g}% of jobs, or p95 by {it['slowdown'] * 100:g}%"


def _format_figure_row(it: JsonDocument) -> list[object]:
    interval = f"{_format_number(it['low'], '+')} to {_format_number(it['high'], '+')}"
    numbers = [
        _format_number(it["baseline"]),
        _format_number(it["candidate"]),
        _format_number(it["worse_by"], "+"),
        interval,
    ]
    label = f"{it['name']} {it['unit'].removeprefix('jobs')}"  # to fit in 80 columns
    return [label, *numbers, _format_number(it["tolerated"]), _format_state(it["verdict"])]


def format_comparison(it: JsonDocument) -> TerminalOutput:
    quick = " (quick)" if it["quick"] else ""
    title = f"Comparison {it['id']}{quick}, {it['release']} against {it['baseline']} for {_format_scope(it)}: "
    yield line(title, "bold") + _format_state(it["state"])
    yield line(it["progress"])
    on = " and ".join(dict.fromkeys([it["host"], it["baseline_host"]]))
    ran = f"; {len(it['blocks'])} blocks, {it['concurrency']} at once" if it["blocks"] else ""
    yield fact("Host", f"{on} ({it['shape']}){ran}")
    yield from (fact("Stale", change, "yellow") for change in it["stale"])
    if accepted := it["acceptance"]:
        yield fact(f"Accepted by {accepted['owner']}", accepted["reason"])
    yield line()
    yield from table(
        "Figures. One passes when all of its interval is below what is tolerated",
        ["", ">Baseline", ">Candidate", ">Worse by", ">Interval", ">Tolerated", ""],
        map(_format_figure_row, it["figures"]),
    )
    yield from table(
        "Output",
        ["Name", "Aspect", "", ""],
        (
            [one["name"] or "-", one["aspect"], _format_state("differs" if one["differs"] else "same"), one["summary"]]
            for one in it["output"] or ()
        ),
    )
    if it["files"] and any(one["differs"] for one in it["output"] or ()):
        yield from (line(f"The console shows the outputs side by side, on the page of comparison {it['id']}."), line())


def _format_refusals(title: str, held: Sequence[JsonDocument]) -> TerminalOutput:
    for it in held:
        yield fact(f"{title}, {_format_scope(it)}", it["message"].removeprefix(f"For {_format_scope(it)}: "), "yellow")


def format_comparison_results(it: JsonDocument) -> TerminalOutput:
    for one in it["results"]:
        yield from format_comparison(one)
    yield from _format_refusals("Skipped", it["skipped"])
    yield line("Verdict: ", "bold") + _format_state(it["verdict"])


def format_canaries(outcome: JsonDocument) -> TerminalOutput:
    for it in outcome["results"]:
        title = f"Canary {it['id']} of {it['release']}, for {_format_scope(it)}"
        if it["state"] == "running":
            yield fact(title, f"running, with one group on {', '.join(it['hosts'])}")
            yield line(f"  It is drained by itself if {_format_threshold(it)}.")
            yield line(f"  `loadline release status {it['release']}` shows its live figures.")
        else:
            yield fact(title, it["why"])
            yield from (line(f"  {text}") for text in _format_live_figures(it))
    yield from _format_refusals("Held", outcome["held"])


def format_promotions(outcome: JsonDocument) -> TerminalOutput:
    for it in outcome["results"]:
        title = "Rolled back" if it["undoes"] else "Promoted"
        yield fact(
            f"{title}, {_format_scope(it)}", f"{it['release']} is active, in place of {it['baseline']}.", "green"
        )
        for limit in it["limits"]:
            terms = f"{limit['per_host']} per host, {limit['per_group']} per group"
            yield line(f"  Limit {limit['id']}: {terms}, on {limit['shape'] or 'any host shape'}")
        if not it["limits"]:
            yield line("  It runs at each host's provisional limit.")
        yield from (fact("  To do", item["message"], "yellow") for item in it["evidence"] if item["status"] != "met")
    yield from _format_refusals("Held", outcome["held"])
    first = outcome["results"][0]
    undo = "" if first["undoes"] else f" `loadline release rollback {first['release']}` takes it back."
    yield line(f"The old groups finish the jobs that they have.{undo}")


def format_profile_approvals(outcome: JsonDocument) -> TerminalOutput:
    yield from (fact(f"Approved, {_format_scope(it)}", f"the profile {it['profile']}") for it in outcome["results"])
    if not outcome["results"]:
        yield line("No profile was left to approve.")
    yield from _format_refusals("Held", outcome["held"])

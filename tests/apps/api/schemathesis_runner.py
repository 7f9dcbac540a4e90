"""Run Schemathesis, guided by the tables of the role tests, which have a valid request for every operation."""

import random
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

import schemathesis
from schemathesis.engine import events, from_schema

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)
# Random data never matches an existing name, or an address that a route allows.
_NAME_FIELDS = {
    "class",
    "region",
    "profile",
    "identity",
    "host",
    "release",
    "owner",
    "route",
    "routes",
    "isolation",
    "url",
}


@dataclass
class KnownRequest:
    path: dict
    query: dict
    body: object
    user: str


@dataclass
class FuzzResult:
    statuses: dict = field(default_factory=lambda: defaultdict(Counter))
    faults: dict = field(default_factory=dict)

    def count(self, statuses=range(600)):
        return sum(counts[status] for counts in self.statuses.values() for status in counts if status in statuses)


def known_requests(document, table, ids):
    """Return the first request in the table for each operation, sent as the admin if an admin is allowed to."""
    known = {}
    for path, operations in document["paths"].items():
        pattern = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/?]+)", path.removeprefix("/api/v1/"))
        for method in map(str.upper, operations):
            matches = ((re.fullmatch(rf"{method} {pattern}(?:\?(.*))?", row[0]), row) for row in table)
            match, (_, body, allowed) = next(pair for pair in matches if pair[0])
            known[f"{method} {path}"] = KnownRequest(
                {name: value.format(**ids) for name, value in match.groupdict().items()},
                dict(parse_qsl(match.groups()[-1] or "")),
                body | {"measurement": ids["measurement"]} if body and "measurement" in body else body,
                "admin" if "admin" in allowed else min(allowed),
            )
    return known


def _add_examples(document, known):
    for label, request in known.items():
        method, path = label.split()
        operation, values = document["paths"][path][method.lower()], request.path | request.query | {"limit": "20"}
        for parameter in operation.get("parameters", ()):
            if (value := values.get(parameter["name"])) is not None:
                read = {"integer": int, "boolean": "true".__eq__}.get(parameter["schema"]["type"], str)
                parameter["example"] = read(value)
        if "requestBody" in operation:
            content = operation["requestBody"]["content"]["application/json"]
            content.setdefault("examples", {})["known"] = {"value": request.body or {}}


def _steer(case, request, chance):
    """Mix in the known request, so that most cases refer to existing rows and pass the first validation."""
    if chance.random() < 0.8:
        case.path_parameters = dict(request.path)
    if chance.random() < 0.5 and isinstance(case.body, dict) and case.media_type == "application/json":
        generated = sorted(case.body.keys() - _NAME_FIELDS)
        kept = chance.sample(generated, min(len(generated), chance.choice((1, 1, 2, 4))))
        case.body = dict(request.body or {}) | {name: case.body[name] for name in kept}
        case.query, case.headers = dict(request.query), {}


def generate(document, application, known, tokens, *, phases, examples, seed, only=""):
    """`examples` is the number of requests to each operation in the fuzzing phase."""
    _add_examples(document, known)
    # Data from responses contains random ids, which would make runs differ.
    no_response_data = {"extra-data-sources": {"responses": False}}
    generation = {"mode": "all", "max-examples": examples, "no-shrink": True, "database": "none"}
    config = {
        "seed": seed,
        "continue-on-failure": True,
        "suppress-health-check": ["all"],
        "cache": {"enabled": False},
        "analysis": {"constants": {"enabled": False}},
        "checks": {"enabled": False} | {name: {"enabled": True} for name in CHECKS},
        "generation": generation | {"with-security-parameters": False},
        "phases": {"stateful": {"enabled": False}}
        | {name: no_response_data | {"enabled": name in phases} for name in ("examples", "coverage", "fuzzing")},
    }
    schema = schemathesis.openapi.from_dict(document, config=schemathesis.Config.from_dict(config))
    # With a base URL, it would send its probes there instead of to the application.
    schema.app, schema.location = application, "/api/v1/schema"
    run, chances = FuzzResult(), {label: random.Random(f"{seed} {label}") for label in known}

    @schemathesis.hook
    def before_call(context, case, kwargs):
        request = known[label := case.operation.label]
        if case.meta.phase.name != "examples":
            _steer(case, request, chances[label])
        case.headers = {**(case.headers or {}), "Authorization": tokens[request.user]}

    try:
        for event in from_schema(schema.include(name_regex=only or ".")).execute():
            _record(event, run)
    finally:
        schemathesis.hooks.unregister(before_call)
    return run


def _record(event, run):
    if isinstance(event, events.NonFatalError):
        run.faults[event.label, event.info.title] = event.info.format()[:1000]
    elif isinstance(event, events.ScenarioFinished):
        recorder = event.recorder
        for case_id, interaction in recorder.interactions.items():
            if interaction.response:
                run.statuses[event.label][interaction.response.status_code] += 1
            for failure in filter(None, (check.failure_info for check in recorder.checks.get(case_id, ()))):
                report = f"{failure.failure.message[:600]}\n{failure.code_sample[:1000]}"
                run.faults.setdefault((event.label, failure.failure.title), report)

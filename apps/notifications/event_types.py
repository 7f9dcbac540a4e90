"""The event types that can be subscribed to, and the message for each."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

TEST = "subscription.test"
"""Sent only to the subscription being tested, whichever events it has chosen."""
FAILING = "subscription.failing"
"""Sent to all other subscriptions, whichever events they have chosen."""
RECOVERED = "subscription.recovered"
_ALSO_FOR_ALERT_RECEIVERS = {
    *("user.access_expiring", "user.access_expired", "user.password_expiring", "token.expiring"),
    "limit_request.approved_alone",
}

_JOB = "The job {subject} of {class}"
_REQUEST = "The request {subject} for a limit of {per_host} jobs of {class} per host"
_MEASUREMENT = "The measurement {subject} of {class}"
_COMPARISON = "The comparison {subject} of the release {release} with {baseline}, for {class},"
_CANARY = "The canary of the release {release} for {class} in {region}"
_ALERT = "{summary} {action} {command}"
_EXPIRY = "{summary} {advice}"
_INCIDENT = "{title}. {why} {next}"

MESSAGES = {
    "job.succeeded": f"{_JOB} succeeded.",
    "job.failed": f"{_JOB} failed: {{error_code}}.",
    "job.cancelled": f"{_JOB} was cancelled.",
    "job.expired": f"{_JOB} expired before it could start.",
    "alert.raised": f"Alert for {{where}}: {_ALERT}",
    "alert.repeated": f"The alert for {{where}} is still open: {_ALERT}",
    "alert.cleared": "The alert for {where} has cleared. It said: {summary}",
    "incident.opened": "Incident {subject} has opened: {title}. {summary} {next}",
    "incident.containing": f"Incident {{subject}} is being contained: {_INCIDENT}",
    "incident.held": f"Incident {{subject}} is waiting for a review: {_INCIDENT}",
    "incident.recovering": f"Incident {{subject}} is recovering: {_INCIDENT}",
    "incident.verified": f"Incident {{subject}} is waiting for authorisation: {_INCIDENT}",
    "incident.closed": f"Incident {{subject}} is closed: {_INCIDENT}",
    "incident.noted": "Incident {subject} ({title}) has a new note: {note}",
    "limit_request.pending": f"{_REQUEST} is waiting for approval.",
    "limit_request.approved": f"{_REQUEST} was approved.",
    "limit_request.approved_alone": f"{_REQUEST} was approved by its requester. {{summary}}",
    "limit_request.rejected": f"{_REQUEST} was rejected.",
    "limit_request.withdrawn": f"{_REQUEST} was withdrawn.",
    "limit_request.applied": f"{_REQUEST} needed no approval, and is in force.",
    "measurement.conclusive": f"{_MEASUREMENT} recommends a limit of {{recommended_limit}}.",
    "measurement.inconclusive": f"{_MEASUREMENT} was inconclusive.",
    "measurement.cancelled": f"{_MEASUREMENT} was cancelled.",
    "measurement.stale": f"{_MEASUREMENT} is stale ({{causes}}). Measure the class again.",
    "comparison.pass": f"{_COMPARISON} passed.",
    "comparison.blocked": f"{_COMPARISON} blocks the release.",
    "comparison.inconclusive": f"{_COMPARISON} was inconclusive.",
    "comparison.cancelled": f"{_COMPARISON} was cancelled.",
    "release.candidate": "The release {subject} is a candidate.",
    "release.waiting": "The release {subject} is still waiting to be promoted for {classes}.",
    "release.canary": "The release {subject} is in a canary.",
    "release.active": "The release {subject} is active.",
    "release.rolled_back": "The release {subject} was rolled back.",
    "release.retired": "The release {subject} is retired.",
    "canary.running": f"{_CANARY} has begun, on {{hosts}}.",
    "canary.promoted": f"{_CANARY} has ended in promotion.",
    "canary.stopped": f"{_CANARY} was stopped. {{why}}",
    "canary.rolled_back": f"{_CANARY} was rolled back. {{why}}",
    "class.release_promoted": "The class {subject} in {region} was promoted from {baseline} to {release}.",
    "class.release_rolled_back": "The class {subject} in {region} was rolled back from {baseline} to {release}.",
    "host.starting": "The host {subject} is starting.",
    "host.ready": "The host {subject} is ready.",
    "host.standby": "The host {subject} lacks an active release.",
    "host.stopping": "The host {subject} is stopping.",
    "host.stopped": "The host {subject} has stopped.",
    "host.lost": "The host {subject} has gone silent, and is taken for lost.",
    "host.paused": "The host {subject} is paused.",
    "host.draining": "The host {subject} is draining.",
    "host.resumed": "The host {subject} is serving again.",
    "host.retired": "The host {subject} is retired.",
    "host.starts_stopped": "The host {subject} is short of {shortage}, and starts no job.",
    "host.starts_resumed": "The host {subject} is no longer short of {shortage}.",
    "host.margin_lost": "The host {subject} has lost its memory margin for {class}. The action is: {action}.",
    "host.margin_restored": "The host {subject} has its memory margin for {class} again.",
    "host.diversion_changed": "The host {subject} has changed whether it diverts the jobs of {class}.",
    "host.restrained": "The host {subject} is held back by incident {incident}.",
    "host.released": "The host {subject} is no longer held back by incident {incident}.",
    "host.reserved": "The host {subject} is reserved for {purpose}.",
    "host.held": "The host {subject} has finished its work, and is held for {purpose}.",
    "host.returned": "The host {subject} is back from {purpose}.",
    "host.releases_changed": "The host {subject} now holds these releases: {releases}.",
    "host.os_image_changed": "The host {subject} now runs on {os_image}.",
    "identity.needs_login": "The identity {subject} needs someone to sign in again.",
    "identity.session_uncertain": "The session of the identity {subject} was not saved, and may be out of date.",
    "identity.overrun": "The job {job} was stopped while it held the identity {subject}.",
    "identity.session_imported": "A session was imported for the identity {subject}.",
    "identity.session_forgotten": "A session of the identity {subject} was forgotten.",
    "identity.secret_set": "The secret {key} of the identity {subject} was set.",
    "identity.secret_deleted": "The secret {key} of the identity {subject} was deleted.",
    "identity.certificate_set": "The client certificate of the identity {subject} for {origins} was set.",
    "identity.certificate_deleted": "The client certificate of the identity {subject} for {origins} was deleted.",
    "identity.created": "The identity {subject} was created.",
    "identity.changed": "The identity {subject} was changed.",
    "identity.deleted": "The identity {subject} was deleted.",
    "user.access_expiring": _EXPIRY,
    "user.access_expired": _EXPIRY,
    "user.access_restored": "{subject} has signed in again, which restores their access.",
    "user.approver_expiring": _EXPIRY,
    "user.approver_expired": _EXPIRY,
    "user.password_expiring": _EXPIRY,
    "user.password_expired": "The generated password of {subject} has expired. `loadline changepassword` sets one.",
    "token.expiring": _EXPIRY,
    "subscription.set_aside": "The subscription {subject} is not answering, and its deliveries wait.",
    "subscription.answering": "The subscription {subject} is answering again.",
    FAILING: "The subscription {subject} is failing, and may miss events. {summary} Run: loadline status",
    RECOVERED: "The subscription {subject} has recovered.",
}
_TEST_MESSAGE = "This is a test of the subscription {subject}."
_INCOMPLETE_MESSAGE = f"{_JOB} succeeded, but its result may be incomplete. Warnings: {{warnings}}."


def matches(patterns: Iterable[str], kind: str) -> bool:
    return any(kind.startswith(pattern[:-1]) if pattern.endswith("*") else kind == pattern for pattern in patterns)


def is_wanted(patterns: Collection[str], kind: str) -> bool:
    """Return true if the patterns choose the event, or if it is a warning for everyone who receives alerts."""
    return matches(patterns, kind) or (kind in _ALSO_FOR_ALERT_RECEIVERS and matches(patterns, "alert.raised"))


def validate_pattern(pattern: str) -> str:
    if any(matches([pattern], kind) for kind in MESSAGES):
        return pattern
    families = list(dict.fromkeys(f"{kind.partition('.')[0]}.*" for kind in MESSAGES))
    nearest = difflib.get_close_matches(pattern.lower(), [*MESSAGES, *families], 1)
    hint = f"Did you mean `{nearest[0]}`?" if nearest else f"Use: {', '.join(families)}."
    raise ValueError(f"No event that can be subscribed to matches this. {hint}")


def is_urgent(kind: str) -> bool:
    """Return true for events that are sent first and have a separate backlog."""
    return kind.startswith(("alert.", "incident.")) or kind in (TEST, FAILING)


def format_message(kind: str, subject: str, data: Mapping[str, Any]) -> str:
    """Return the event's message as one printable line, whatever its data contains."""
    words = defaultdict(str, {key: _format_value(value) for key, value in data.items()}, subject=subject)
    words["title"] = words["title"].rstrip(".")
    if len(words["action"].split()) == 1 and kind.startswith("alert."):
        words["action"] = f"Action: {words['action'].replace('_', ' ')}."
    words["command"] = words["command"] and f"Run: {words['command']}"
    text = _get_template(kind, data).format_map(words)
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _get_template(kind: str, data: Mapping[str, Any]) -> str:
    if kind == "job.succeeded" and data.get("incomplete"):
        return _INCOMPLETE_MESSAGE
    return _TEST_MESSAGE if kind == TEST else MESSAGES[kind]


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)

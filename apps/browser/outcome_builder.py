"""Builds an attempt's outcome, enforcing the size limits and redacting secrets."""

import contextlib
import itertools
import json
import re
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from apps.browser.failures import limit_exceeded
from apps.core.auth import totp
from apps.core.failures import Failure
from apps.core.units import MB
from apps.jobspec.artifact_files import ArtifactContent
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.outcome import FAILURE_CAPTURE, AttemptOutcome, Capture, JobWarning
from apps.jobspec.recording_redaction import TypedText
from apps.jobspec.redaction import Redactor, strip_url_queries

WARNINGS_PER_CODE = 10
DIAGNOSTIC_NAMES = {"console": "console.json", "failed_requests": "failed-requests.json", "trace": "trace.zip"}

_MESSAGE_CHARACTERS = 600
_NAME_BYTES = 150


class OutcomeBuilder:
    def __init__(self, spec: AttemptSpec) -> None:
        self.outcome = AttemptOutcome()
        self.redact, self._redact_message = _build_redactors(spec)
        self.result_bytes_left = spec.limits.result_mb * MB
        self.artifact_bytes_left = spec.limits.artifacts_mb * MB
        self.limits = spec.limits
        recordings = (work.recording.to_stored_json() for work in spec.works if work.recording)
        self._typed = TypedText.from_recordings(*recordings)
        self._reserved = {FAILURE_CAPTURE, *(DIAGNOSTIC_NAMES[kind] for kind in spec.work.diagnostics)}
        self._warned: Counter[str] = Counter()

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the block's duration to a phase of the outcome's timings."""
        began, timings = time.monotonic(), self.outcome.timings_ms
        try:
            yield
        finally:
            timings[phase] = round(timings.get(phase, 0) + (time.monotonic() - began) * 1000, 1)

    def warn(self, code: str, message: str) -> None:
        if self._warned[code] > WARNINGS_PER_CODE:
            return
        if (warning := self._build_warning(code, message)) in self.outcome.warnings:
            return
        self._warned[code] += 1
        if self._warned[code] > WARNINGS_PER_CODE:
            warning = JobWarning(code, "There were more of these.")
        self.outcome.warnings.append(warning)

    def warn_redacted(self, where: str) -> None:
        self.warn("secret_redacted", f"The value of one of the identity's secrets was hidden in {where}.")

    def redact_and_warn(self, text: str, where: str) -> str:
        if (redacted := self.redact(text)) != text:
            self.warn_redacted(where)
        return redacted

    def fail(self, failure: Failure) -> None:
        self.outcome.failure = replace(failure, message=self._build_warning(failure.code, failure.message).message)

    def add_value(self, name: str, value: Any) -> None:
        value = self._clean_value(value, self.limits.json_depth, f"the value `{name}`")
        size = len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
        self.check_result_size(size)
        self.result_bytes_left -= size
        self.outcome.result[name] = value

    def check_result_size(self, size: int) -> None:
        if size > self.result_bytes_left:
            raise limit_exceeded("result_mb", self.limits.result_mb, "The job's result is too large")

    def add_capture(self, name: str, content_type: str, data: ArtifactContent, is_output: bool = False) -> None:
        self.check_artifact_size(len(data))
        self.artifact_bytes_left -= len(data)
        self.outcome.captures.append(Capture(self._make_unique_name(name), content_type, data, is_output))

    def add_failure_capture(self, data: bytes) -> None:
        if len(data) <= self.artifact_bytes_left:
            self.outcome.captures.append(Capture(FAILURE_CAPTURE, "image/png", data))

    def add_diagnostic(self, name: str, content_type: str, data: ArtifactContent) -> None:
        """Add a diagnostic. Each has its own limit, so that asking for one cannot take a job over `artifacts_mb`."""
        self.outcome.captures.append(Capture(name, content_type, data, is_diagnostic=True))

    def check_artifact_size(self, size: int) -> None:
        if size > self.artifact_bytes_left:
            raise limit_exceeded("artifacts_mb", self.limits.artifacts_mb, "The job's artifacts are too large")

    def sanitize(self, text: str, max_length: int) -> str:
        """Remove secrets, the job's password, typed text and URL queries from a page's text, and truncate it."""
        # Redact before truncating, since a truncated secret would no longer match.
        text = self._typed.hide(self._redact_message.redact_including_partial(_to_well_formed(text[:100_000])))
        text = strip_url_queries(text[: max_length * 10])
        return text if len(text) <= max_length else text[:max_length] + "…"

    def _build_warning(self, code: str, message: str) -> JobWarning:
        return JobWarning(code, re.sub(r"[\x00-\x1f\x7f]+", " ", self.sanitize(message, _MESSAGE_CHARACTERS)))

    def _clean_value(self, value: Any, depth: int, where: str) -> Any:
        if isinstance(value, str):
            return self.redact_and_warn(_to_well_formed(value), where)
        if not isinstance(value, list | dict):
            is_secret = self.redact and type(value) in (int, float) and self.redact.is_secret(str(value))
            return self.redact_and_warn(str(value), where) if is_secret else value
        if depth == 0:
            raise limit_exceeded("json_depth", self.limits.json_depth, "The value is nested too deeply")
        if isinstance(value, list):
            return [self._clean_value(item, depth - 1, where) for item in value]
        cleaned: dict[str, Any] = {}
        for key, item in value.items():
            if (safe_key := self.redact.key(key := _to_well_formed(key))) != key:
                self.warn_redacted(where)
                names = (f"{safe_key}-{number}" if number > 1 else safe_key for number in itertools.count(1))
                safe_key = next(name for name in names if name not in cleaned and name not in value)
            cleaned[safe_key] = self._clean_value(item, depth - 1, where)
        return cleaned

    def _make_unique_name(self, suggested: str) -> str:
        """Return a unique name that is safe on any file system, since sites suggest names too."""
        suggested = self.redact_and_warn(suggested, "an artifact's name")
        name = "".join(char if char.isprintable() and char not in '/\\:*?"<>|' else "_" for char in suggested)
        path = PurePosixPath(name.strip(". ") or "download")
        stem, suffix = path.stem.encode()[:_NAME_BYTES].decode(errors="ignore"), path.suffix[:16]
        taken = {*self._reserved, *(capture.name.casefold() for capture in self.outcome.captures)}
        names = (f"{stem}-{number}{suffix}" if number > 1 else stem + suffix for number in range(1, len(taken) + 2))
        return next(name for name in names if name.casefold() not in taken)


def _build_redactors(spec: AttemptSpec) -> tuple[Redactor, Redactor]:
    """Return a redactor for the job's output, and one for messages, which also hides the submitter's own password."""
    values = [*spec.secrets.values(), *_spell_seeds(spec)]
    secrets = Redactor(values)
    if not (auth := spec.work.auth):
        return secrets, secrets
    credentials = auth.get_credentials(spec.secrets)
    with_password = Redactor([*values, credentials.password, credentials.basic_token])
    return with_password if auth.secret else secrets, with_password


def _spell_seeds(spec: AttemptSpec) -> Iterator[str]:
    """Yield the identity's TOTP seeds as a site shows them, which may differ from how they were pasted."""
    totp_names = {name for work in spec.works for _, name in work.totp_secrets}
    for name, value in spec.secrets.items():
        if name in totp_names or "otpauth:" in value:
            with contextlib.suppress(totp.InvalidSeed):
                seed = totp.parse_seed(value).base32
                in_groups = " ".join(textwrap.wrap(seed, 4))
                yield from (seed, seed.lower(), in_groups, in_groups.lower())


def _to_well_formed(text: str) -> str:
    """Replace lone surrogates, which JavaScript's strings allow and UTF-8 does not."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

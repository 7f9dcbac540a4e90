"""Check that a browser has the CDP methods that Loadline needs, before it becomes a candidate release."""

import asyncio
import logging
from collections.abc import Sequence

from apps.browser.chromium import required_methods
from apps.core.errors import Invalid
from apps.machine import sandbox
from apps.machine.browser_builds import Build
from apps.policies.models import Release

logger = logging.getLogger(__name__)


def require_supported(build: Build, options: Sequence[str]) -> None:
    """Refuse a browser that lacks a method, or that does not start with these launch options."""
    try:
        problem = _describe_missing_methods(build, options)
    except required_methods.ProbeFailed as error:
        raise Invalid(str(error), "BROWSER_PATH") from error
    if problem:
        raise Invalid(problem, "BROWSER_PATH")


def find_reason_not_to_register(build: Build) -> str | None:
    """Return why an installed browser must not become a candidate, if it lacks a method.

    A failure to start is no such reason, because it may be transient and nobody is there to try again. The first
    browser of a new system is not probed: there is no other to run on, and its host must first complete a job on it.
    """
    if not Release.objects.exists() or Release.objects.filter(digest=build.digest).exists():
        return None
    try:
        return _describe_missing_methods(build, ())
    except required_methods.ProbeFailed as error:
        logger.warning("The browser's CDP methods were not checked. %s", error)
        return None


def _describe_missing_methods(build: Build, options: Sequence[str]) -> str | None:
    try:
        missing = asyncio.run(required_methods.find_missing(build.path, options))
    except sandbox.SandboxRequired as error:  # the machine's fault, and not the browser's
        logger.warning("The browser's CDP methods were not checked, because %s", error)
        return None
    return required_methods.describe_missing(build.version, missing) if missing else None

"""Waits for a condition that needs no selector: a time, a script or a URL."""

import asyncio
import re

from apps.browser.failures import suppress_matching
from apps.browser.page import evaluation
from apps.browser.page.evaluation import ScriptableFrame
from apps.egress.url_parsing import url_matches
from apps.jobspec.steps import Condition

POLL_S = 0.05
NAVIGATION_ERROR = re.compile(
    r"context was destroyed|Cannot find (default execution )?context|not attached|navigat(i|ed)", re.I
)


def needs_selector(condition: Condition) -> bool:
    return bool(condition.selector or condition.text)


async def wait_for(frame: ScriptableFrame, condition: Condition) -> None:
    if condition.ms is not None:
        await asyncio.sleep(condition.ms / 1000)
    elif condition.script:
        while True:
            with suppress_matching(NAVIGATION_ERROR):
                if await evaluation.is_truthy(frame, condition.script):
                    return
            await asyncio.sleep(POLL_S)
    elif condition.url:
        while not url_matches(frame.url, condition.url):
            await asyncio.sleep(POLL_S)


def describe_condition(condition: Condition) -> str:
    if condition.ms is not None:
        return f"{condition.ms} ms to pass"
    if condition.script:
        return "the script to give something true"
    if condition.url:
        return f"a URL with `{condition.url}`"
    subject = f"`{condition.selector}`" if condition.selector else f'the text "{condition.text}"'
    return f"{subject} to be {condition.state or 'visible'}"

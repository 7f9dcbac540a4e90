"""Read written or recorded steps that have not been validated yet."""

from typing import Any

from apps.jobspec.recording_redaction import HIDDEN

StepData = dict[str, Any]

_TEXT_SELECTOR_PREFIXES = ("text/", "aria/")


def get_selectors(step: StepData) -> list[str]:
    """Return a step's selectors, without recorded text selectors, which may contain what was typed."""
    chains = step["selectors"] if isinstance(step.get("selectors"), list) else []
    ends = [step.get("selector"), *(chain[-1] if chain and isinstance(chain, list) else chain for chain in chains)]
    selectors = [selector for selector in ends if isinstance(selector, str) and selector != HIDDEN]
    if "do" in step:
        return selectors[:1]
    return [selector for selector in selectors if not selector.startswith(_TEXT_SELECTOR_PREFIXES)]


def get_selector(step: StepData) -> str:
    return next(iter(get_selectors(step)), "")


def get_step_type(step: Any) -> Any:
    return step.get("do", step.get("type")) if isinstance(step, dict) else None


def find_typing_steps(steps: list[Any]) -> list[int]:
    return [index for index, step in enumerate(steps) if get_step_type(step) in ("fill", "change")]

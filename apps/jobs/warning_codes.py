"""The codes of a job's warnings, and which of them mean that its result may be incomplete."""

from collections.abc import Iterable, Mapping

NOT_SETTLED = "not_settled"
INCOMPLETE = (NOT_SETTLED, "resource_failed", "denied", "content_clipped", "page_truncated")
"""Each of these says that part of the page was not loaded or not captured."""

StoredWarnings = Iterable[Mapping[str, str]]


def get_codes(warnings: StoredWarnings) -> list[str]:
    """Return each code once, in order. Unlike the messages, the codes hold no text from the page."""
    return list(dict.fromkeys(warning["code"] for warning in warnings))

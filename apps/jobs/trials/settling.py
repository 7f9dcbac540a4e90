"""The rule for a trial job that succeeds with the warning `not_settled`, and the sentences that reports use for it."""

from apps.jobs.warning_codes import NOT_SETTLED, StoredWarnings, get_codes


def counts_as_failed(warnings: StoredWarnings, *, settles_alone: bool) -> bool:
    """Return true if a trial job that succeeded must count as failed, because its page had not settled.

    If the same job does not settle on an idle host either, the warning says nothing about the load or the release.
    """
    return settles_alone and NOT_SETTLED in get_codes(warnings)


def describe_failures(count: int) -> str:
    return (
        f"{count} of the jobs ended before the page had settled ({NOT_SETTLED}). "
        "They count as failed, because the same job settles when it runs alone."
    )


def describe_never_settles(class_name: str) -> str:
    return (
        f"The representative job of {class_name} does not settle even when it runs alone, "
        f"so jobs with the warning {NOT_SETTLED} count as correct. Its times include the wait that ran out."
    )

"""Makes one-time codes from an identity's secrets. Only the code reaches the page."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from apps.browser import failures
from apps.browser.timeouts import Timeouts
from apps.core.auth import totp
from apps.jobspec.work import Work

ClaimCode = Callable[[str, int, float], Awaitable[totp.CodePeriod]]
"""Takes a secret's name, its period, and the most by which to extend the lease for a wait.

If the period that it returns has started, it has recorded that period's code as used.
"""
MAX_EXTENSION_S = totp.MAX_PERIOD_S + totp.LAST_SECONDS
"""This much of an attempt's waiting for codes does not count towards its timeouts."""


def get_seed(secrets: Mapping[str, str], name: str) -> totp.Seed:
    if name not in secrets:
        raise failures.unknown_secret(name)
    try:
        return totp.parse_secret(name, secrets[name])
    except totp.InvalidSeed as error:
        raise failures.job_failed("invalid_totp_seed", str(error)) from None


def check_seeds(secrets: Mapping[str, str], work: Work) -> None:
    """Raise JobFailed if the work makes codes from a secret that is no seed, or would send a seed to the site."""
    for _, name in work.totp_secrets:
        get_seed(secrets, name)
    for _, name in work.sent_secrets:
        if totp.is_url(secrets[name]):
            raise failures.job_failed("invalid_totp_seed", totp.describe_sent_seed(name))


class OneTimeCodes:
    def __init__(self, secrets: Mapping[str, str], claim_code: ClaimCode | None, timeouts: Timeouts) -> None:
        self._secrets, self._claim_code, self._timeouts = secrets, claim_code, timeouts
        self._extension_left_s: float = MAX_EXTENSION_S
        self.is_waiting = False

    def count_digits(self, name: str) -> int:
        return get_seed(self._secrets, name).digits

    async def generate(self, name: str) -> str:
        """Return a code that has not been used. Wait for the next one if necessary."""
        seed = get_seed(self._secrets, name)
        assert self._claim_code
        while (period := await self._claim_code(name, seed.period_s, self._extension_left_s)).wait_s:
            extension_s = min(period.wait_s, self._extension_left_s)
            self._extension_left_s -= extension_s
            self._timeouts.extend(extension_s)
            self.is_waiting = True
            await asyncio.sleep(period.wait_s)
            self.is_waiting = False
        return seed.generate_code(period.starts_at)

"""Which destinations a route lists explicitly. A browser without the sandbox may open only these.

An entry that covers sites of unrelated owners, such as `*.com` or `0.0.0.0/0`, amounts to the open internet and does
not count. Nothing here resolves a name or connects.
"""

from collections.abc import Sequence
from functools import cache

from publicsuffixlist import PublicSuffixList

from apps.core.failures import ErrorKind, Failure
from apps.egress.ip_ranges import Address, AddressScope, get_effective_address, get_scope
from apps.egress.route_rules import RouteRules, build_allow_command, get_entries
from apps.egress.rule_entries import RuleEntry
from apps.egress.url_parsing import Target
from apps.machine import sandbox

_SHORTEST_PUBLIC_PREFIX = {4: 16, 6: 32}


class DestinationUnlisted(Exception):
    """The route allows the destination, but does not list it."""


def check_listed(rules: RouteRules, target: Target, addresses: Sequence[Address]) -> list[Address]:
    """Return the listed ones among the addresses that the route allows, or raise DestinationUnlisted.

    With no addresses, the name has not been looked up. It passes only if it is listed or could resolve into a listed
    range, and in that case the caller must check again after the look-up.
    """
    private, public = get_entries(rules.allow_private, target), get_entries(rules.allow, target)
    entries = private + public
    if any(_lists_name(entry, target) for entry in entries):
        return list(addresses)
    has_range = any(entry.networks for entry in private) or any(map(_is_narrow_range, public))
    if not addresses and has_range and not rules.proxy_resolves:
        return []
    if listed := [address for address in addresses if any(_lists_address(entry, address) for entry in entries)]:
        return listed
    raise DestinationUnlisted


def unlisted_failure(rules: RouteRules, target: Target) -> Failure:
    """Return the failure of a job that needed `target` on a host without the sandbox."""
    message = (
        f"The job needs {target}, but Chromium's sandbox cannot start on this host, so jobs open only the destinations "
        f"that route '{rules.name}' lists. Run `loadline doctor` on the host to see how to enable the sandbox. "
        f"Or set LOADLINE_SANDBOX=off there and restart, to open any site without it. "
        f"Or, if you trust this site, run `{build_allow_command(rules, target)}`."
    )
    return Failure(ErrorKind.POLICY, sandbox.UNAVAILABLE, message, permanent=True)


def _lists_name(entry: RuleEntry, target: Target) -> bool:
    if not entry.has_name(target.host):
        return False
    if not entry.name.startswith("*."):
        return True
    # Judged by the target, since *.amazonaws.com is not a public suffix but has some below it.
    public_suffix = _load_public_suffixes().publicsuffix(str(target.host))
    return public_suffix is None or entry.name.removeprefix("*.").endswith(f".{public_suffix}")


def _lists_address(entry: RuleEntry, address: Address) -> bool:
    if get_scope(address) is not AddressScope.PUBLIC:
        return entry.has_address(address)
    # A range of NAT64 addresses is narrow for IPv6, and yet can hold all of IPv4.
    return _is_narrow_range(entry) and entry.has_address(get_effective_address(address))


def _is_narrow_range(entry: RuleEntry) -> bool:
    return any(network.prefixlen >= _SHORTEST_PUBLIC_PREFIX[network.version] for network in entry.networks)


@cache
def _load_public_suffixes() -> PublicSuffixList:
    """Load the Public Suffix List. Names under a private top-level domain, such as .internal, get no public suffix."""
    return PublicSuffixList(accept_unknown=False)

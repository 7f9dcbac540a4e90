"""A route's rules, and which destinations they allow. Nothing here resolves a name or connects."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from apps.egress.ip_ranges import Address, AddressScope, get_scope
from apps.egress.rule_entries import RuleEntry, parse_rule_entry
from apps.egress.url_parsing import Target, get_target, is_localhost

SUBMITTED_HOST = "submitted.localhost"
"""The made-up host of a submitted document. Its requests are served inside the browser."""


@dataclass(frozen=True)
class RouteRules:
    name: str = "default"
    allow_private: tuple[str, ...] = ()
    """The only list that can allow an address that is not public."""
    allow: tuple[str, ...] = ()
    """If not empty, the route reaches only these and `allow_private`."""
    deny: tuple[str, ...] = ()
    """Overrides both other lists."""
    proxy: str = field(default="", repr=False)
    """The whole URL, with its credentials."""
    proxy_resolves: bool = False
    trusted_cas: str = field(default="", repr=False)
    """Certificates in PEM format, which this route trusts besides the public authorities."""


class DestinationDenied(Exception):
    """The route does not allow a destination. The message is for the job's submitter."""


def parse_destination(text: str) -> str:
    return str(parse_rule_entry(text))


def get_denial_reason(rules: RouteRules, url: str) -> str | None:
    """Return why the route denies a URL from `parse_url`, if that is known without a DNS lookup."""
    try:
        check_target(rules, get_target(url))
    except DestinationDenied as denied:
        return str(denied)
    return None


def build_allow_command(rules: RouteRules, target: Target) -> str:
    """Return the command that adds the target to the route's `allow_private` list."""
    route = [] if rules.name == "default" else ["--route", rules.name]
    # An argument that begins with a dash would be read as an option.
    arguments = [*route, "--", str(target)] if str(target).startswith("-") else [str(target), *route]
    return f"loadline allow {shlex.join(arguments)}"


def check_target(rules: RouteRules, target: Target) -> list[Address]:
    """Return the target's allowed addresses, or an empty list if its name must be resolved first.

    Raise DestinationDenied if the route denies it whatever the name resolves to.
    """
    if target.host == SUBMITTED_HOST:
        raise DestinationDenied(f"{SUBMITTED_HOST} is not a site: it only names a submitted document and its assets.")
    if any(entry.has_name(target.host) for entry in get_entries(rules.deny, target)):
        raise _on_deny_list(rules, target)
    if target.fixed_addresses:
        return check_addresses(rules, target, target.fixed_addresses)
    listed = get_entries(rules.allow, target) + get_entries(rules.allow_private, target)
    if any(entry.has_name(target.host) for entry in listed):
        return []
    if rules.proxy_resolves:
        raise DestinationDenied(
            f"Route '{rules.name}' leaves look-ups to its proxy, so it reaches only the names that it lists, "
            f"and {target} is not one of them."
        )
    if rules.allow and not any(entry.networks for entry in listed):
        raise _not_on_allow_list(rules, target)
    return []


def check_addresses(rules: RouteRules, target: Target, addresses: Sequence[Address]) -> list[Address]:
    """Return those of the addresses that the route allows. Raise DestinationDenied if there are none."""
    # One denied address denies the name, or a site denied by its IPv4 address would load over IPv6.
    if any(entry.covers(address) for entry in get_entries(rules.deny, target) for address in addresses):
        raise _on_deny_list(rules, target)
    if allowed := [address for address in addresses if _is_allowed(rules, target, address)]:
        return allowed
    if any(get_scope(address) is AddressScope.PUBLIC for address in addresses):
        raise _not_on_allow_list(rules, target)
    raise _not_public(rules, target, addresses)


def _is_allowed(rules: RouteRules, target: Target, address: Address) -> bool:
    scope = get_scope(address)
    private = get_entries(rules.allow_private, target)
    if any(entry.has_address(address) for entry in private):
        return True
    if scope is AddressScope.PUBLIC:
        listed = private + get_entries(rules.allow, target)
        return not rules.allow or any(entry.has_name(target.host) or entry.covers(address) for entry in listed)
    return scope is AddressScope.PRIVATE and any(entry.has_name(target.host) for entry in private)


def get_entries(texts: tuple[str, ...], target: Target) -> list[RuleEntry]:
    """Return the entries of a route's list that apply to the target's port."""
    return [entry for entry in _parse_entries(tuple(texts)) if entry.port in (None, target.port)]


@lru_cache(maxsize=256)
def _parse_entries(texts: tuple[str, ...]) -> tuple[RuleEntry, ...]:
    return tuple(map(parse_rule_entry, texts))


def _on_deny_list(rules: RouteRules, target: Target) -> DestinationDenied:
    return DestinationDenied(f"{target} is on the `deny` list of route '{rules.name}'.")


def _not_on_allow_list(rules: RouteRules, target: Target) -> DestinationDenied:
    return DestinationDenied(f"{target} is not on the `allow` list of route '{rules.name}'.")


def _not_public(rules: RouteRules, target: Target, addresses: Sequence[Address]) -> DestinationDenied:
    if any(get_scope(address) is AddressScope.PRIVATE for address in addresses):
        description = "a private address"
        entry = Target("localhost", target.port) if is_localhost(target.host) else target
    else:
        description = "a link-local, metadata or other special address"
        entry = Target(addresses[0], target.port)
    return DestinationDenied(
        f"{target} {'is' if target.fixed_addresses else 'resolves to'} {description}, which route '{rules.name}' "
        f"does not reach. To open it, run `{build_allow_command(rules, entry)}`."
    )

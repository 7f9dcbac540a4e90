"""Add a private destination to a route, for `loadline allow`."""

from django.contrib.auth.models import User
from django.db import transaction

from apps.configuration.entries.changes import PolicyEdit
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.core.errors import Conflict, Invalid
from apps.egress.route_rules import DestinationDenied, check_target
from apps.egress.rule_entries import parse_rule_entry
from apps.egress.url_parsing import Target
from apps.policies.models import Route


@transaction.atomic
def allow_destination(actor: User, text: str, route_name: str, reason: str = "") -> str:
    """Add the destination to the route's `allow_private`, and return a message for the user."""
    try:
        destination = parse_rule_entry(text)
    except ValueError as error:
        raise Invalid(str(error)) from None
    route = PolicyEdit(actor).find(Route, route_name, "--route")
    is_new = str(destination) not in route.allow_private
    route = ENTRY_KINDS["routes"].update(actor, route, {"allow_private": [*route.allow_private, text]}, reason=reason)
    if destination.port and all(network.num_addresses == 1 for network in destination.networks):
        host = destination.name or destination.networks[0].network_address
        try:
            check_target(route.rules(), Target(host, destination.port))
        except DestinationDenied as denied:
            raise Conflict(f"That would not open it: {denied}") from None
    return f"The route {route} {'now' if is_new else 'already'} reaches {destination}."

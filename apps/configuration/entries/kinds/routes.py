"""Validate and save regions and routes, and add a private destination to a route for `loadline allow`."""

from typing import Annotated, Any

from django.contrib.auth.models import User
from django.db import transaction
from pydantic import AfterValidator, Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import MASK, FlatValues, Name, PolicyEntry, SingleLine, deduplicate
from apps.core import encryption
from apps.core.errors import Conflict, Invalid
from apps.egress.proxy_url import parse_proxy
from apps.egress.route_rules import DestinationDenied, check_target, parse_destination
from apps.egress.rule_entries import parse_rule_entry
from apps.egress.tls import trusted_cas
from apps.egress.url_parsing import Target
from apps.policies.models import Region, Route


class RegionEntry(PolicyEntry):
    """A place where hosts run."""


class RegionKind(EntryKind[Region]):
    key, subject, model, entry = "regions", "region", Region, RegionEntry
    built_in = ("local",)


def _mask_credentials(address: str) -> str:
    return address.replace("://", f"://{MASK}@")


def _is_masked(url: str | None) -> bool:
    return f"://{MASK}@" in (url or "")


def _normalize_proxy(text: str) -> str:
    proxy = parse_proxy(text)
    masked = _mask_credentials(proxy.address)
    if proxy.password == MASK or (proxy.username == MASK and proxy.password):
        raise ValueError(f"{MASK} stands for the user name and the password together: {masked}.")
    return masked if proxy.username == MASK else proxy.url


Destination = Annotated[SingleLine, Field(max_length=300), AfterValidator(parse_destination)]
Destinations = Annotated[list[Destination], Field(max_length=1000), AfterValidator(deduplicate)]
Certificates = Annotated[str, Field(max_length=trusted_cas.MAX_LENGTH), AfterValidator(trusted_cas.normalize)]
Ceiling = Annotated[int, Field(ge=1, le=1_000_000)]


class RouteEntry(PolicyEntry):
    """A region's way out."""

    never_null = {"region"}

    region: Name = "local"
    """It never changes."""
    allow_private: Destinations = []
    """Destinations that may be reached although they are not public."""
    allow: Destinations = []
    """If not empty, the route reaches only these and `allow_private`."""
    deny: Destinations = []
    """Destinations that are never reached."""
    proxy: Annotated[str, Field(max_length=4096), AfterValidator(_normalize_proxy)] | None = None
    """An http(s):// or socks5:// URL. Its credentials read back as `***`, which keeps them for the same address."""
    proxy_resolves: bool = False
    """The proxy looks names up, and the route reaches only the names that it lists."""
    trusted_cas: Certificates = ""
    """Private certificate authorities or self-signed certificates to trust, in PEM format."""
    max_jobs: Ceiling | None = None
    """Jobs at once, across the fleet."""
    max_starts_per_minute: Ceiling | None = None
    """Starts a minute, across the fleet."""


class RouteKind(EntryKind[Route]):
    key, subject, model, entry = "routes", "route", Route, RouteEntry
    columns = {name: name for name in ("region", "allow_private", "allow", "deny", "proxy_resolves")}
    columns |= {name: name for name in ("trusted_cas", "max_jobs", "max_starts_per_minute")}
    references = {"region": Region}
    built_in = ("default",)

    def get_stored_values(self, row: Route) -> FlatValues:
        try:
            proxy = row.rules().proxy or None
        except encryption.CannotDecrypt:  # the route must stay readable, so that it can be given new credentials
            proxy = _mask_credentials(row.proxy_address)
        return super().get_stored_values(row) | {"proxy": proxy}

    def get_secret_paths(self, provided: FlatValues) -> list[str]:
        url = provided.get("proxy")
        return ["proxy"] if url and not _is_masked(url) and parse_proxy(url).username else []

    def mask_value(self, path: str, value: Any) -> Any:
        if path == "proxy" and value and (proxy := parse_proxy(value)).username:
            return _mask_credentials(proxy.address)
        return value

    def format_for_log(self, name: str, path: str, value: Any) -> Any:
        return trusted_cas.describe(value) if path == "trusted_cas" else super().format_for_log(name, path, value)

    def normalize(self, change: EntryChange) -> None:
        if _is_masked(url := change.provided.get("proxy")):
            if self.mask_value("proxy", change.before["proxy"]) != url:
                message = f"{MASK} keeps the stored credentials, and this route has none for that address. Give them."
                raise Invalid(message, "proxy")
            change.after["proxy"] = change.before["proxy"]

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        after = change.after
        if not change.is_new and "region" in change.changed:
            raise Invalid("A route's region never changes. Create another route instead.", "region")
        if after["proxy_resolves"] and not after["proxy"]:
            raise Invalid("Without a `proxy`, this must be false.", "proxy_resolves")
        if after["proxy_resolves"] and not after["allow"]:
            raise Invalid(
                "Loadline cannot check what the proxy resolves, so list the names in `allow`.", "proxy_resolves"
            )

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        route, url = change.row, change.after["proxy"]
        if "proxy" in change.changed:
            route.proxy_address = parse_proxy(url).address if url else ""
            route.sealed_proxy = encryption.encrypt(url, route.seal_place) if url else None
        route.save()


@transaction.atomic
def allow_destination(actor: User, text: str, route_name: str, reason: str = "") -> str:
    """Add the destination to the route's `allow_private`, and return a message for the user."""
    try:
        destination = parse_rule_entry(text)
    except ValueError as error:
        raise Invalid(str(error)) from None
    route = PolicyEdit(actor).find(Route, route_name, "--route")
    is_new = str(destination) not in route.allow_private
    route = RouteKind().update(actor, route, {"allow_private": [*route.allow_private, text]}, reason=reason)
    if destination.port and all(network.num_addresses == 1 for network in destination.networks):
        host = destination.name or destination.networks[0].network_address
        try:
            check_target(route.rules(), Target(host, destination.port))
        except DestinationDenied as denied:
            raise Conflict(f"That would not open it: {denied}") from None
    return f"The route {route} {'now' if is_new else 'already'} reaches {destination}."

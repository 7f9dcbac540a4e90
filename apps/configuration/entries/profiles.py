import difflib
import functools
import re
import zoneinfo
from typing import Annotated, Any, Literal

from django.db.models import Prefetch, QuerySet
from pydantic import AfterValidator, Field

from apps.browser.order import Device
from apps.configuration.editing import Change, Edit
from apps.configuration.entries import approved
from apps.configuration.entries.approved import ApprovedEntry
from apps.configuration.entries.fields import Entry, Line, Part, Values
from apps.configuration.entries.kind import Kind
from apps.core.errors import Invalid
from apps.policies import approvals
from apps.policies.models import Profile

_LOCALE = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-[0-9]{3})?((?:-[a-z0-9]{5,8}|-[0-9][a-z0-9]{3})*)", re.ASCII)


def _locale(text: str) -> str:
    if not (match := _LOCALE.fullmatch(text.lower().replace("_", "-"))):
        raise ValueError("Must be a language tag, such as en-US, de or zh-Hant-TW.")
    language, script, region, variants = match.groups("")
    return language + script.title() + region.upper() + variants


@functools.cache
def _zones() -> dict[str, str]:
    # These files lie among the zones, and Chromium knows none of them.
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime", "Factory", "posixrules"}}


def _timezone(text: str) -> str:
    zones, typed = _zones(), text.lower().replace(" ", "_")
    if zones.get(typed) == text:
        return text
    close = [name for name in sorted(zones) if f"/{name}".endswith(f"/{typed}")]
    close = close or difflib.get_close_matches(typed, zones, 1, 0.8)
    hint = f"Did you mean {zones[close[0]]}?" if close else "Give a name such as Europe/Madrid or UTC."
    raise ValueError(f"Unknown time zone {text!r}. {hint}")


def _user_agent(text: str) -> str:
    if not text.isascii():
        raise ValueError("Must be ASCII, since it is sent as a header.")
    return text.strip()


TimeZone = Annotated[Line, Field(max_length=64), AfterValidator(_timezone)]
Side = Annotated[int, Field(ge=1, le=16_384)]


class ProfileViewport(Part):
    """The size of the window in CSS pixels."""

    width: Side = Device.width
    height: Side = Device.height


class Geolocation(Part):
    """Both or neither. Without them, a page is refused the position."""

    latitude: Annotated[float, Field(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Field(ge=-180, le=180)] | None = None


class ProfileEntry(Entry):
    """What a page sees of the device. Changing any of it ends the profile's approvals."""

    locale: Annotated[Line, Field(max_length=35), AfterValidator(_locale)] = Device.locale
    """A language tag, such as es-ES."""
    timezone: TimeZone = Device.timezone
    """An IANA name, such as Europe/Madrid."""
    viewport: ProfileViewport = ProfileViewport()
    scale: Annotated[float, Field(ge=0.1, le=8)] = Device.scale
    """Device pixels per CSS pixel."""
    color_scheme: Literal["light", "dark", "no-preference"] = "light"
    user_agent: Annotated[Line, Field(max_length=500), AfterValidator(_user_agent)] = Device.user_agent
    """Empty for the browser's own."""
    geolocation: Geolocation = Geolocation()
    approved: Annotated[list[ApprovedEntry], Field(max_length=10_000)] = []
    """Approvals to add. Those that it leaves out stay, but an empty list revokes all."""


class Profiles(Kind[Profile]):
    key, subject, model, entry = "profiles", "profile", Profile, ProfileEntry
    columns = {
        path: path.rpartition(".")[2]
        for path in (
            *("locale", "timezone", "viewport.width", "viewport.height", "scale", "color_scheme", "user_agent"),
            *("geolocation.latitude", "geolocation.longitude"),
        )
    }
    built_in = (approvals.DEFAULT_PROFILE,)

    def rows(self) -> QuerySet[Profile]:
        return super().rows().prefetch_related(Prefetch("approvals", approved.in_force(), to_attr="in_force"))

    def describe(self, row: Profile) -> dict[str, Any]:
        in_force = row.in_force if hasattr(row, "in_force") else approved.in_force().filter(profile=row)
        # No empty list: given back later, it would revoke what has been approved since.
        return super().describe(row) | ({"approved": list(map(approved.describe, in_force))} if in_force else {})

    def defaults(self, edit: Edit, entry: Entry) -> Values:
        return {path: value for path, value in super().defaults(edit, entry).items() if path != "approved"}

    def check(self, edit: Edit, change: Change) -> None:
        if (change.after["geolocation.latitude"] is None) != (change.after["geolocation.longitude"] is None):
            raise Invalid("Give both `latitude` and `longitude`, or neither.", "geolocation")

    def link(self, edit: Edit, change: Change) -> None:
        if change.changed:
            ended = approvals.end_after_edit(edit.actor, change.row)
            change.effects += [f"ends the approval of {approval}" for approval in ended]

    def decide(self, edit: Edit, change: Change) -> None:
        if "approved" in change.given:
            approved.decide(edit, change)

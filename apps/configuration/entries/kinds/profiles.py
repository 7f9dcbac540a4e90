"""Validate and save profiles."""

import difflib
import functools
import re
import zoneinfo
from typing import Annotated, Any, Literal

from django.db.models import Prefetch, QuerySet
from pydantic import AfterValidator, Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FieldGroup, FlatValues, PolicyEntry, SingleLine
from apps.configuration.entries.kinds import approvals
from apps.core.errors import Invalid
from apps.jobspec.attempt import DeviceProfile
from apps.policies import profile_approvals
from apps.policies.models import Profile

_LOCALE = re.compile(r"([a-z]{2,3})(-[a-z]{4})?(-[a-z]{2}|-[0-9]{3})?((?:-[a-z0-9]{5,8}|-[0-9][a-z0-9]{3})*)", re.ASCII)


def _normalize_locale(text: str) -> str:
    if not (match := _LOCALE.fullmatch(text.lower().replace("_", "-"))):
        raise ValueError("Must be a language tag, such as en-US, de or zh-Hant-TW.")
    language, script, region, variants = match.groups("")
    return language + script.title() + region.upper() + variants


@functools.cache
def _get_timezones() -> dict[str, str]:
    # The time zone database also has these files, which Chromium does not accept.
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime", "Factory", "posixrules"}}


def _validate_timezone(text: str) -> str:
    zones, typed = _get_timezones(), text.lower().replace(" ", "_")
    if zones.get(typed) == text:
        return text
    close = [name for name in sorted(zones) if f"/{name}".endswith(f"/{typed}")]
    close = close or difflib.get_close_matches(typed, zones, 1, 0.8)
    hint = f"Did you mean {zones[close[0]]}?" if close else "Give a name such as Europe/Madrid or UTC."
    raise ValueError(f"Unknown time zone {text!r}. {hint}")


def _validate_user_agent(text: str) -> str:
    if not text.isascii():
        raise ValueError("Must be ASCII, since it is sent as a header.")
    return text.strip()


TimeZone = Annotated[SingleLine, Field(max_length=64), AfterValidator(_validate_timezone)]
UserAgent = Annotated[SingleLine, Field(max_length=500), AfterValidator(_validate_user_agent)]
Pixels = Annotated[int, Field(ge=1, le=16_384)]

_DESKTOP_VIEWPORT = {"viewport.width": DeviceProfile.width, "viewport.height": DeviceProfile.height}
_PHONE_VIEWPORT = {"viewport.width": 390, "viewport.height": 844}


class ProfileViewport(FieldGroup):
    """The size of the window in CSS pixels."""

    # None stands for the default, which depends on `mobile`.
    width: Pixels | None = Field(default=None, json_schema_extra={"default": DeviceProfile.width})
    """With `mobile`, the default of 1280 becomes 390."""
    height: Pixels | None = Field(default=None, json_schema_extra={"default": DeviceProfile.height})
    """With `mobile`, the default of 720 becomes 844."""


class Geolocation(FieldGroup):
    """Both or neither. Without them, a page is refused the position."""

    latitude: Annotated[float, Field(ge=-90, le=90)] | None = None
    longitude: Annotated[float, Field(ge=-180, le=180)] | None = None


class ProfileEntry(PolicyEntry):
    """What a page sees of the device. Changing any of it ends the profile's approvals."""

    locale: Annotated[SingleLine, Field(max_length=35), AfterValidator(_normalize_locale)] = DeviceProfile.locale
    """A language tag, such as es-ES."""
    timezone: TimeZone = DeviceProfile.timezone
    """An IANA name, such as Europe/Madrid."""
    viewport: ProfileViewport = ProfileViewport()
    scale: Annotated[float, Field(ge=0.1, le=8)] = DeviceProfile.scale
    """Device pixels per CSS pixel."""
    mobile: bool = DeviceProfile.mobile
    """Lay pages out as a phone does, by their meta viewport."""
    touch: bool = DeviceProfile.touch
    """A touch screen in place of a mouse."""
    color_scheme: Literal["light", "dark", "no-preference"] = "light"
    user_agent: UserAgent = DeviceProfile.user_agent
    """Empty for the browser's own, or with `mobile` for that of Chrome on an Android phone."""
    geolocation: Geolocation = Geolocation()
    approved: Annotated[list[approvals.ApprovedEntry], Field(max_length=10_000)] = []
    """Approvals to add. Those that it leaves out stay, but an empty list revokes all."""


class ProfileKind(EntryKind[Profile]):
    key, subject, model, entry = "profiles", "profile", Profile, ProfileEntry
    columns = {
        **{name: name for name in ("locale", "timezone")},
        **{f"viewport.{name}": name for name in ("width", "height")},
        **{name: name for name in ("scale", "mobile", "touch", "color_scheme", "user_agent")},
        **{f"geolocation.{name}": name for name in ("latitude", "longitude")},
    }
    built_in = (profile_approvals.DEFAULT_PROFILE,)

    def get_queryset(self) -> QuerySet[Profile]:
        in_force = Prefetch("approvals", approvals.get_approvals_in_force(), to_attr="in_force")
        return super().get_queryset().prefetch_related(in_force)

    def to_entry(self, row: Profile) -> dict[str, Any]:
        in_force = row.in_force if hasattr(row, "in_force") else approvals.get_approvals_in_force().filter(profile=row)
        # Omit an empty list: if it were applied later, it would revoke every approval granted since.
        return super().to_entry(row) | ({"approved": list(map(approvals.to_entry, in_force))} if in_force else {})

    def get_default_values(self, edit: PolicyEdit, entry: PolicyEntry) -> FlatValues:
        defaults = super().get_default_values(edit, entry) | _DESKTOP_VIEWPORT
        return {path: value for path, value in defaults.items() if path != "approved"}

    def normalize(self, change: EntryChange) -> None:
        """Fill in the default viewport. A profile that had the default keeps having it when `mobile` changes."""
        old, new = (_PHONE_VIEWPORT if at["mobile"] else _DESKTOP_VIEWPORT for at in (change.before, change.after))
        had_default = all(change.before[path] == pixels for path, pixels in old.items())
        for path, pixels in new.items():
            if change.after[path] is None or (had_default and path not in change.provided):
                change.after[path] = pixels

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        if (change.after["geolocation.latitude"] is None) != (change.after["geolocation.longitude"] is None):
            raise Invalid("Give both `latitude` and `longitude`, or neither.", "geolocation")

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.changed:
            ended = profile_approvals.end_after_edit(edit.actor, change.row)
            change.effects += [f"ends the approval of {approval}" for approval in ended]

    def apply_access_changes(self, edit: PolicyEdit, change: EntryChange) -> None:
        if "approved" in change.provided:
            approvals.apply_approved_list(edit, change)

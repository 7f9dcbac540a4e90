"""The CDP commands that apply a profile to a page, a frame or a worker."""

import json
import re
import sys
from collections.abc import Iterator

from apps.browser.cdp.connection import Command, Params
from apps.browser.cdp.target import Target
from apps.jobspec.attempt import DeviceProfile

# The generic font families of a desktop Chrome. The headless shell has others.
_FONT_FAMILIES = (
    ("Times", "Courier", "Times", "Helvetica", "Apple Chancery", "Papyrus")
    if sys.platform == "darwin"
    else ("Times New Roman", "Monospace", "Times New Roman", "Arial", "Comic Sans MS", "Impact")
)
_GENERIC_FAMILIES = ("standard", "fixed", "serif", "sansSerif", "cursive", "fantasy")
# The platform's name in client hints, and a pattern for the user agent whose group is the platform's version.
_PLATFORMS = (
    ("Android", r"Android ([\d.]+)"),
    ("iOS", r"(?:iPhone|iPad; CPU) OS ([\d_]+)"),
    ("macOS", r"Mac OS X ([\d_]+)"),
    ("Windows", r"Windows\D+([\d.]+)"),
    ("Linux", r"(?i)linux()"),
    ("Windows", r"()"),
)
# Chrome sends this on every Android phone, whatever its model and its version of Android.
_ANDROID_USER_AGENT = (
    "Mozilla/5.0 (Linux; Android 10; K) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/{major}.0.0.0 Mobile Safari/537.36"
)


def get_user_agent(device: DeviceProfile, browser_version: str) -> str:
    """Return the user agent to send, or "" for the browser's own. A mobile profile defaults to Chrome for Android."""
    if device.user_agent or not device.mobile:
        return device.user_agent
    return _ANDROID_USER_AGENT.format(major=browser_version.partition(".")[0])


def build_metrics(device: DeviceProfile) -> Params:
    orientation, angle = "landscapePrimary", 0
    if device.mobile:
        orientation, angle = ("landscapePrimary", 90) if device.width > device.height else ("portraitPrimary", 0)
    return {
        "width": device.width,
        "height": device.height,
        "screenWidth": device.width,
        "screenHeight": device.height,
        "deviceScaleFactor": device.scale,
        "mobile": device.mobile,
        "screenOrientation": {"type": orientation, "angle": angle},
    }


def build_media(device: DeviceProfile) -> Params:
    """Set every preference, so that none comes from the host's desktop."""
    features = {
        "prefers-color-scheme": device.color_scheme,
        "prefers-reduced-motion": "no-preference",
        "prefers-contrast": "no-preference",
        "forced-colors": "none",
    }
    return {"media": "", "features": [{"name": name, "value": value} for name, value in features.items()]}


def iter_commands(device: DeviceProfile, target: Target) -> Iterator[Command]:
    agent: Params = {"userAgent": device.user_agent, "acceptLanguage": device.locale}
    if device.user_agent:
        agent["userAgentMetadata"] = _build_client_hints(device.user_agent, device.mobile)
    yield "Emulation.setUserAgentOverride", agent
    # These two apply to a whole process, and fail harmlessly for the second target in it.
    yield "Emulation.setLocaleOverride", {"locale": device.locale}
    yield "Emulation.setTimezoneOverride", {"timezoneId": device.timezone}
    if not (target.has_documents and target.page):
        return
    yield "Page.setFontFamilies", {"fontFamilies": dict(zip(_GENERIC_FAMILIES, _FONT_FAMILIES, strict=True))}
    yield "Emulation.setEmulatedMedia", target.page.media
    if target.type == "page":
        yield "Emulation.setFocusEmulationEnabled", {"enabled": True}
        yield "Emulation.setDeviceMetricsOverride", target.page.metrics
        if position := get_position(device):
            yield "Emulation.setGeolocationOverride", position


def build_worker_script(device: DeviceProfile) -> str:
    """Return a script that sets `navigator.userAgent`. In a shared or a service worker, Chromium sets only headers."""
    if not device.user_agent:
        return ""
    return (
        f'Object.defineProperty(WorkerNavigator.prototype, "userAgent", {{get: () => {json.dumps(device.user_agent)}}})'
    )


def get_position(device: DeviceProfile) -> Params | None:
    if device.latitude is None or device.longitude is None:
        return None
    return {"latitude": device.latitude, "longitude": device.longitude, "accuracy": 0}


def _build_client_hints(user_agent: str, is_mobile: bool) -> Params:
    """Return client hints that agree with the user agent. Without them Chromium would send none."""
    platform, version = next(
        (name, match[1]) for name, pattern in _PLATFORMS if (match := re.search(pattern, user_agent))
    )
    is_arm = (
        platform in ("Android", "iOS") or "ARM" in user_agent or (platform == "macOS" and "Intel" not in user_agent)
    )
    architecture = "arm" if is_arm else "x86"
    return {
        "platform": platform,
        "platformVersion": version,
        "architecture": architecture,
        "model": "",
        "mobile": is_mobile,
    }

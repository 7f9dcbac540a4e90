"""Opens a job's context: its device, its gate and its storage."""

from dataclasses import replace
from typing import Any

from playwright.async_api import BrowserContext

from apps.browser import sessions
from apps.browser.chromium import Chromium
from apps.browser.order import Device, Order

# The browser and the driver each keep what a page logs, whether or not anyone listens.
QUIET_CONSOLE = """(() => {
  const {error} = console;
  const short = value => { try { return String(value).slice(0, 20000); } catch { return typeof value; } };
  for (const name of ["log", "info", "debug", "warn", "trace", "dir", "dirxml", "table", "group", "groupCollapsed"])
    console[name] = () => {};
  let left = 20;
  console.error = (...values) => { if (left-- > 0) error(values.slice(0, 10).map(short).join(" ")); };
})()"""


def device_of(order: Order) -> Device:
    """The profile, with what the job sets in its place."""
    work = order.work
    return replace(order.device, scale=work.scale or order.device.scale, **dict(work.viewport or {}))


async def open_context(chromium: Chromium, order: Order, proxy_url: str) -> BrowserContext:
    device = device_of(order)
    options: dict[str, Any] = {
        "viewport": {"width": device.width, "height": device.height},
        "device_scale_factor": device.scale,
        "locale": device.locale,
        "timezone_id": device.timezone,
        "color_scheme": device.color_scheme,
        "user_agent": device.user_agent or None,
    }
    if device.latitude is not None and device.longitude is not None:
        options["geolocation"] = {"latitude": device.latitude, "longitude": device.longitude}
        options["permissions"] = ["geolocation"]
    if order.session:
        options["storage_state"] = sessions.storage_state(order.session)
    context = await chromium.browser.new_context(proxy={"server": proxy_url}, **options)
    context.set_default_timeout(0)  # every deadline is kept from outside, where a frozen driver cannot hold it up
    return context

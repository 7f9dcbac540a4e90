"""The command-line switches and the preferences that Loadline starts every browser with.

They must work in both builds, the headless shell and full Chrome or Chromium, and without the switches that Playwright
adds. Each build ignores the switches and features that it does not know.
"""

from collections.abc import Sequence

_NETWORK = (
    # Traffic outside a job's context goes to a proxy that cannot be resolved. Only gates look names up.
    "--proxy-server=socks5://nowhere.invalid",
    "--proxy-bypass-list=<-loopback>",
    # With the older spelling, ~NOTFOUND, Chromium treats the word as a host name and sends queries for it.
    "--host-resolver-rules=MAP * ^NOTFOUND, EXCLUDE 127.0.0.1",
    # The gate carries only TCP. The headless shell reads the first of these switches, and the full build the second.
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--disable-quic",
    # The full build's own requests: updates, sync, and reloading a page that failed.
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-auto-reload",
)
_DISABLED_FEATURES = (
    # These send multicast on the local network: mDNS for WebRTC, and the discovery of Cast and DIAL devices.
    "WebRtcHideLocalIpsWithMdns",
    "MediaRouter",
    # It describes each form on a page to Google, through the job's gate.
    "AutofillServerCommunication",
    # These spend CPU on a next navigation, which most contexts never make.
    "RenderDocument",
    "SpareRendererForSitePerProcess",
)
_RENDERERS = (
    "--site-per-process",
    # V8 collects garbage by this limit, and would otherwise let it pile up until the memory watchdog kills the page.
    "--js-flags=--max-old-space-size=1024",
    # It would paint 4,000 px beyond the viewport in every frame, to be ready for a person who scrolls.
    "--enable-features=ExpandCompositedCullRect:pixels/512/changed_enough/256",
)

PREFERENCES = {
    # After a certificate error, the full build would ask Google whether it is behind a captive portal.
    "alternate_error_pages": {"enabled": False},
    # Chrome would ask Google whether each password that a job submits has been leaked.
    "profile": {"password_manager_leak_detection": False},
}
"""The profile's Preferences file, for the services that no switch turns off."""


def build_command_line(release_options: Sequence[str]) -> list[str]:
    """Return a release's options followed by Loadline's switches. Chromium uses the last value of a repeated switch."""
    return [*release_options, *_NETWORK, *_RENDERERS, f"--disable-features={','.join(_DISABLED_FEATURES)}"]

"""The command-line switches and the preferences that Loadline starts every browser with.

They must work in both builds, the headless shell and full Chrome or Chromium. Each build ignores the switches and
features that it does not know. Those that affect rendering agree with Playwright's, so that the pixels do too.
"""

from collections.abc import Sequence
from pathlib import Path

_RENDERING = (
    "--headless",
    "--hide-scrollbars",
    "--mute-audio",
    "--force-color-profile=srgb",
    "--enable-unsafe-swiftshader",  # WebGL on a host without a GPU
    # A mouse, which CSS detects as `(hover: hover)` and `(pointer: fine)`.
    "--blink-settings=primaryHoverType=2,availableHoverTypes=2,primaryPointerType=4,availablePointerTypes=4",
    "--disable-field-trial-config",
)
_AUTOMATION = (
    "--remote-debugging-pipe",
    "--no-startup-window",
    # No page is in the background, and none waits for a person.
    "--disable-background-timer-throttling",
    "--disable-backgrounding-occluded-windows",
    "--disable-renderer-backgrounding",
    "--disable-hang-monitor",
    "--disable-ipc-flooding-protection",
    "--disable-popup-blocking",
    "--disable-prompt-on-repost",
    "--allow-pre-commit-input",
    "--disable-back-forward-cache",  # a page that returns from it has no load event
    "--disable-dev-shm-usage",  # /dev/shm has only 64 MB in a container
    # The full build's desktop features.
    "--no-first-run",
    "--no-default-browser-check",
    "--no-service-autorun",
    "--disable-search-engine-choice-screen",
    "--disable-infobars",
    "--disable-extensions",
    "--disable-default-apps",
    "--disable-component-extensions-with-background-pages",
    "--disable-breakpad",
    "--disable-stack-profiler",
    "--metrics-recording-only",
    "--optimization-guide-performance-class=8",  # or it benchmarks the machine for its on-device models
    "--password-store=basic",
    "--use-mock-keychain",
)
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
    # The allocator's larger caches keep about 1 MB in each renderer, and make a short-lived one no faster.
    "PartitionAllocLargeThreadCacheSize",
    "PartitionAllocLargeEmptySlotSpanRing",
    "PartitionAllocAdjustSizeWhenInForeground",
    # The full build's requests to Google as it starts.
    "OptimizationHints",
    "NetworkTimeServiceQuerying",
    "AimEnabled",
    "PreconnectToSearch",
    "LensOverlay",
    # A job's http URL is opened as it is.
    "HttpsUpgrades",
    "HttpsFirstBalancedModeAutoEnable",
    # A saved session has one storage for each origin, whichever site embeds it.
    "ThirdPartyStoragePartitioning",
    # It would show the previous document while the next one loads.
    "PaintHolding",
    # Each of these breaks a page or a CDP client in an automated browser.
    "AvoidUnnecessaryBeforeUnloadCheckSync",
    "AvoidCorsURLLoaderRestartOnRedirect",
    "DestroyProfileOnBrowserClose",
    "SuppressFullscreenFromUnfocusedView",
)
_ENABLED_FEATURES = (
    # A screenshot waits for a new frame, and never copies a stale one.
    "CDPScreenshotNewSurface",
    # Without this, the full build asks Google for its accounts as it starts.
    "SkipListAccountsWithoutGaiaCookies",
    # Chromium would paint 4,000 px beyond the viewport in every frame, to be ready for a person who scrolls.
    "ExpandCompositedCullRect:pixels/512/changed_enough/256",
)
_RENDERERS = (
    "--site-per-process",
    # V8 collects garbage by this limit, and would otherwise let it pile up until the memory watchdog kills the page.
    "--js-flags=--max-old-space-size=1024",
)

PREFERENCES = {
    # After a certificate error, the full build would ask Google whether it is behind a captive portal.
    "alternate_error_pages": {"enabled": False},
    # Chrome would ask Google whether each password that a job submits has been leaked.
    "profile": {"password_manager_leak_detection": False},
}
"""The profile's Preferences file, for the services that no switch turns off."""


def build_command_line(
    release_options: Sequence[str], profile: Path, with_sandbox: bool, gate_key_hash: str = ""
) -> list[str]:
    """Chromium uses the last value of a repeated switch, so a release's options can change only the rendering.

    The browser accepts the certificates that have the public key with `gate_key_hash`: see `GateAuthority`.
    """
    return [
        *_RENDERING,
        *release_options,
        *_AUTOMATION,
        *_NETWORK,
        *_RENDERERS,
        f"--ignore-certificate-errors-spki-list={gate_key_hash}",
        f"--disable-features={','.join(_DISABLED_FEATURES)}",
        f"--enable-features={','.join(_ENABLED_FEATURES)}",
        f"--user-data-dir={profile}",
        *(() if with_sandbox else ("--no-sandbox",)),
    ]

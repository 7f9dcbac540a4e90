"""Django's settings for host names, trusted proxies and HTTPS. Behind a proxy, they follow from LOADLINE_PUBLIC_URL."""

import os
from urllib.parse import urlsplit

from controlplane.config import public_url

PUBLIC_URL = public_url.parse(os.environ.get("LOADLINE_PUBLIC_URL", ""))
TRUSTED_PROXIES = public_url.parse_trusted_proxies(
    os.environ.get("LOADLINE_TRUSTED_PROXIES", "127.0.0.1,::1" if PUBLIC_URL else "")
)
ALLOWED_HOSTS = public_url.parse_allowed_hosts(
    os.environ.get("LOADLINE_ALLOWED_HOSTS") or "127.0.0.1,localhost,[::1]", PUBLIC_URL
)

if PUBLIC_URL.startswith("https:"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    # Only the console has middleware, so probes, /metrics and the API still answer plain HTTP at web's own address.
    SECURE_SSL_REDIRECT = True
    SECURE_SSL_HOST = urlsplit(PUBLIC_URL).netloc
    # HSTS ignores ports, so a long max-age on localhost would affect a developer's other servers.
    SECURE_HSTS_SECONDS = 60 if urlsplit(PUBLIC_URL).hostname == "localhost" else 365 * 24 * 3600
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True

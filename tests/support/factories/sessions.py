"""One login, as three tools save it."""

import json

EXPIRY = 4_000_000_000
# name, value, domain, path, expires, httpOnly
_COOKIES = [
    ("sid", "a=b/c+d%20", "shop.localhost", "/", EXPIRY, True),
    ("wide", '"x y"', ".shop.localhost", "/", EXPIRY, False),
    ("visit", "café", "shop.localhost", "/", None, False),
    ("deep", "1", "shop.localhost", "/account", None, False),
    ("old", "gone", "shop.localhost", "/", 1_000_000_000, False),
    ("empty", "", "shop.localhost", "/", None, False),
]


def playwright_state():
    cookies = [
        {"name": name, "value": value, "domain": domain, "path": path, "expires": expires or -1}
        | {"httpOnly": http_only, "secure": False, "sameSite": "Lax"}
        for name, value, domain, path, expires, http_only in _COOKIES
    ]
    return json.dumps({"cookies": cookies, "origins": []}, indent=2)


def extension_json():
    cookies = [
        {"name": name, "value": value, "domain": domain.lstrip("."), "hostOnly": not domain.startswith(".")}
        | {"path": path, "httpOnly": http_only, "secure": False, "session": not expires, "storeId": None}
        | {"sameSite": "unspecified" if http_only else None}
        | ({"expirationDate": expires * (1000 if http_only else 1.0)} if expires else {})
        for name, value, domain, path, expires, http_only in _COOKIES
    ]
    return json.dumps(cookies, indent=2, ensure_ascii=False)


def cookies_txt():
    lines = [
        f"{'#HttpOnly_' * http_only}{domain}\t{str(domain.startswith('.')).upper()}\t{path}\tFALSE\t{expires or 0}"
        f"\t{name}\t{value}"
        for name, value, domain, path, expires, http_only in _COOKIES
    ]
    return "\n".join(["# Netscape HTTP Cookie File", "", *lines, ""])


FORMATS = [playwright_state, extension_json, cookies_txt]

PLAIN = {"name": "n", "value": "s3cret", "domain": "shop.example.com", "path": "/"}
UNUSABLE = [
    ({"expires": 5}, "expired"),
    ({"expires": -2}, "expired"),
    ({"sameSite": "None"}, "SameSite=None without Secure"),
    ({"name": "__Secure-n"}, "needs Secure"),
    ({"name": "__host-n"}, "needs Secure"),
    ({"name": "__Host-n", "secure": True, "domain": ".example.com"}, "one host only"),
    ({"name": "__Host-n", "secure": True, "path": "/a"}, "one host only"),
    ({"name": "__Http-n", "secure": True}, "needs HttpOnly"),
    ({"name": "__Host-Http-n", "secure": True}, "needs HttpOnly"),
    ({"value": "é" * 2048}, "4096 bytes"),
    ({"value": "s3cret;b"}, "semicolon"),
    ({"value": "s3cret\tb"}, "control character"),
    ({"name": "n=s3cret"}, "equals sign"),
    ({"name": "", "value": "a=s3cret"}, "no name"),
    ({"path": "a"}, "slash"),
    ({"path": "/" + "é" * 200}, "1024 bytes"),
    ({"domain": ""}, "domain"),
    ({"domain": ".co.uk"}, "public suffix"),
    ({"domain": ".github.io"}, "public suffix"),
    ({"partitionKey": "https://example.org"}, "partitioned without Secure"),
]
"""Changes to PLAIN after which Chromium does not hold the cookie as given, each with the reason to report."""

"""A route's rules. No test here resolves a name or opens a connection."""

import contextlib
import re
import shlex
from ipaddress import IPv6Address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.egress.ip_ranges import AddressScope, get_scope, parse_address
from apps.egress.proxy_url import Proxy, parse_proxy
from apps.egress.route_rules import DestinationDenied, RouteRules, check_addresses, get_denial_reason, parse_destination
from apps.egress.url_parsing import get_target, parse_url

PUBLIC, PUBLIC_V6 = "93.184.216.34", "2606:2800:220:1::1"


def refused(text, **rules):
    return get_denial_reason(RouteRules(**rules), parse_url(text))


def reached(text, answers, **rules):
    """Return the addresses that the route would use if the name resolved to `answers`."""
    addresses = check_addresses(RouteRules(**rules), get_target(parse_url(text)), [parse_address(a) for a in answers])
    return [str(address) for address in addresses]


def command_in(message):
    return shlex.split(re.search("`(.*)`", message)[1])


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("www.example.test/x", "https://www.example.test/x"),
        ("localhost:3000", "http://localhost:3000/"),
        ("localhost", "http://localhost/"),
        ("app.localhost?x", "http://app.localhost/?x"),
        ("a_b.test", "https://a_b.test/"),
        ("faß.test", "https://xn--fa-hia.test/"),
        (" \u00a0example.test/a b?q=é#/route \n", "https://example.test/a%20b?q=%C3%A9#/route"),
        ("example.test:443", "https://example.test/"),
        ("example.test:80", "http://example.test/"),
        ("redis:8443/x", "http://redis:8443/x"),
        ("10.0.0.1", "http://10.0.0.1/"),
        ("10.0.0.1:443", "https://10.0.0.1/"),
        ("[::1]:81", "http://[::1]:81/"),
        ("//example.test/x", "https://example.test/x"),
        ("example.test/?next=http://a.test", "https://example.test/?next=http://a.test"),
        ("HTTP:\\\\Example.TEST\\a", "http://example.test/a"),
        ("http://0x7f.1", "http://127.0.0.1/"),
        ("http://good.test\\@bad.test", "http://good.test/@bad.test"),
        ("https://example.test/a\0b", "https://example.test/a%00b"),
    ],
)
def test_urls_are_read_as_an_address_bar_reads_them(text, url):
    assert parse_url(text) == url


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("Only http", ["file:///etc/hosts", "FiLe:/x", " \x01fi\nl\te:x", "view-source:http://a.test", "chrome://gpu"]),
        ("Only http", ["javascript:1", "data:,x", "about:blank", "ws://a.test", "blob:http://a.test/1", "C:\\a.html"]),
        ("empty", ["", " \n"]),
        ("no host", ["/etc/hosts", "./a.html", "///etc/hosts", "\\\\share\\a", "#top"]),
        ("not valid", ["http://", "two words", "a.test:65536", "http://[::1", "http://a\0b/", "a.test/\ud800"]),
        ("not a host name", ["http://a$(b).test", "http://a..test", f"http://{'a' * 64}.test"]),
        ("port", ["a.test:0"]),
    ],
)
def test_other_text_is_refused_with_its_cause(cause, texts):
    for text in texts:
        with pytest.raises(ValueError, match=cause):
            parse_url(text)


PIECES = [
    "http",
    "file",
    ":",
    "/",
    "//",
    "\\",
    "a",
    ".",
    "1",
    "80",
    "@",
    "[",
    "]",
    "::",
    "\t",
    " ",
    "ß",
    "*.",
    "#",
    "%",
]
near_misses = st.lists(st.sampled_from([*PIECES, "localhost", "10.0.0.0", "/8", "ffff:"])).map("".join) | st.text()


@given(near_misses)
def test_any_text_is_refused_or_read_to_a_web_url_that_reads_the_same_again(text):
    try:
        url = parse_url(text)
    except ValueError:
        return
    assert url.startswith(("http://", "https://"))
    assert parse_url(url) == url


@pytest.mark.parametrize(
    "hosts",
    [
        "127.0.0.1 127.255.0.9 127.1 2130706433 0177.0.0.1 0x7f000001 127.0.0.1. ①②⑦.0.0.1 0 0.1.2.3",
        "localhost LOCALHOST. a.b.localhost [::1] [::] [::ffff:127.0.0.1] [::ffff:a00:1] [::127.0.0.1]",
        "10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 100.127.255.255 198.19.0.1 192.0.2.1",
        "169.254.169.254 168.63.129.16 192.0.0.192 224.0.0.1 239.255.255.250 240.0.0.1 255.255.255.255",
        "[fe80::1] [fec0::1] [fc00::1] [fd00:ec2::254] [ff02::1] [100::1] [2001:db8::1] [3fff::1]",
        "[64:ff9b::10.0.0.1] [64:ff9b:1::1] [2002:7f00:1::] [2001:0:1:2::80ff:fffe] [::ffff:0:a00:1]",
    ],
)
def test_the_default_route_refuses_what_is_not_public_and_quotes_a_fix_that_works(hosts):
    for host in hosts.split():
        program, verb, entry = command_in(refused(f"http://{host}:81"))
        assert (program, verb) == ("loadline", "allow")
        assert refused(f"http://{host}:81", allow_private=(parse_destination(entry),)) is None
        assert refused(f"http://{host}:82", allow_private=(parse_destination(entry),))


def test_the_default_route_reaches_public_addresses():
    edges = ["172.15.255.255", "172.32.0.0", "100.63.255.255", "100.128.0.0", "223.255.255.255"]
    for host in [*edges, PUBLIC, f"[{PUBLIC_V6}]", f"[::ffff:{PUBLIC}]", f"[64:ff9b::{PUBLIC}]", "localhost.test"]:
        assert refused(host) is None


@given(st.ip_addresses(v=4))
def test_wrapping_an_address_in_ipv6_never_makes_it_public(address):
    for prefix in ("::ffff:0:0", "64:ff9b::"):
        wrapped = parse_address(str(IPv6Address(prefix) + int(address)))
        assert (get_scope(wrapped) is AddressScope.PUBLIC) == (get_scope(address) is AddressScope.PUBLIC)


def test_the_fix_is_safe_to_paste_into_a_shell():
    assert "`loadline allow localhost:3000`" in refused("localhost:3000")
    assert "`loadline allow '[::1]:80' --route 'a; b'`" in refused("[::1]", name="a; b")
    with pytest.raises(DestinationDenied, match=r"`loadline allow --route eu -- -x\.test:443`"):
        reached("-x.test", ["10.0.0.1"], name="eu")


@pytest.mark.parametrize(
    ("entry", "opened", "still_closed"),
    [
        ("localhost:3000", "localhost:3000 127.0.0.1:3000 [::1]:3000 a.localhost:3000", "localhost:1 127.0.0.2:3000"),
        ("127.0.0.1:3000", "127.0.0.1:3000 localhost:3000 [::ffff:7f00:1]:3000", "[::1]:3000 0.0.0.0:3000"),
        ("10.2.0.0/16", "10.2.0.0 10.2.255.255:9", "10.3.0.0 [64:ff9b::10.2.0.1] [2002:a02:1::]"),
        ("[fd00::]/64:443", "https://[fd00::5]", "http://[fd00::5] https://[fd00:0:0:1::5]"),
    ],
)
def test_allow_private_opens_exactly_what_it_lists(entry, opened, still_closed):
    assert [text for text in opened.split() if refused(text, allow_private=(entry,))] == []
    assert [text for text in still_closed.split() if not refused(text, allow_private=(entry,))] == []


def test_a_name_is_used_only_at_its_permitted_addresses():
    assert reached("a.test", ["10.0.0.1", PUBLIC, "fe80::1%eth0"]) == [PUBLIC]
    assert reached("wiki.corp", ["10.0.0.1", "169.254.169.254"], allow_private=("*.corp",)) == ["10.0.0.1"]
    with pytest.raises(DestinationDenied, match=r"resolves to a private address.*allow a\.test:443"):
        reached("a.test", ["10.0.0.1"], allow=("a.test", "10.0.0.0/8"))


@pytest.mark.parametrize("address", ["169.254.169.254", "100.100.100.200", "fd00:ec2::254", "0.0.0.0"])
def test_a_listed_name_does_not_open_a_special_address(address):
    with pytest.raises(DestinationDenied, match="special address") as denied:
        reached("wiki.corp", [address], allow_private=("wiki.corp",))
    assert reached("wiki.corp", [address], allow_private=(command_in(str(denied.value))[2],)) == [address]


def test_allow_restricts_the_route():
    rules = {"allow": ("*.shop.test", "cdn.test:443"), "allow_private": ("wiki.corp",)}
    for text in ("a.shop.test", "A.b.shop.test.:81", "cdn.test", "wiki.corp"):
        assert refused(text, **rules) is None
        assert reached(text, [PUBLIC], **rules) == [PUBLIC]
    for text in ("shop.test", "myshop.test", "a.shop.test.evil.test", "http://cdn.test", PUBLIC):
        assert "not on the `allow` list" in refused(text, **rules)


def test_an_allowed_range_is_judged_after_the_look_up():
    rules = {"allow": ("93.184.216.0/24",)}
    assert refused("a.test", **rules) is None
    assert reached("a.test", [PUBLIC_V6, PUBLIC], **rules) == [PUBLIC]
    with pytest.raises(DestinationDenied, match="`allow` list"):
        reached("a.test", [PUBLIC_V6], **rules)


def test_deny_always_wins():
    rules = {"allow_private": ("0.0.0.0/0", "::/0", "bad.test"), "deny": ("bad.test", "localhost:22", PUBLIC)}
    for text in ("BAD.test.", "127.0.0.1:22", "0.0.0.0:22", "[::]:22", f"[64:ff9b::{PUBLIC}]", "[2002:5db8:d822::]"):
        assert "`deny` list" in refused(text, **rules)
    assert refused("127.0.0.1:23", **rules) is None
    with pytest.raises(DestinationDenied, match="`deny` list"):
        reached("a.test", [PUBLIC_V6, PUBLIC], **rules)


def test_with_proxy_resolves_names_must_be_listed_and_addresses_are_still_checked():
    rules = {"proxy": "http://p.test:1", "proxy_resolves": True, "allow_private": ("*.corp", "10.0.0.0/8")}
    assert [refused(text, **rules) for text in ("wiki.corp", "10.0.0.1")] == [None, None]
    assert "only the names that it lists" in refused("example.test", **rules)
    assert "private" in refused("192.168.0.1", **rules)
    assert "private" in refused("localhost", allow=("localhost",), **rules)


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (" Wiki.Corp. ", "wiki.corp"),
        ("http://localhost:3000/", "localhost:3000"),
        ("localhost:3000/", "localhost:3000"),
        ("https://faß.test", "xn--fa-hia.test:443"),
        ("*.Example.test:8080", "*.example.test:8080"),
        ("[0:0::1]", "::1"),
        ("::1", "::1"),
        ("[::1]:80", "[::1]:80"),
        ("10.2.0.0/16:443", "10.2.0.0/16:443"),
        ("10.2.0.1/32", "10.2.0.1"),
        ("[fd00::/8]:443", "[fd00::]/8:443"),
        ("fd00::/8:443", "[fd00::]/8:443"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
    ],
)
def test_entries_are_normalised(text, entry):
    assert parse_destination(text) == parse_destination(entry) == entry


@pytest.mark.parametrize(
    ("cause", "texts"),
    [
        ("empty", [" "]),
        ("port", ["a.test:", "a.test:0", "a.test:65536", "a.test:http", "a.test:*"]),
        ("no path", ["a.test/admin", "http://a.test/admin", "localhost:3000/x"]),
        ("can only begin", ["*", "a.*.test", "10.*", "*a.test"]),
        (r"write \*\.a\.test", [".a.test"]),
        (r"Write 10\.2\.0\.0/16", ["10.2.3.4/16"]),
        ("at most /32", ["10.0.0.0/33"]),
        ("four decimal numbers", ["10.2", "010.0.0.1", "3000"]),
        ("is a name", ["a.test/8"]),
        ("no user name", ["http://u:secret@a.test"]),
        ("not a host name", ["a.test b.test", "a.test,b.test", "256.0.0.1", ":80"]),
    ],
)
def test_bad_entries_name_the_cause(cause, texts):
    for text in texts:
        with pytest.raises(ValueError, match=cause):
            parse_destination(text)


@given(near_misses)
def test_any_text_is_refused_or_read_to_an_entry_that_reads_the_same_again(text):
    entry = None
    with contextlib.suppress(ValueError):
        entry = parse_destination(text)
    assert entry is None or parse_destination(entry) == entry


def test_a_proxy_keeps_its_password_out_of_sight():
    url = "http://crawler:p%40ss%3A%2F%23%2525%20x@proxy.test:3128"
    proxy = parse_proxy(url)
    assert proxy == Proxy("http", "proxy.test", 3128, "crawler", "p@ss:/#%25 x")
    assert (proxy.url, proxy.address) == (url, "http://proxy.test:3128")
    assert "ss" not in repr(proxy) + repr(RouteRules(proxy=url))
    assert parse_proxy(" SOCKS5://[::1]/ ").url == "socks5://[::1]:1080"


@given(st.text(min_size=1, max_size=60), st.text(max_size=60))
def test_any_login_survives_its_url(username, password):
    proxy = Proxy("socks5", "::1", 9, username, password)
    assert parse_proxy(proxy.url) == proxy


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u:hunter2@p.test:1", "must begin with"),
        ("ftp://u:hunter2@p.test", "must begin with"),
        ("socks5h://u:hunter2@p.test", "proxy_resolves"),
        ("http://u:12/hunter2@p.test:1", "%2F"),
        ("http://u:12#hunter2@p.test:1", "%23"),
        ("http://u:hunter2", "port"),
        ("http://p.test:1:u:hunter2", "port"),
        ("http://u:x@hunter2!:1", "host"),
        ("http://:hunter2@p.test", "no user name"),
        ("http://a%3Ab:hunter2@p.test", "colon"),
        ("http://u:hunter2%ff@p.test", "UTF-8"),
        (f"socks5://u:{'hunter2' * 40}@p.test", "255 bytes"),
    ],
)
def test_a_bad_proxy_names_the_cause_and_not_the_password(text, cause):
    with pytest.raises(ValueError, match=cause) as error:
        parse_proxy(text)
    assert "hunter2" not in str(error.value)

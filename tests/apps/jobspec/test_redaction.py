"""Redacting secrets and URL queries from text."""

import html
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.jobspec.redaction import Redactor, strip_url_queries

ENCODINGS = [
    str,
    quote,
    quote_plus,
    html.escape,
    lambda text: quote(quote(text)),
    lambda text: json.dumps(text)[1:-1],
    lambda text: text.encode("ascii", "xmlcharrefreplace").decode(),
]


@given(st.text(st.characters(exclude_categories=("Cc", "Cs"))), st.sampled_from(ENCODINGS))
def test_a_secret_is_found_in_any_encoding(middle, encode):
    secret = f"Q{middle}Z"
    assert Redactor([secret])(f"({encode(secret)})") == "([secret])"


@pytest.mark.parametrize(
    "text", ["Administration", "Admin", "is_admin", "sysadmin", "#123456", "1.123", "HUNTER2ZEBRA"]
)
def test_text_that_only_resembles_a_secret_is_left_alone(text):
    assert Redactor(["admin", "123", "Hunter2Zebra"])(text) == text


@pytest.mark.parametrize("around", ["{}.", "a={}&b", "a%3D{}%26", "a%253d{}", r"a\n{}", r"\u0022{}", "密码{}是"])
@pytest.mark.parametrize("spelling", ["admin", "123", "ad%6Din", "ad%6din"])
def test_a_short_secret_is_found_as_a_word(around, spelling):
    assert Redactor(["admin", "123"])(around.format(spelling)) == around.format("[secret]")


def test_a_secret_that_starts_another_hides_no_less():
    assert Redactor(["abc", "abc-def", ""])("abc-def, abc") == "[secret], [secret]"


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("https://me:p@ss@a.test/b?c=1.2#d answered", "https://a.test/b answered"),
        ("See ws://a.test/?k=1, and http://b.test/#t=2.", "See ws://a.test/, and http://b.test/."),
        ("Is it http://a.test/@me", "Is it http://a.test/@me"),
    ],
)
def test_urls_lose_their_credentials_and_queries(text, safe):
    assert strip_url_queries(text) == safe


@pytest.mark.parametrize("encode", ENCODINGS)
def test_a_long_start_or_end_of_a_secret_is_hidden_in_messages(encode):
    secret = 'correct horse & "battery" staple/é, and then some more'
    text = f"({encode(secret[:25])}…{encode(secret[-28:])}) correct horses"
    assert Redactor([secret]).redact_including_partial(text) == "([secret]…[secret]) [secret]s"


def test_a_short_start_or_the_domain_of_a_secret_is_left_alone():
    text = "The password for https://long-company.example/"
    assert Redactor(["password-of-mine", "alice@long-company.example"]).redact_including_partial(text) == text

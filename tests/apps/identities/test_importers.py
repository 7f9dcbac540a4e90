"""Tests of parsing and validating imported sessions."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.errors import Invalid
from apps.identities.importers import DroppedItem, parse_session
from tests.support.factories.sessions import EXPIRY, FORMATS, PLAIN, UNUSABLE, playwright_state


def read(document):
    return parse_session(json.dumps(document).encode())


@pytest.mark.parametrize("saved", FORMATS)
@pytest.mark.parametrize(
    "edited",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n".join(line.rstrip() for line in text.splitlines()),
        lambda text: "\n" + text.replace("\n", " \n\n"),
    ],
)
def test_every_format_gives_the_same_state(saved, edited):
    session = parse_session(edited(saved()).encode())
    expected = [cookie for cookie in json.loads(playwright_state())["cookies"] if cookie["name"] != "old"]
    assert session.state == {"cookies": expected, "origins": []}
    assert session.dropped == [DroppedItem("old", "It has expired.")]


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ({"sameSite": "no_restriction", "secure": True}, {"sameSite": "None"}),
        ({"sameSite": "strict"}, {"sameSite": "Strict"}),
        ({"expiry": str(EXPIRY)}, {"expires": EXPIRY}),
        ({"expirationDate": 2**63 - 1}, {"expires": 253402300799}),
        ({"expirationDate": 5, "session": True}, {"expires": -1}),
        ({"domain": ".Example.com", "hostOnly": True}, {"domain": "example.com"}),
        ({"domain": "bücher.test", "hostOnly": False}, {"domain": ".xn--bcher-kva.test"}),
        ({"domain": ".localhost:3000"}, {"domain": "localhost"}),
        ({"domain": "::1", "hostOnly": False}, {"domain": "[::1]"}),
        ({"path": None, "partitionKey": None}, {"path": "/"}),
        (
            {"secure": True, "partitionKey": {"topLevelSite": "https://a.test", "hasCrossSiteAncestor": False}},
            {"partitionKey": "https://a.test", "_crHasCrossSiteAncestor": False},
        ),
    ],
)
def test_fields_are_read_as_their_tools_mean_them(written, kept):
    [cookie] = read([PLAIN | written]).state["cookies"]
    assert {key: cookie[key] for key in kept} == kept


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        *UNUSABLE,
        ({"value": None}, "no `value`"),
        ({"value": 7}, "not text"),
        ({"value": "\ud800"}, "broken Unicode"),
        ({"secure": "false"}, "true or false"),
        ({"expires": "tomorrow"}, "not a number"),
        ({"sameSite": "s3cret"}, "sameSite"),
    ],
)
def test_an_unusable_cookie_is_reported_by_name_and_the_rest_are_kept(change, reason):
    session = read([PLAIN | change, PLAIN | {"name": "good"}])
    [dropped] = session.dropped
    assert dropped.name == ((PLAIN | change)["name"].partition("=")[0] or "cookie 1")
    assert reason in dropped.reason
    assert "s3cret" not in repr(session)
    assert [cookie["name"] for cookie in session.state["cookies"]] == ["good"]


def test_a_replaced_cookie_is_reported():
    session = read([PLAIN, PLAIN, PLAIN | {"value": "new"}, PLAIN | {"path": "/a"}])
    assert [cookie["value"] for cookie in session.state["cookies"]] == ["new", "s3cret"]
    assert [dropped.name for dropped in session.dropped] == ["n"]


def test_cookies_past_chromiums_limits_are_reported():
    one_site = read([PLAIN | {"name": f"c{n}", "domain": f"s{n}.example.co.uk"} for n in range(181)])
    assert one_site.dropped == [DroppedItem("c180", "Chromium keeps at most 180 cookies for example.co.uk.")]
    many_sites = read([PLAIN | {"name": f"c{n}", "domain": f"s{n}.co.uk"} for n in range(3301)])
    assert many_sites.dropped == [DroppedItem("c3300", "Chromium keeps at most 3300 cookies.")]


def test_every_kind_of_storage_is_kept():
    items = [{"name": "token", "value": "é\0"}]
    records = [{"value": {"id": 0, "a": None}}]
    store = {"name": "s", "autoIncrement": False, "keyPath": "id", "records": records, "indexes": []}
    storage = {"sessionStorage": items, "indexedDB": [{"name": "db", "version": 1, "stores": [store]}]}
    session = read({"origins": [{"origin": "https://A.test:443/", **storage}, {"origin": "chrome-extension://x"}]})
    assert session.state == {"cookies": [], "origins": [{"origin": "https://a.test", "localStorage": [], **storage}]}
    assert [dropped.name for dropped in session.dropped] == ["chrome-extension://x"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "holds no cookies"),
        (b"sid=s3cret; other=1", "Line 1 is not a cookie"),
        (b"# comment\r\na.test FALSE / FALSE 0 sid s3cret", "Line 2 .* tabs"),
        ("[]".encode("utf-16"), "UTF-8"),
        (b'[{"value": "s3cret",\n]', "not valid JSON.* line"),
        (b'{"sid": "s3cret"}', "neither `cookies` nor `origins`"),
        (b'["s3cret"]', r"cookies\[0\]: Must be an object"),
        (b'{"origins": [{"origin": "a.test", "localStorage": {"s3cret": 1}}]}', r"origins\[0\].localStorage: Must be"),
        (b'{"origins": [{"origin": "a.test", "indexedDB": [{"name": "s3cret"}]}]}', r"indexedDB\[0\].version"),
        (b'[{"expires": NaN}]', "out of range"),
        pytest.param(b"[" * 1_000_000, "nested too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_no_value(data, cause):
    with pytest.raises(Invalid, match=cause) as error:
        parse_session(data)
    assert "s3cret" not in str(error.value)


def database(version=1, **store):
    stores = [{"name": "s", "autoIncrement": False, "records": [], "indexes": [], **store}]
    return {"name": "d", "version": version, "stores": stores}


INDEX = {"name": "i", "keyPath": "a", "unique": True, "multiEntry": False}


@pytest.mark.parametrize(
    ("databases", "cause"),
    [
        ([database(0)], "version: Must be at least 1"),
        ([database(2**53)], "version: Must be at most"),
        ([database() | {"name": ""}], "name: Must not be empty"),
        ([database(), database()], "Two databases"),
        ([database() | {"stores": database()["stores"] * 2}], "Two stores"),
        ([database(indexes=[INDEX, INDEX])], "Two indexes"),
        ([database(keyPath="s3cret b")], "key path must be"),
        ([database(keyPathArray=[])], "Must not be empty"),
        ([database(keyPath="", autoIncrement=True)], "autoIncrement"),
        ([database(indexes=[INDEX | {"keyPathArray": ["a"], "multiEntry": True}])], "multiEntry"),
        ([database(records=[{"value": "s3cret"}])], "no key"),
        ([database(records=[{"key": True, "value": 1}])], "no key"),
        ([database(keyPath="id", records=[{"valueEncoded": ["o", "a", 1]}])], "no key"),
        ([database(keyPath="id", records=[{"key": 1, "value": {"id": 1}}])], "has a key path"),
        ([database(records=[{"key": ["s3cret"]}, {"keyEncoded": ["a", "s3cret"]}])], "same key"),
        ([database(indexes=[INDEX], records=[{"key": key, "value": {"a": 0}} for key in (0, 1)])], "unique index"),
        ([database(records=[{"key": 1, "valueEncoded": {"bi": "s3cret"}}])], "valueEncoded"),
        ([database(records=[{"key": 1, "valueEncoded": {"m": [{"k": {"bi": "s3cret"}, "v": 1}]}}])], "valueEncoded"),
        ([database(records=[{"key": 1, "valueEncoded": {"ta": {"k": "i32", "b": "AA=="}}}])], "valueEncoded"),
    ],
)
def test_a_database_that_the_browser_would_refuse_is_refused(databases, cause):
    with pytest.raises(Invalid, match=cause) as error:
        read({"origins": [{"origin": "https://a.test", "indexedDB": databases}]})
    assert "s3cret" not in str(error.value)


def test_an_older_playwrights_encoding_is_read():
    value = {"o": [{"k": "id", "v": {"a": [1, {"d": "2026-01-01T00:00:00.000Z"}], "id": 2}}], "id": 1}
    databases = [database(keyPath="id", records=[{"valueEncoded": value}])]
    assert (
        read({"origins": [{"origin": "https://a.test", "indexedDB": databases}]}).state["origins"][0]["indexedDB"]
        == databases
    )


def test_a_map_in_the_older_encoding_may_hold_objects():
    entries = [{"k": "a", "v": {"o": [{"k": "b", "v": 1}], "id": 3}}, {"k": {"ref": 3}, "v": {"v": "null"}}]
    value = {"o": [{"k": "map", "v": {"m": entries, "id": 2}}, {"k": "id", "v": 1}], "id": 1}
    databases = [database(keyPath="id", records=[{"valueEncoded": value}])]
    session = read({"origins": [{"origin": "https://a.test", "indexedDB": databases}]})
    assert session.state["origins"][0]["indexedDB"] == databases


def test_storage_past_the_quota_is_refused_and_files_are_dropped():
    with pytest.raises(Invalid, match="sessionStorage: Chromium keeps at most"):
        read({"origins": [{"origin": "http://a.test", "sessionStorage": [{"name": "a", "value": "é" * 5 * 2**20}]}]})
    session = read({"origins": [{"origin": "http://a.test", "opfs": [{"path": "a"}]}]})
    assert ("opfs" in session.state["origins"][0], len(session.dropped)) == (False, 1)


KEYS = st.sampled_from([*PLAIN, "expires", "secure", "sameSite", "hostOnly", "session", "partitionKey", "topLevelSite"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.dictionaries(KEYS, SCALARS | st.lists(SCALARS) | st.dictionaries(KEYS, SCALARS), max_size=3))
def test_any_cookie_is_kept_or_reported_and_what_is_kept_reads_the_same_again(change):
    session = read([PLAIN | change])
    assert len(session.state["cookies"]) + len(session.dropped) == 1
    assert read(session.state).state == session.state

"""Writing and reading one origin's storage in a real Chromium, compared with Playwright's storage state."""

import contextlib
import json
from importlib.metadata import version

import pytest

from apps.browser.saved_session.origin_storage import READ_SESSION_STORAGE, READ_STORAGE, WRITE_STORAGE
from apps.identities.importers import parse_session

needs_newer_encoding = pytest.mark.skipif(
    tuple(map(int, version("playwright").split(".")[:2])) < (1, 66),
    reason="Playwright encodes containers as lists from version 1.66",
)

TYPED_ARRAYS = ["Int8", "Uint8", "Uint8Clamped", "Int16", "Uint16", "Int32", "Uint32", "Float32", "Float64"]
# JavaScript expressions. Playwright saves and loads each of these without loss.
VALUES = [
    *["null", "undefined", "true", "false", "0", "-1.5", "1e300", "NaN", "Infinity", "-Infinity", "-(2n ** 70n)"],
    *["''", "'é☃😀\\0\\n'", "[]", "{}", "['a', 1]", "{v: 'null', ref: 1, o: [], id: 1}", "{a: {b: [null, {}]}}"],
    *["[undefined, null, -0]", "{ref: undefined, d: ['o', 'a']}", "new Date(1e12)", "new Date(-8e15)", "/a\\/+/giu"],
    *["new TypeError('wrong')", "new Map()", "new Set([1, '1', [2n]])", "new Map([[{a: 1}, new Set([[]])], [[1], 2]])"],
    *[f"new {name}Array([1, -2, 300])" for name in TYPED_ARRAYS],
    *["new BigInt64Array([-1n])", "new BigUint64Array([1n])", "new Uint16Array([1, 2, 3, 4]).subarray(1, 3)"],
    *["new ArrayBuffer(0)", "Uint8Array.from({length: 20000}, (_, index) => index).buffer"],
    "(shared => [new Date(0), new Set([shared]), new Map([[shared, shared]]), shared])({})",
    "(map => map.set('self', map).set('list', [map]))(new Map())",
]
# Playwright changes these, or fails on them.
VALUES_BEYOND_PLAYWRIGHT = [
    "-0",
    "new Date(NaN)",
    "(shared => [shared, shared])({})",
    "(object => Object.assign(object, {self: object}))({})",
    """JSON.parse('{"__proto__": {"a": 1}, "constructor": 2, "toJSON": 3, "then": 4}')""",
    """[1n, JSON.parse('{"__proto__": {"a": 1}, "constructor": 2, "toJSON": 3, "then": 4}')]""",
    "{'\\ud800': 'a\\udc00'}",
    "new Map([['\\ud800', 'a\\udc00']])",
    "Array.from({length: 400}).reduce(inner => [inner], 1)",
]
HMAC_KEY = "await crypto.subtle.generateKey({name: 'HMAC', hash: 'SHA-256'}, true, ['sign'])"
LOCKED_KEY = HMAC_KEY.replace("true", "false")
PACKED_VALUES = [
    "new Blob([new Uint8Array([0, 255])], {type: 'a/b'})",
    "new Map([['file', new File(['é'], 'a.txt', {type: 'text/plain', lastModified: 7})]])",
    "(blob => [blob, new Set([blob]), (shared => [shared, shared])({})])(new Blob(['a']))",
    HMAC_KEY,
    "await crypto.subtle.generateKey({name: 'ECDSA', namedCurve: 'P-256'}, true, ['sign', 'verify'])",
    """await crypto.subtle.generateKey(
      {name: 'RSA-PSS', hash: 'SHA-256', modulusLength: 1024, publicExponent: new Uint8Array([1, 0, 1])},
      true, ['sign', 'verify'])""",
]

RESULT_OF = """const resultOf = request => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});"""
SCHEMA = f"""async () => {{
  {RESULT_OF}
  localStorage.setItem("token", "é");
  (await resultOf(indexedDB.open("empty", 3))).close();
  const request = indexedDB.open("schema", 7);
  request.onupgradeneeded = () => {{
    const create = (name, options) => request.result.createObjectStore(name, options);
    const keys = create("keys");
    for (const key of [0, Infinity, "", new Date(5), new Uint8Array([1]), [1, ["a"]], [new Date(5)]]) keys.add(1, key);
    const users = create("users", {{keyPath: "profile.id", autoIncrement: true}});
    users.createIndex("email", "email", {{unique: true}});
    users.createIndex("tags", "tags", {{multiEntry: true}});
    users.createIndex("both", ["email", "joined"]);
    users.add({{email: "a", tags: ["x", "y"], joined: new Date(1)}});
    users.add({{email: "b", tags: []}});
    create("pairs", {{keyPath: ["a", "b"]}}).add({{a: 1, b: "2"}});
    create("itself", {{keyPath: ""}}).add("a");
    create("counted", {{autoIncrement: true}}).add("a");
    create("unused");
  }};
  (await resultOf(request)).close();
}}"""
# Describes storage as the site sees it, with no code in common with the functions under test.
DESCRIBE = f"""async () => {{
  {RESULT_OF}
  const describe = async (value, seen = []) => {{
    if (typeof value === "string") return JSON.stringify(value);
    if (Object(value) !== value) return `${{typeof value}} ${{Object.is(value, -0) ? "-0" : value}}`;
    if (seen.includes(value)) return `object ${{seen.indexOf(value)}} again`;
    seen.push(value);
    let parts = Object.entries(value).flat();
    if (value instanceof Map || value instanceof Set) parts = [...value.entries()].flat();
    if (value instanceof Date) parts = [value.getTime()];
    if (value instanceof RegExp || value instanceof Error) parts = [String(value), value.stack];
    if (value instanceof ArrayBuffer) parts = [new Uint8Array(value).join()];
    if (value instanceof Blob) parts = [value.type, value.name, value.lastModified, await value.arrayBuffer()];
    if (value instanceof CryptoKey) parts = [value.algorithm, await crypto.subtle.exportKey("jwk", value)];
    const described = [];
    for (const part of parts) described.push(await describe(part, seen));
    return `${{Object.getPrototypeOf(value).constructor.name}}(${{described.join(", ")}})`;
  }};
  const lines = Object.keys(localStorage).sort().map(name => JSON.stringify([name, localStorage.getItem(name)]));
  for (const {{name, version}} of await indexedDB.databases()) {{
    lines.push(`database ${{name}} ${{version}}`);
    const database = await resultOf(indexedDB.open(name));
    for (const storeName of database.objectStoreNames) {{
      const store = database.transaction(storeName).objectStore(storeName);
      const indexes = [...store.indexNames].map(indexName => store.index(indexName))
        .map(index => [index.name, index.keyPath, index.unique, index.multiEntry]);
      lines.push(JSON.stringify([storeName, store.keyPath, store.autoIncrement, indexes]));
      const [keys, values] = await Promise.all([resultOf(store.getAllKeys()), resultOf(store.getAll())]);
      for (const [index, key] of keys.entries())
        lines.push(`${{await describe(key)}}: ${{await describe(values[index])}}`);
    }}
    database.close();
  }}
  return lines;
}}"""


@pytest.fixture
async def new_page(playwright_browser, site):
    """Return a function that opens an empty document of `site` in a new context."""
    async with contextlib.AsyncExitStack() as stack:

        async def new_page(**options):
            context = await stack.enter_async_context(await playwright_browser.new_context(**options))
            page = await context.new_page()
            await page.goto(site.add("/", ""))
            return page

        yield new_page


async def call(page, function, *arguments):
    """Call a function as a job does: over CDP, in an isolated world."""
    session = await page.context.new_cdp_session(page)
    frame = (await session.send("Page.getFrameTree"))["frameTree"]["frame"]
    world = await session.send("Page.createIsolatedWorld", {"frameId": frame["id"]})
    parameters = {"functionDeclaration": function, "arguments": [{"value": argument} for argument in arguments]}
    reply = await session.send(
        "Runtime.callFunctionOn", {**parameters, **world, "awaitPromise": True, "returnByValue": True}
    )
    if "exceptionDetails" in reply:
        raise RuntimeError(reply["exceptionDetails"]["exception"]["description"])
    return reply["result"].get("value")


async def write(page, origin):
    return await call(page, WRITE_STORAGE, json.dumps(origin))


async def read(page):
    return json.loads(await call(page, READ_STORAGE))


async def put(page, values):
    """Store each expression's value under its position in the list, and keep the database open as a site would."""
    await page.evaluate(f"""async () => {{
      {RESULT_OF}
      const values = [{", ".join(values)}], request = indexedDB.open("values");
      request.onupgradeneeded = () => {{
        const store = request.result.createObjectStore("values");
        values.forEach((value, index) => store.add(value, index));
      }};
      window.database = await resultOf(request);
    }}""")


async def filled(page, values):
    await page.evaluate(SCHEMA)
    await put(page, values)
    return page


def origin_with(*records):
    store = {"name": "values", "autoIncrement": False, "records": list(records), "indexes": []}
    return {"indexedDB": [{"name": "values", "version": 1, "stores": [store]}]}


def state_of(site, storage):
    origin = {"origin": site.url(""), "localStorage": storage["localStorage"], "indexedDB": storage["indexedDB"]}
    return {"cookies": [], "origins": [origin]}


async def test_what_playwright_saves_is_restored(new_page):
    source, target = await filled(await new_page(), VALUES), await new_page()
    (origin,) = (await source.context.storage_state(indexed_db=True))["origins"]
    assert await write(target, origin) == []
    assert await target.evaluate(DESCRIBE) == await source.evaluate(DESCRIBE)


@needs_newer_encoding
async def test_what_is_read_equals_what_playwright_saves_and_playwright_loads_it(new_page, site):
    source = await filled(await new_page(), VALUES)
    state = state_of(site, await read(source))
    assert state == await source.context.storage_state(indexed_db=True)
    target = await new_page(storage_state=state)
    assert await target.evaluate(DESCRIBE) == await source.evaluate(DESCRIBE)


async def test_every_kind_of_value_survives_a_round_trip_and_an_import(new_page, site):
    values = VALUES + VALUES_BEYOND_PLAYWRIGHT + PACKED_VALUES
    source, target = await filled(await new_page(), values), await new_page()
    before, storage = await source.evaluate(DESCRIBE), await read(source)
    assert (len(storage["indexedDB"][-1]["stores"][0]["records"]), storage["lost"]) == (len(values), [])
    (origin,) = parse_session(json.dumps(state_of(site, storage)).encode()).state["origins"]
    assert await write(target, origin) == []
    assert await target.evaluate(DESCRIBE) == await source.evaluate(DESCRIBE) == before
    assert await read(target) == storage


async def test_the_older_encoding_is_restored(new_page):
    shared = {"o": [{"k": "self", "v": {"ref": 9}}, {"k": "absent"}], "id": 9}
    entries = {"m": [{"k": {"ref": 9}, "v": {"s": [{"bi": "1"}, {"ref": 5}], "id": 2}}], "id": 7}
    record = {"keyEncoded": {"a": [{"d": "1970-01-01T00:00:00.005Z"}], "id": 1}}
    page = await new_page()
    await write(page, origin_with(record | {"valueEncoded": {"a": [shared, entries], "id": 5}}))
    (restored,) = (await read(page))["indexedDB"][0]["stores"][0]["records"]
    assert restored == {
        "keyEncoded": ["a", {"d": "1970-01-01T00:00:00.005Z"}],
        "valueEncoded": [
            "a",
            ["o", "self", {"ref": 2}, "absent", {"v": "undefined"}],
            ["m", {"ref": 2}, ["s", {"bi": "1"}, {"ref": 1}]],
        ],
    }


async def test_values_that_version_0_1_0_packed_are_restored(new_page):
    jwk = {"alg": "HS256", "ext": True, "k": "AQIDBA", "key_ops": ["sign"], "kty": "oct"}
    algorithm = {"name": "HMAC", "hash": {"name": "SHA-256"}, "length": 32}
    key = {"loadline:packed": "CryptoKey", "algorithm": algorithm, "usages": ["sign"], "jwk": jwk}
    content = ["type", "a/b", "size", 1, "bytes", {"ab": {"b": "YQ=="}}]
    blob = ["o", "loadline:packed", "Blob", "name", {"v": "undefined"}, "lastModified", {"v": "undefined"}, *content]
    file = ["o", "loadline:packed", "File", "name", "a.txt", "lastModified", 7, *content]
    restored, expected = await new_page(), await new_page()
    origin = origin_with(
        {"key": 0, "value": {"keys": [key]}},
        {"key": 1, "valueEncoded": ["a", blob, {"ref": 2}]},
        {"key": 2, "valueEncoded": file},
        {"key": 3, "value": [key | {"jwk": {}}]},
    )
    assert await write(restored, origin) == ["CryptoKey"]
    values = [
        f"{{keys: [await crypto.subtle.importKey('jwk', {json.dumps(jwk)}, {json.dumps(algorithm)}, true, ['sign'])]}}",
        "(blob => [blob, blob])(new Blob(['a'], {type: 'a/b'}))",
        "new File(['a'], 'a.txt', {type: 'a/b', lastModified: 7})",
    ]
    await put(expected, values)
    assert await restored.evaluate(DESCRIBE) == await expected.evaluate(DESCRIBE)


@needs_newer_encoding
async def test_playwright_loads_a_packed_file_whose_name_is_its_key(new_page, site):
    source = await new_page()
    await source.evaluate(f"""async () => {{
      {RESULT_OF}
      const request = indexedDB.open("files"), file = new File(["a"], "a.txt");
      request.onupgradeneeded = () => request.result.createObjectStore("files", {{keyPath: "name"}}).add(file);
      await resultOf(request);
    }}""")
    target = await new_page(storage_state=state_of(site, await read(source)))
    assert (await target.evaluate(DESCRIBE))[-1].startswith('"a.txt": Object("loadline:packed", "File", ')


async def test_a_record_that_cannot_be_exported_is_left_out_and_stays_in_the_database(new_page):
    page = await new_page()
    others = ["new DOMPoint()", "[new DataView(new ArrayBuffer(1))]", "new DOMException()", "new String('a')"]
    await put(page, ["1", LOCKED_KEY, f"new Map([[1, {{key: {LOCKED_KEY}}}]])", *others])
    lost = ["CryptoKey", "DOMException", "DOMPoint", "DataView", "String"]
    assert await read(page) == {"localStorage": [], **origin_with({"key": 0, "value": 1}), "lost": lost}
    count = (
        f"""() => {{ {RESULT_OF} return resultOf(database.transaction("values").objectStore("values").count()); }}"""
    )
    assert await page.evaluate(count) == 7


async def test_a_database_that_another_page_holds_open_is_read_and_no_connection_stays_open(new_page):
    holder = await new_page()
    await write(holder, origin_with({"key": 0, "value": 1}))
    await put(holder, [])
    reader = await holder.context.new_page()
    await reader.goto(holder.url)
    assert (await read(reader))["indexedDB"] == origin_with({"key": 0, "value": 1})["indexedDB"]
    upgrade = """() => new Promise(resolve => {
      database.close();
      const request = indexedDB.open("values", 2);
      request.onsuccess = request.onblocked = event => resolve(event.type);
    })"""
    assert await holder.evaluate(upgrade) == "success"


async def test_a_database_that_is_deleted_after_it_was_listed_is_not_created_again(new_page):
    page = await new_page()
    await page.evaluate("() => { indexedDB.databases = async () => [{name: 'deleted', version: 1}]; }")
    assert json.loads(await page.evaluate(READ_STORAGE))["indexedDB"] == []
    assert await call(page, "() => indexedDB.databases()") == []


async def test_local_and_session_storage_keep_any_name_and_are_sorted(new_page):
    names = ["", "__proto__", "getItem", "key", "length", "é", "\ud800"]
    local, session = ([{"name": name, "value": name + suffix} for name in names] for suffix in ("local", " \udc00"))
    page = await new_page()
    await write(page, {"localStorage": local[::-1], "sessionStorage": session[::-1]})
    assert await read(page) == {"localStorage": local, "indexedDB": [], "lost": []}
    assert await call(page, READ_SESSION_STORAGE) == session


async def test_a_record_that_the_browser_refuses_fails_the_write(new_page):
    with pytest.raises(RuntimeError, match="Key already exists"):
        await write(await new_page(), origin_with({"key": 0, "value": 1}, {"key": 0, "value": 2}))

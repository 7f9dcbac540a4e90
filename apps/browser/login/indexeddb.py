"""Saves and restores the IndexedDB values that Playwright would save as `{}`.

They are packed into plain objects, in place, before Playwright reads them, and unpacked after it has loaded them.
"""

import json
from collections.abc import Mapping
from typing import Any

from playwright.async_api import Page

_TAG = "loadline:packed"
# Values are converted between two transactions, since a transaction ends as soon as anything else is awaited.
_REWRITE = """async convert => {
  const ask = request => new Promise((done, fail) =>
    { request.onsuccess = () => done(request.result); request.onerror = fail; });
  const report = {changed: false, lost: []};
  for (const {name} of await indexedDB.databases()) {
    const database = await ask(indexedDB.open(name));
    for (const storeName of database.objectStoreNames) {
      const store = database.transaction(storeName).objectStore(storeName);
      const [keys, values] = await Promise.all([ask(store.getAllKeys()), ask(store.getAll())]);
      for (const [at, key] of keys.entries()) {
        const seen = new Map();
        let changed = false, lost;
        const walk = async value => {
          if (typeof value !== "object" || value === null) return value;
          if (seen.has(value)) return seen.get(value);
          const other = await convert(value).catch(() => { lost = value.constructor.name; });
          seen.set(value, other ?? value);
          if (other) return changed = true, other;
          if (value instanceof Map || value instanceof Set) {
            const entries = [...value.entries()];
            value.clear();
            for (const [key, item] of entries)
              value instanceof Map ? value.set(await walk(key), await walk(item)) : value.add(await walk(item));
          } else if (!ArrayBuffer.isView(value))
            for (const key of Object.keys(value)) value[key] = await walk(value[key]);
          return value;
        };
        const value = await walk(values[at]);
        if (!changed && !lost) continue;
        const writing = database.transaction(storeName, "readwrite"), written = writing.objectStore(storeName);
        if (lost) written.delete(key), report.lost.push(lost);
        else written.put(value, store.keyPath === null ? key : undefined);
        await new Promise((done, fail) => { writing.oncomplete = done; writing.onabort = fail; });
        report.changed = true;
      }
    }
    database.close();
  }
  return report;
}"""
_PACK = f"""() => ({_REWRITE})(async value => {{
  const kind = Object.prototype.toString.call(value).slice(8, -1);
  if (value instanceof Blob) {{
    const {{name, type, size, lastModified}} = value;
    return {{"{_TAG}": kind, name, type, size, lastModified, bytes: await value.arrayBuffer()}};
  }}
  if (kind === "CryptoKey") {{
    const {{algorithm, usages}} = value;
    return {{"{_TAG}": kind, algorithm, usages, jwk: await crypto.subtle.exportKey("jwk", value)}};
  }}
  const carried = /^(Object|Map|Set|Date|RegExp|Error|ArrayBuffer|(?!Float16)\\w*Array)$/;
  if (!carried.test(kind)) throw new TypeError(kind);
}})"""
_UNPACK = f"""() => ({_REWRITE})(async packed => {{
  switch (packed["{_TAG}"]) {{
    case "Blob": return new Blob([packed.bytes], packed);
    case "File": return new File([packed.bytes], packed.name, packed);
    case "CryptoKey": return crypto.subtle.importKey("jwk", packed.jwk, packed.algorithm, true, packed.usages);
  }}
}})"""


def may_need_packing(origin: Mapping[str, Any]) -> bool:
    """Return true if the origin has a value that is not plain JSON, which Playwright stores as `valueEncoded`."""
    stores = (store for database in origin.get("indexedDB", []) for store in database["stores"])
    return any("valueEncoded" in record for store in stores for record in store["records"])


def is_packed(origin: Mapping[str, Any]) -> bool:
    return f'"{_TAG}"' in json.dumps(origin.get("indexedDB"))


async def pack(page: Page) -> tuple[bool, list[str]]:
    """Pack the page's values. Return whether any changed, and the types for which records had to be deleted.

    A site can recover from a missing record, but not from one whose `CryptoKey` has become `{}`.
    """
    result = await page.evaluate(_PACK)
    return result["changed"], result["lost"]


async def unpack(page: Page) -> None:
    await page.evaluate(_UNPACK)

"""JavaScript functions that write and read one origin's storage, in the format of Playwright's storage state.

Call them in an empty document of the origin. Storage is passed as JSON text, since CDP limits how deeply an object that
is passed by value may be nested.

An IndexedDB record has `key` and `value` where those are plain JSON, and otherwise `keyEncoded` and `valueEncoded`:

    undefined, null, NaN, Infinity, -Infinity, -0    {"v": "NaN"}
    BigInt                                           {"bi": "1"}
    Date                                             {"d": ISO 8601 text, or null if the date is invalid}
    RegExp                                           {"r": {"p": pattern, "f": flags}}
    Error                                            {"e": {"n": name, "m": message, "s": stack}}
    ArrayBuffer                                      {"ab": {"b": base64}}
    typed array                                      {"ta": {"b": base64, "k": "ui8"}}
    Array, Set                                       ["a" or "s", item, ...]
    Object, Map                                      ["o" or "m", key, value, ...]
    a container that appeared before                 {"ref": its number in order of appearance, from 1}

Before version 1.66, Playwright wrote containers as `{"a": [item, ...], "id": 1}` and `{"o": [{"k": key, "v": value},
...], "id": 1}`, and a `ref` named an `id`. Both encodings are accepted, and the newer one is produced.

Playwright has no encoding for a Blob, a File or a CryptoKey. Each is saved as an object whose "loadline:packed"
property names its type.
"""

_COMMON = """
  const PACKED = "loadline:packed";
  const TYPED_ARRAYS = {
    i8: Int8Array, ui8: Uint8Array, ui8c: Uint8ClampedArray, i16: Int16Array, ui16: Uint16Array, i32: Int32Array,
    ui32: Uint32Array, f32: Float32Array, f64: Float64Array, bi64: BigInt64Array, bui64: BigUint64Array,
  };
  const isObject = value => typeof value === "object" && value !== null;
  const resultOf = request => new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

  // A site can recover from a missing record, but not from one whose CryptoKey has become {}. So a record is left
  // out whole if any part of it cannot be converted.
  class UnconvertibleType extends Error {}
  const lost = new Set();
  const convertRecords = async (records, convert) => {
    const converted = [];
    for (const record of records) {
      try {
        converted.push(await convert(record));
      } catch (error) {
        if (!(error instanceof UnconvertibleType)) throw error;
        lost.add(error.message);
      }
    }
    return converted;
  };
"""

_UNPACK = """
  const unpack = async object => {
    const type = object[PACKED];
    try {
      if (type === "Blob") return new Blob([object.bytes], object);
      if (type === "File") return new File([object.bytes], object.name, object);
      if (type !== "CryptoKey") return object;
      return await crypto.subtle.importKey("jwk", object.jwk, object.algorithm, true, object.usages);
    } catch {
      throw new UnconvertibleType(type);
    }
  };
  const unpackJson = async value => {
    if (!isObject(value)) return value;
    for (const name of Object.keys(value)) if (isObject(value[name])) value[name] = await unpackJson(value[name]);
    return unpack(value);
  };
"""

_DECODE = """
  const fromBase64 = text => {
    const binary = atob(text), bytes = new Uint8Array(binary.length);
    for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
    return bytes.buffer;
  };
  const CONSTANTS = {__proto__: null, null: null, NaN: NaN, Infinity: Infinity, "-Infinity": -Infinity, "-0": -0};
  const DECODERS = {
    v: name => CONSTANTS[name],
    bi: digits => BigInt(digits),
    d: text => new Date(text ?? NaN),
    r: ({p, f}) => new RegExp(p, f),
    e: ({n, m, s}) => Object.assign(new Error(m), {name: n, stack: s}),
    ab: ({b}) => fromBase64(b),
    ta: ({b, k}) => new TYPED_ARRAYS[k](fromBase64(b)),
  };
  const CONTAINERS = {a: Array, s: Set, o: Object, m: Map};

  const decode = async (encoded, containers) => {
    if (!isObject(encoded)) return encoded;
    if (Array.isArray(encoded)) return decodeContainer(encoded[0], encoded.slice(1), containers.size + 1, containers);
    if ("ref" in encoded) return containers.get(encoded.ref);
    const tag = Object.keys(encoded).find(name => Object.hasOwn(DECODERS, name) || Object.hasOwn(CONTAINERS, name));
    if (tag in DECODERS) return DECODERS[tag](encoded[tag]);
    const items = tag === "o" || tag === "m" ? encoded[tag].flatMap(({k, v}) => [k, v]) : encoded[tag];
    return decodeContainer(tag, items, encoded.id, containers);
  };
  const decodeContainer = async (tag, items, id, containers) => {
    // Without a prototype, an object takes "__proto__" as an ordinary property. IndexedDB stores no prototypes.
    const container = tag === "o" ? Object.create(null) : new CONTAINERS[tag]();
    containers.set(id, container);
    for (let index = 0; index < items.length; index++) {
      const item = await decode(items[index], containers);
      if (tag === "a") container.push(item);
      else if (tag === "s") container.add(item);
      else if (tag === "m") container.set(item, await decode(items[++index], containers));
      else container[item] = await decode(items[++index], containers);
    }
    containers.set(id, await unpack(container));
    return containers.get(id);
  };
  const decodeField = (record, name) =>
    name in record ? unpackJson(record[name]) : decode(record[name + "Encoded"], new Map());
"""

_WRITE_DATABASE = """
  const keyPathOf = ({keyPath, keyPathArray}) => keyPathArray ?? keyPath;
  const createStore = (database, saved) => {
    const options = {keyPath: keyPathOf(saved), autoIncrement: saved.autoIncrement};
    const store = database.createObjectStore(saved.name, options);
    for (const index of saved.indexes)
      store.createIndex(index.name, keyPathOf(index), {unique: index.unique, multiEntry: index.multiEntry});
  };
  const fillStore = async (database, saved) => {
    // Records are decoded first, since a transaction commits as soon as anything else is awaited.
    const records = await convertRecords(saved.records, async record =>
      ({key: await decodeField(record, "key"), value: await decodeField(record, "value")}));
    const transaction = database.transaction(saved.name, "readwrite"), store = transaction.objectStore(saved.name);
    for (const {key, value} of records) store.add(value, key);
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
  };
  const writeDatabase = async ({name, version, stores}) => {
    const request = indexedDB.open(name, version);
    request.onupgradeneeded = () => stores.forEach(store => createStore(request.result, store));
    const database = await resultOf(request);
    try {
      for (const store of stores) await fillStore(database, store);
    } finally {
      database.close();
    }
  };
"""

_PACK = """
  const pack = async (value, type) => {
    try {
      if (value instanceof Blob) {
        // A key path may name any of these properties, and Playwright loads the object without unpacking it.
        const {name, size, lastModified} = value;
        return {[PACKED]: type, name, type: value.type, size, lastModified, bytes: await value.arrayBuffer()};
      }
      if (type === "CryptoKey") {
        const {algorithm, usages} = value;
        return {[PACKED]: type, algorithm, usages, jwk: await crypto.subtle.exportKey("jwk", value)};
      }
    } catch {
      // The key is not extractable, or the Blob's data is gone.
    }
    throw new UnconvertibleType(type);
  };
"""

_ENCODE = """
  const toBase64 = bytes => {
    let binary = "";
    // In chunks, since the number of arguments in a call is limited.
    for (let start = 0; start < bytes.length; start += 8192)
      binary += String.fromCharCode.apply(null, bytes.subarray(start, start + 8192));
    return btoa(binary);
  };
  const isJsonPrimitive = value => value === null || typeof value === "string" || typeof value === "boolean"
    || (Number.isFinite(value) && !Object.is(value, -0));
  const isJson = (value, seen) => {
    if (!isObject(value)) return isJsonPrimitive(value);
    if (seen.has(value)) return false;
    seen.add(value);
    if (!Array.isArray(value) && Object.getPrototypeOf(value) !== Object.prototype) return false;
    return (Array.isArray(value) ? [...value] : Object.values(value)).every(item => isJson(item, seen));
  };

  const encode = async (value, ids) => {
    if (typeof value === "bigint") return {bi: String(value)};
    if (Object.is(value, -0)) return {v: "-0"};
    if (!isObject(value)) return value !== null && isJsonPrimitive(value) ? value : {v: String(value)};
    if (ids.has(value)) return {ref: ids.get(value)};
    const type = Object.prototype.toString.call(value).slice(8, -1);
    switch (type) {
      case "Date": return {d: value.toJSON()};
      case "RegExp": return {r: {p: value.source, f: value.flags}};
      case "Error": return {e: {n: value.name, m: value.message, s: value.stack}};
      case "ArrayBuffer": return {ab: {b: toBase64(new Uint8Array(value))}};
      case "Array": return encodeContainer("a", value, value, ids);
      case "Set": return encodeContainer("s", value, value, ids);
      case "Object": return encodeContainer("o", value, Object.entries(value).flat(), ids);
      case "Map": return encodeContainer("m", value, [...value].flat(), ids);
    }
    const k = Object.keys(TYPED_ARRAYS).find(name => value instanceof TYPED_ARRAYS[name]);
    if (k) return {ta: {b: toBase64(new Uint8Array(value.buffer, value.byteOffset, value.byteLength)), k}};
    return encodeContainer("o", value, Object.entries(await pack(value, type)).flat(), ids);
  };
  const encodeContainer = async (tag, container, items, ids) => {
    ids.set(container, ids.size + 1);
    const encoded = [tag];
    for (const item of items) encoded.push(await encode(item, ids));
    return encoded;
  };
  const encodeField = async (name, value) =>
    isJson(value, new Set()) ? {[name]: value} : {[name + "Encoded"]: await encode(value, new Map())};
"""

_READ_DATABASE = """
  const describeKeyPath = ({keyPath}) =>
    Array.isArray(keyPath) ? {keyPathArray: keyPath} : keyPath === null ? {} : {keyPath};
  const readStore = async store => {
    const indexes = [...store.indexNames].map(name => store.index(name)).map(index =>
      ({name: index.name, ...describeKeyPath(index), multiEntry: index.multiEntry, unique: index.unique}));
    const [keys, values] = await Promise.all([resultOf(store.getAllKeys()), resultOf(store.getAll())]);
    const records = await convertRecords(keys.entries(), async ([position, key]) => ({
      ...(store.keyPath === null ? await encodeField("key", key) : {}),
      ...await encodeField("value", values[position]),
    }));
    return {name: store.name, records, indexes, autoIncrement: store.autoIncrement, ...describeKeyPath(store)};
  };
  const readDatabase = async ({name}) => {
    // Without a version, opening does not wait for other connections to close.
    const request = indexedDB.open(name);
    // An upgrade means that a page has deleted the database since it was listed. It must not be created again.
    let deleted = false;
    request.onupgradeneeded = () => {
      deleted = true;
      request.transaction.abort();
    };
    const database = await resultOf(request).catch(error => { if (!deleted) throw error; });
    if (deleted) return null;
    try {
      // One transaction, so that the stores are consistent with each other.
      const names = [...database.objectStoreNames], transaction = names.length ? database.transaction(names) : null;
      const stores = await Promise.all(names.map(storeName => readStore(transaction.objectStore(storeName))));
      return {name, version: database.version, stores};
    } finally {
      database.close();
    }
  };
"""

_READ_ITEMS = """
  const readItems = storage => Array.from({length: storage.length}, (_, index) => storage.key(index)).sort()
    .map(name => ({name, value: storage.getItem(name)}));
"""

# Takes the JSON text of one entry of `origins`, and writes it into empty storage. Returns the names of the packed types
# that could not be restored, for which records were left out.
WRITE_STORAGE = f"""async originJson => {{
  {_COMMON}{_UNPACK}{_DECODE}{_WRITE_DATABASE}
  const origin = JSON.parse(originJson);
  for (const {{name, value}} of origin.localStorage ?? []) localStorage.setItem(name, value);
  for (const {{name, value}} of origin.sessionStorage ?? []) sessionStorage.setItem(name, value);
  await Promise.all((origin.indexedDB ?? []).map(writeDatabase));
  return [...lost].sort();
}}"""

# Returns the JSON text of `{localStorage, indexedDB, lost}`. `lost` names the types for which records were left out.
READ_STORAGE = f"""async () => {{
  {_COMMON}{_PACK}{_ENCODE}{_READ_DATABASE}{_READ_ITEMS}
  const databases = (await Promise.all((await indexedDB.databases()).map(readDatabase))).filter(Boolean);
  return JSON.stringify({{localStorage: readItems(localStorage), indexedDB: databases, lost: [...lost].sort()}});
}}"""

# Returns a list of `{name, value}`, sorted by name.
READ_SESSION_STORAGE = f"""() => {{
  {_READ_ITEMS}
  return readItems(sessionStorage);
}}"""

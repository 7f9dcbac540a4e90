// Loaded into Playwright's driver, to make its pipes to the worker cheap.

// Each write wakes the worker, which costs it more than a message does. So one tick's writes are batched, and
// events that are not urgent wait briefly for the next batch. The order never changes.
const CAN_WAIT = /^\{"guid":"[^"]*","method":"(__(create|adopt|dispose)__|request|response|requestFinished)"/;
const WAIT_MS = 25;
// The browser's own session, which is the first to get a target's events, listens only for crashes.
const TARGET_EVENT = /^\{"guid":"([^"]*)","method":"event","params":\{"method":"Target\.target(Created|InfoChanged|Destroyed)"/;
const write = process.stdout.write.bind(process.stdout);
let outgoing = [];
let length, soon, later, ownSession;

function flush() {
  clearImmediate(soon), clearTimeout(later);
  write(Buffer.concat(outgoing));
  outgoing = [], soon = later = undefined;
}

// A message comes in two writes: its length, and then its bytes.
process.stdout.write = data => {
  if (!length) return length = data, true;
  const parts = [length, data], start = data.latin1Slice(0, Math.min(data.length, 140));
  const session = TARGET_EVENT.exec(start)?.[1];
  length = undefined;
  if (session && session === (ownSession ??= session)) return true;
  outgoing.push(...parts);
  if (CAN_WAIT.test(start)) later ??= setTimeout(flush, WAIT_MS);
  else soon ??= setImmediate(flush);
  return true;
};

// The driver copies a partial message again for each 64 KB that arrives.
// A large submitted document would hold up every job of the group for seconds, so a message's chunks wait here.
const emit = process.stdin.emit.bind(process.stdin);
let chunks = [];
let held = 0;
let needed = 4;

process.stdin.emit = (event, chunk, ...rest) => {
  if (event !== "data") return emit(event, chunk, ...rest);
  chunks.push(chunk);
  held += chunk.length;
  if (held < needed) return true;
  const data = Buffer.concat(chunks);
  // A message is its length in four bytes, and then that many bytes.
  const sizeAt = at => (held - at < 4 ? 4 : 4 + data.readUInt32LE(at));
  let whole = 0;
  while (whole + sizeAt(whole) <= held) whole += sizeAt(whole);
  needed = sizeAt(whole);
  chunks = [data.subarray(whole)];
  held -= whole;
  return whole === 0 || emit("data", data.subarray(0, whole));
};

// Loaded into Playwright's driver, to collect the garbage of a large message. An idle V8 would keep it.
// It uses nothing of Playwright's.
const v8 = require("v8");

const INTERVAL_MS = 2000;
const GROWTH_BYTES = 32 * 2 ** 20;

// Long strings are in V8's large object spaces, and Buffers are outside its heap. Small jobs fill neither.
function largeBytes() {
  const spaces = v8.getHeapSpaceStatistics().filter(space => space.space_name.endsWith("large_object_space"));
  return spaces.reduce((sum, space) => sum + space.space_used_size, v8.getHeapStatistics().external_memory);
}

let least = Infinity;
setInterval(() => {
  const bytes = largeBytes();
  least = Math.min(least, bytes);
  if (bytes > least + GROWTH_BYTES) gc();
}, INTERVAL_MS).unref();

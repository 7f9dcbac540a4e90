// Patches Playwright's driver where its API has no option. Only this file uses the driver's private names.
const path = require("path");

const library = path.join(path.dirname(process.argv[1]), "lib");
require(path.join(library, "bootstrap"));
const {Browser} = require(path.join(library, "coreBundle")).server;

const IGNORED_ID = -9999;  // Playwright ignores responses with this id
const LOGS = new Set(["Runtime.consoleAPICalled", "Runtime.exceptionThrown", "Log.entryAdded"]);
const LOG_CHARACTERS = 20000;
const SNAPSHOT_MS = 1000;
const POLLS_MS = [20, 50, ...Array(100).fill(100), 250];

function wrap(owner, name, wrapper) {
  const original = owner[name];
  if (!original) throw new Error(`Playwright's driver has no ${name}`);
  owner[name] = function (...values) { return wrapper.call(this, original.bind(this), ...values); };
}

// The driver keeps the last 200 messages and errors of each page whole. A slice would keep its string alive too.
function shorten(holder) {
  for (const [key, value] of Object.entries(holder)) {
    if (value && typeof value === "object") shorten(value);
    else if (value?.length > LOG_CHARACTERS) holder[key] = Buffer.from(value.slice(0, LOG_CHARACTERS)).toString();
  }
}

function onLog({params}) {
  shorten(params);
  const calls = params.stackTrace?.callFrames;
  if (calls?.[0]?.functionName === "quietConsole") calls.shift();
}

// Playwright runs no init script in a worker, and lets a shared worker go without the context's profile.
function onAttached(browser, {params: {targetInfo, sessionId}}) {
  if (!targetInfo.type.endsWith("worker")) return;
  if (targetInfo.type === "shared_worker") targetInfo.type = "service_worker";
  const context = browser._contexts.get(targetInfo.browserContextId), agent = context?._options.userAgent;
  const expression = [
    context?.initScripts.find(script => script.source.includes("function quietConsole"))?.source,
    // In a shared or a service worker, Chromium applies it to requests only.
    agent && `Object.defineProperty(WorkerNavigator.prototype, "userAgent", {get: () => ${JSON.stringify(agent)}})`,
  ].filter(Boolean).join(";");
  browser._connection._transport.send({id: IGNORED_ID, sessionId, method: "Runtime.evaluate", params: {expression}});
}

function listen(browser) {
  wrap(browser._connection._transport, "onmessage", (deliver, message) => {
    if (LOGS.has(message.method)) onLog(message);
    else if (message.method === "Target.attachedToTarget") onAttached(browser, message);
    return deliver(message);
  });
}

// Playwright's backoff soon polls for an element only twice a second.
function pollPromptly(page) {
  const frames = Object.getPrototypeOf(page.mainFrame());
  if (frames.isPrompt) return;
  frames.isPrompt = true;
  wrap(frames, "retryWithProgressAndBackoff", function (_, progress, action) {
    return this.retryWithProgressAndTimeouts(progress, POLLS_MS, action);
  });
}

function containTrace(tracing) {
  // All traces would share one folder, which could be neither measured for one job nor emptied after it.
  wrap(tracing, "start", (start, progress, options) => {
    if (options.name?.startsWith("job-trace-"))
      tracing._precreatedTracesDir = path.join(process.env.TMPDIR, options.name);
    return start(progress, options);
  });
  // Each action waits for a snapshot of every frame, which a frame in an endless loop never returns.
  const pending = new WeakSet();
  wrap(tracing._snapshotter, "_captureFrameSnapshot", (capture, frame, ...rest) => {
    if (pending.has(frame)) return undefined;
    pending.add(frame);
    const snapshot = capture(frame, ...rest).finally(() => pending.delete(frame));
    return Promise.race([snapshot, new Promise(done => setTimeout(done, SNAPSHOT_MS))]);
  });
}

const patched = new WeakSet();
wrap(Browser.prototype, "newContext", async function (open, ...values) {
  if (!patched.has(this)) patched.add(this), listen(this);
  const context = await open(...values);
  context.once("page", pollPromptly);
  containTrace(context.tracing);
  return context;
});

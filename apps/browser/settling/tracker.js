// Runs before the page's own scripts, in every document and worker, and records the work that they schedule. CDP has no
// way to list timers.
//
// The page must not notice it or break it. So each wrapper is a Proxy that passes for the native function, nothing is
// added to the global object, and after this first run no global or prototype is read, since the page may replace them.
// It answers through events on `performance`, which all JavaScript worlds share and `document.open()` does not clear.
(queryEvent, answerEvent, shortTimerMs, fastTimerMs) => {
  "use strict";
  const scope = globalThis, {performance, CustomEvent, Date: NativeDate, requestAnimationFrame, cancelAnimationFrame} = scope;
  // A frame's first navigation can keep the global object of its blank document.
  if (!performance.dispatchEvent(new CustomEvent(queryEvent, {cancelable: true, detail: 0}))) return;

  const {apply, construct} = Reflect, {ceil, log2, max, min} = Math, {stringify} = JSON, NativeProxy = Proxy;
  const unbind = method => (self, ...args) => apply(method, self, args);
  const listen = unbind(EventTarget.prototype.addEventListener), dispatch = unbind(EventTarget.prototype.dispatchEvent);
  const getDetail = unbind(Object.getOwnPropertyDescriptor(CustomEvent.prototype, "detail").get);
  const preventDefault = unbind(Event.prototype.preventDefault), then = unbind(Promise.prototype.then);
  const getSource = unbind(Function.prototype.toString), slice = unbind(String.prototype.slice);
  const findText = unbind(String.prototype.indexOf), NativeError = Error, resolved = Promise.resolve();
  const now = performance.now.bind(performance), dateNow = NativeDate.now;
  const natives = new WeakMap(), getNative = natives.get.bind(natives);

  // Chromium gives a worker these two only after this script has run, on the base class of its global object.
  const workerBase = scope.WorkerGlobalScope?.prototype;
  for (const name of ["setTimeout", "setInterval"])
    scope[name] ??= {[name]: (...args) => apply(workerBase[name], scope, args)}[name];
  const {setTimeout} = scope;

  const timers = {__proto__: null}, frames = {__proto__: null}, tasks = {__proto__: null};
  const hasRun = {__proto__: null};  // by the kind of callback
  let isInRepeatingTimer = false, events = 0, messages = 0, kinds = 0, lastTaskId = 0, skippedMs = 0, frameTime = 0;

  function wrap(owner, name, call) {
    const native = owner?.[name];
    if (typeof native !== "function") return;
    natives.set(owner[name] = new NativeProxy(native, {__proto__: null, apply: call}), native);
  }
  function wrapAll(owner, names, call) {
    for (const name of names.split(" ")) wrap(owner, name, call);
  }
  wrap(Function.prototype, "toString", (native, self, args) => apply(native, getNative(self) ?? self, args));

  // Callbacks with the same source and about the same delay are of one kind. A kind that has run before is repeating.
  function getKind(callback, delay) {
    const source = typeof callback === "function" ? getSource(callback) : "";
    const caller = delay > 0 && source.length < 50 ? getCallerOfSleep() : "";
    const kind = `${ceil(log2(delay + 1))} ${source.length} ${slice(source, 0, 200)} ${caller}`;
    if (!(kind in hasRun)) hasRun[kind] = false, kinds++;
    return kind;
  }
  // Every `await sleep()` has the same callback, so only the two stack frames that created its promise tell them apart.
  function getCallerOfSleep() {
    const {stack} = new NativeError(), start = typeof stack === "string" ? findText(stack, "new Promise") : -1;
    if (start < 0) return "";
    let end = start;
    for (let lines = 0; lines < 3; lines++) end = findText(stack + "\n\n\n", "\n", end + 1);
    return slice(stack, start, end);
  }
  function toDelay(value) {
    const delay = typeof value === "number" || typeof value === "string" ? value | 0 : 0;
    return delay > 0 ? delay : 0;
  }
  function addTimer(id, kind, delay, isInterval) {
    timers[id] = {kind, delay, isInterval, repeats: isInterval || hasRun[kind], due: now() + delay};
    events++;
  }
  function recordRun(id) {
    const timer = timers[id];
    if (!timer) return;
    hasRun[timer.kind] = true, timer.due = now() + timer.delay, events++;
    if (!timer.isInterval) delete timers[id];
    // The flag outlasts the callback by some microtasks, in which the code after an `await` runs.
    const clearAfter = hops => hops ? then(resolved, () => clearAfter(hops - 1)) : isInRepeatingTimer = false;
    if (timer.repeats && timer.delay) isInRepeatingTimer = true, clearAfter(10);
  }

  const trackTimer = (prefix, isInterval) => (native, self, args) => {
    const callback = args[0], delay = prefix ? 0 : toDelay(args[1]), isFunction = typeof callback === "function";
    if (isFunction) args[0] = function (...values) {
      recordRun(prefix + id);
      return apply(callback, this, values);
    };
    const id = apply(native, self, args);
    addTimer(prefix + id, getKind(callback, delay), delay, isInterval);
    if (!isFunction) setTimeout(() => delete timers[id], delay);  // source text cannot be wrapped
    return id;
  };
  const trackCancel = (pending, prefix) => (native, self, args) => {
    if (typeof args[0] === "number" || typeof args[0] === "string") delete pending[prefix + args[0]];
    return apply(native, self, args);
  };
  wrap(scope, "setTimeout", trackTimer("", false));
  wrap(scope, "setInterval", trackTimer("", true));
  wrap(scope, "requestIdleCallback", trackTimer("idle", false));
  wrapAll(scope, "clearTimeout clearInterval", trackCancel(timers, ""));
  wrap(scope, "cancelIdleCallback", trackCancel(timers, "idle"));
  wrap(scope, "cancelAnimationFrame", trackCancel(frames, ""));
  wrap(scope, "requestAnimationFrame", (native, self, args) => {
    const callback = args[0];
    if (typeof callback === "function") args[0] = time => {
      delete frames[id], events++;
      return callback(frameTime = max(frameTime, time + skippedMs));
    };
    const id = apply(native, self, args);
    getKind(callback, -1), frames[id] = args[0], events++;
    return id;
  });
  // Each paint clears a WebGL canvas and updates an IntersectionObserver, and a page may rely on either.
  let needsEveryPaint = false;
  for (const canvas of [scope.HTMLCanvasElement, scope.OffscreenCanvas])
    wrap(canvas?.prototype, "getContext", (native, self, args) =>
      (needsEveryPaint ||= args[0] !== "2d", apply(native, self, args)));
  // Runs the callbacks that wait for the next frame, without painting one. Each has a task of its own, as errors and
  // microtasks need. Returns false if there are none, or if the page needs a real frame.
  function runFrameCallbacks() {
    if (isObserving || needsEveryPaint) return false;
    let hasCallbacks = false;
    const time = now();
    for (const id in frames) {
      hasCallbacks = true;
      setTimeout(() => { if (id in frames) cancelAnimationFrame(id), frames[id](time); });
    }
    return hasCallbacks;
  }

  // The page's own promise is derived from the native one, so that a rejection is still reported if it is not handled.
  const whenSettled = (promise, done) => (then(promise, done, done), then(promise));
  wrapAll(scope.Scheduler?.prototype, "postTask yield", (native, self, args) => {
    const id = `task${++lastTaskId}`, delay = toDelay(args[1]?.delay);
    addTimer(id, getKind(args[0], delay), delay, false);
    return whenSettled(apply(native, self, args), () => recordRun(id));
  });

  wrap(AbortSignal, "timeout", (native, self, args) => {
    const signal = apply(native, self, args), id = `task${++lastTaskId}`;
    timers[id] = {delay: Infinity, due: now() + toDelay(args[0])};  // never waited for, but a script may run then
    listen(signal, "abort", () => delete timers[id]);
    return signal;
  });

  function beginTask(name) {
    const id = ++lastTaskId;
    tasks[id] = name, events++;
    return () => { delete tasks[id], events++; };
  }
  const trackPromise = name => (native, self, args) => whenSettled(apply(native, self, args), beginTask(name));
  const trackUntilEvent = (name, ...types) => (native, self, args) => {
    const result = apply(native, self, args), done = beginTask(name);
    for (let index = 0; index < types.length; index++) listen(result ?? self, types[index], done);
    return result;
  };
  wrapAll(Response.prototype, "arrayBuffer blob bytes formData json text", trackPromise("the body of a response"));
  wrapAll(Blob.prototype, "arrayBuffer bytes text", trackPromise("a blob"));
  wrapAll(scope.WebAssembly, "compile compileStreaming instantiate instantiateStreaming", trackPromise("WebAssembly"));
  wrapAll(scope.SubtleCrypto?.prototype, "decrypt deriveBits deriveKey digest generateKey", trackPromise("Web Crypto"));
  wrapAll(scope.CacheStorage?.prototype, "match open", trackPromise("the Cache API"));
  wrapAll(scope.Cache?.prototype, "match put", trackPromise("the Cache API"));
  wrap(scope, "createImageBitmap", trackPromise("an image bitmap"));
  wrap(scope.IDBFactory?.prototype, "open", trackUntilEvent("IndexedDB", "success", "error", "blocked"));
  wrap(scope.IDBDatabase?.prototype, "transaction", trackUntilEvent("IndexedDB", "complete", "abort"));
  wrapAll(scope.FileReader?.prototype, "readAsArrayBuffer readAsDataURL readAsText", trackUntilEvent("a blob", "loadend"));

  // CDP reports the requests themselves, but not which of them a repeating timer made, or which are only beacons.
  const NativeURL = URL, getHref = unbind(Object.getOwnPropertyDescriptor(URL.prototype, "href").get);
  const latestUrls = {__proto__: null, polled_urls: {__proto__: null}, beacon_urls: {__proto__: null}};
  let urlCount = 0, hasReadStream = false;
  function recordUrl(list, input) {
    try {
      const url = new NativeURL(input.url ?? input, scope.document?.baseURI ?? scope.location.href);
      latestUrls[list][urlCount++ % 20] = getHref(url);
    } catch {}  // the native function throws the page's error
  }
  wrap(scope, "fetch", (native, self, args) => {
    if (args[1]?.keepalive) recordUrl("beacon_urls", args[0]);
    else if (isInRepeatingTimer) recordUrl("polled_urls", args[0]);
    return apply(native, self, args);
  });
  wrap(scope.XMLHttpRequest?.prototype, "open", (native, self, args) => {
    if (isInRepeatingTimer) recordUrl("polled_urls", args[1]);
    return apply(native, self, args);
  });
  wrapAll(ReadableStream.prototype, "getReader pipeThrough pipeTo", (native, self, args) =>
    (hasReadStream = true, apply(native, self, args)));

  // An observer's first callback comes with the next frame. Wait for two, since an IntersectionObserver's follows it.
  let isObserving = false, hasObserver = false;
  for (const name of ["IntersectionObserver", "ResizeObserver"])
    wrap(scope[name]?.prototype, "observe", (native, self, args) => {
      if (!isObserving) requestAnimationFrame(() => requestAnimationFrame(() => isObserving = false));
      isObserving = hasObserver = true, needsEveryPaint ||= name === "IntersectionObserver";
      return apply(native, self, args);
    });
  wrap(scope, "matchMedia", (native, self, args) => (hasObserver = true, apply(native, self, args)));

  // React schedules its rendering with messages. A wrapper around `window.postMessage` would change `event.source`.
  const countMessage = (native, self, args) => (messages++, apply(native, self, args));
  for (const sender of [scope.MessagePort, scope.Worker, scope.BroadcastChannel])
    wrap(sender?.prototype, "postMessage", countMessage);
  let hasTerminatedWorker = false;
  wrap(scope.Worker?.prototype, "terminate", (native, self, args) => (hasTerminatedWorker = true, apply(native, self, args)));
  listen(scope, "message", () => messages++);

  // To finish an animation sooner, the page's clocks are moved forward. To the page that looks like a slow frame.
  wrap(Performance.prototype, "now", (native, self, args) => apply(native, self, args) + skippedMs);
  wrap(NativeDate, "now", () => dateNow() + skippedMs);
  const PageDate = new NativeProxy(NativeDate, {
    __proto__: null,
    construct: (_, args, target) =>
      construct(NativeDate, args.length ? args : [dateNow() + skippedMs], target === PageDate ? NativeDate : target),
  });
  natives.set(scope.Date = NativeDate.prototype.constructor = PageDate, NativeDate);

  function describe() {
    const state = {
      __proto__: null, events, messages, kinds, task: "", has_animation_frame: isObserving, has_fast_timer: false,
      has_terminated_worker: hasTerminatedWorker, has_read_stream: hasReadStream, has_observer: hasObserver,
      ...latestUrls, timer_ms: 1e9, repeat_ms: 1e9, any_timer_ms: 1e9,
    };
    for (const _ in frames) state.has_animation_frame = true;
    for (const id in tasks) state.task = tasks[id];
    for (const id in timers) {
      const {delay, due, repeats} = timers[id], left = due - now();
      if (!repeats && delay <= shortTimerMs) state.timer_ms = min(state.timer_ms, left);
      else if (repeats && delay <= fastTimerMs) state.has_fast_timer = true;
      else if (repeats && delay <= shortTimerMs) state.repeat_ms = min(state.repeat_ms, left);
      if (delay > fastTimerMs) state.any_timer_ms = min(state.any_timer_ms, left);
    }
    return stringify(state);
  }
  // The query's detail is the number of milliseconds to skip, -1 to forget the tasks that have not ended, or "frame".
  listen(performance, queryEvent, event => {
    const detail = getDetail(event);
    if (detail === "frame") return runFrameCallbacks() && preventDefault(event);
    preventDefault(event);
    if (detail < 0) for (const id in tasks) delete tasks[id];
    else skippedMs += detail;
    dispatch(performance, new CustomEvent(answerEvent, {__proto__: null, detail: describe()}));
  });
}

// Keeps the elements with data-live up to date. Web re-renders the page when it changes, and sends it over a WebSocket.
(() => {
  const HEARTBEAT_TIMEOUT_MS = 15000; // web sends a message at least every five seconds
  const FIRST_RETRY_MS = 500, MAX_RETRY_MS = 5000;
  const NOT_LIVE = 4404;
  const CSRF_COOKIE = document.currentScript.dataset.csrfCookie;

  // Patching the DOM

  const isElement = (node) => node.nodeType === Node.ELEMENT_NODE;

  // Returns the key that matches a node with its counterpart in the next rendering. Equal keys are matched in order.
  function keyOf(node) {
    if (!isElement(node)) return node.nodeName;
    const own = ["data-key", "id", "name", "href", "action"].map((name) => node.getAttribute(name)).find(Boolean);
    const choice = node.matches("option, [type=checkbox], [type=radio]") ? node.value : "";
    return `${node.nodeName} ${own ?? node.querySelector("[name]:not([type=hidden])")?.getAttribute("name")} ${choice}`;
  }

  // Puts the children in order. Moving an element removes its focus, so the focused one stays and the others move.
  function arrange(parent, children) {
    const kept = new Set(children);
    for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
    let next = parent.firstChild;
    for (const child of children) {
      if (child.parentNode === parent) {
        const behind = child.nextSibling;
        while (next !== child && (!isElement(next) || child.contains(document.activeElement))) {
          next = next.nextSibling;
          parent.insertBefore(next.previousSibling, behind);
        }
      }
      if (next === child) next = next.nextSibling;
      else parent.insertBefore(child, next);
    }
  }

  // Changes only what differs, which preserves the selection, focus and scroll positions.
  function morph(old, fresh) {
    if (["DETAILS", "DIALOG"].includes(old.nodeName)) fresh.open = old.open; // keep what the user opened or closed
    if (old.isEqualNode(fresh)) return old;
    if (!isElement(old)) return Object.assign(old, { nodeValue: fresh.nodeValue });
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const byKey = Map.groupBy(old.childNodes, keyOf);
    arrange(old, [...fresh.childNodes].map((child) => {
      const same = byKey.get(keyOf(child))?.shift();
      return same ? morph(same, child) : child;
    }));
    return old;
  }

  // Keeps the visible rows in place when rows are added above. Native scroll anchoring ignores scrollable tables.
  function preserveScroll(change) {
    const topOf = (element) => element.getBoundingClientRect().top;
    const rows = scrollY > 0 ? [...document.querySelectorAll("[data-key]")] : [];
    const inView = rows.map((row) => [row, topOf(row)]).filter(([, top]) => top > 0 && top < innerHeight);
    change();
    const shifts = inView.filter(([row]) => row.isConnected).map(([row, top]) => topOf(row) - top);
    // Use the median, so that the viewport does not follow a single row that has moved.
    const shift = shifts.sort((a, b) => a - b)[(shifts.length - 1) >> 1];
    if (shift) scrollBy({ top: shift, behavior: "instant" });
  }

  // Restores the text selection, which is lost when its element is moved.
  function preserveSelection(change) {
    const selection = getSelection();
    const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
    change();
    if (isCollapsed || (selection.anchorNode === anchorNode && selection.focusNode === focusNode)) return;
    const isThere = (node, offset) => node.isConnected && offset <= (node.length ?? node.childNodes.length);
    if (isThere(anchorNode, anchorOffset) && isThere(focusNode, focusOffset)) {
      selection.setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
    }
  }

  // Browsers keep typed text when an input's default changes, but not a chosen option, so those are restored here.
  const touched = new WeakSet();
  document.addEventListener("input", ({ target }) => touched.add(target));

  function preserveChoices(change) {
    const controls = [...document.querySelectorAll("select, input:checked")].filter((input) => touched.has(input));
    const chosen = new Set(controls.flatMap((control) => [...(control.selectedOptions ?? [control])]));
    change();
    for (const control of controls) {
      if (!control.options) control.checked = true;
      else for (const option of control.options) option.selected = chosen.has(option);
    }
  }

  function show(html) {
    const fresh = new DOMParser().parseFromString(html, "text/html");
    const token = document.cookie.match(`(?:^|; )${CSRF_COOKIE}=([^;]*)`)?.[1] ?? "";
    for (const input of fresh.querySelectorAll("input[name=csrfmiddlewaretoken]")) input.value = token;
    updateAges(fresh);
    preserveScroll(() => preserveSelection(() => preserveChoices(() => {
      // An element that the new HTML lacks is emptied, as when an error page replaces the content.
      for (const part of document.querySelectorAll("[data-live]:not([data-live] *)")) {
        morph(part, fresh.getElementById(part.id) ?? part.cloneNode());
      }
    })));
  }

  // Elapsed times

  let clockOffsetMs = null; // how far the database's clock is ahead of the browser's

  function formatAge(seconds) {
    const units = [[172800, 86400, "d"], [7200, 3600, "h"], [120, 60, "min"], [0, 1, "s"]];
    const [, size, unit] = units.find(([from]) => seconds >= from);
    return `${Math.floor(seconds / size)} ${unit}`;
  }

  function updateAges(page) {
    if (clockOffsetMs === null) return;
    for (const time of page.querySelectorAll("time[data-age]")) {
      const seconds = (Date.now() + clockOffsetMs - Date.parse(time.dateTime)) / 1000;
      const text = Number.isNaN(seconds) ? time.textContent : formatAge(Math.max(0, seconds));
      if (time.textContent !== text) time.textContent = text;
    }
  }

  // The connection

  const status = document.getElementById("connection");
  const currentUrl = () => location.pathname + location.search;
  let connection = null, timer, retryMs = FIRST_RETRY_MS;

  function showStatus(text, colour = "") {
    if (status.textContent !== text) status.textContent = text;
    status.className = `ll-label ${colour}`;
  }

  function schedule(ms, step) {
    clearTimeout(timer);
    timer = setTimeout(step, ms);
  }

  function disconnect() {
    clearTimeout(timer);
    connection?.abort();
    connection = null;
  }

  // Fetches the page over HTTP. This detects a sign-out, which a refused WebSocket does not report, and is also the
  // fallback where WebSockets are blocked.
  async function fetchAgain(signal) {
    const response = await fetch(currentUrl(), { headers: { "Loadline-Live": "1" }, signal });
    if (response.redirected) location.reload(); // to the sign-in page
    else if ([200, 403, 404].includes(response.status)) show(await response.text());
  }

  async function retry(event) {
    disconnect();
    const { signal } = (connection = new AbortController());
    if (event?.code === NOT_LIVE) {
      showStatus("Not live", "ll-warning");
      return fetchAgain(signal).catch(() => {}); // get the page's final state, which the socket did not send
    }
    showStatus("Disconnected, trying again", "ll-danger");
    schedule(HEARTBEAT_TIMEOUT_MS, connect);
    await fetchAgain(signal).catch(() => {});
    if (signal.aborted) return;
    // Add jitter, so that pages do not all reconnect at once after web restarts.
    schedule(retryMs * (0.5 + Math.random() / 2), connect);
    retryMs = Math.min(retryMs * 2, MAX_RETRY_MS);
  }

  function connect() {
    disconnect();
    if (document.hidden) return;
    const page = currentUrl();
    const socket = new WebSocket(`${location.origin.replace("http", "ws")}/admin/live?${new URLSearchParams({ page })}`);
    const { signal } = (connection = new AbortController());
    signal.onabort = () => socket.close();
    socket.addEventListener("close", retry, { signal });
    socket.addEventListener("message", async ({ data }) => {
      schedule(HEARTBEAT_TIMEOUT_MS, retry);
      if (page !== currentUrl()) return connect(); // a script has changed the URL
      if (typeof data === "string") {
        clockOffsetMs = Date.parse(JSON.parse(data).now) - Date.now();
      } else {
        const html = await new Response(data.stream().pipeThrough(new DecompressionStream("gzip"))).text();
        if (signal.aborted) return;
        show(html);
        showStatus("Live", "ll-success");
        retryMs = FIRST_RETRY_MS;
      }
      socket.send(""); // acknowledge: web sends nothing more until it receives this
    }, { signal });
    schedule(HEARTBEAT_TIMEOUT_MS, retry);
  }

  // A hidden tab has no socket, and catches up when it is shown.
  document.addEventListener("visibilitychange", () => {
    showStatus("Connecting");
    connect();
  });
  setInterval(() => document.hidden || updateAges(document), 1000);
  connect();
})();

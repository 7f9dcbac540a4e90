// Keeps the parts marked data-live current. The socket says what changed; the page fetches itself again.
(() => {
  const REST_MS = 500; // between two fetches
  const REFRESH_MS = 15000; // heartbeats and the passing of time change a page without an event
  const SILENCE_MS = 15000; // the server speaks at least every five seconds
  const status = document.getElementById("connection");
  let socket = null, silence, retryMs = 500, stale = false, fetching = false, failing = false;

  function showStatus() {
    const isLive = socket?.readyState === WebSocket.OPEN && !failing;
    const text = isLive ? "Live" : "Disconnected, trying again";
    if (status.textContent !== text) status.textContent = text;
    status.className = `ll-label ${isLive ? "ll-success" : "ll-danger"}`;
  }

  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

  // Touches only what differs, so that selection, focus and scroll positions stay.
  function morph(old, fresh) {
    if (old.nodeName === "DETAILS") fresh.open = old.open; // the reader's choice
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      old.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const wanted = [...fresh.childNodes];
    const keys = new Set(wanted.map(keyOf));
    for (const child of [...old.childNodes]) if (!keys.has(keyOf(child))) child.remove();
    let next = old.firstChild;
    for (const child of wanted) {
      // Text between elements has no key, and must not be the reason that an element is thrown away.
      while (next?.nodeType === Node.TEXT_NODE && child.nodeType !== Node.TEXT_NODE) {
        next = next.nextSibling;
        (next ? next.previousSibling : old.lastChild).remove();
      }
      if (next && keyOf(next) === keyOf(child)) {
        morph(next, child);
        next = next.nextSibling;
      } else {
        old.insertBefore(child, next);
      }
    }
    while (next?.nextSibling) next.nextSibling.remove();
    next?.remove();
  }

  // Rows arrive above what is being read. A browser's own anchoring does not look into a table that can scroll.
  function keepingPlace(change) {
    const topOf = (element) => element.getBoundingClientRect().top;
    const anchor = scrollY > 0 && [...document.querySelectorAll("[data-key]")].find((it) => topOf(it) >= 0);
    const before = anchor && topOf(anchor);
    change();
    if (anchor?.isConnected) scrollBy({ top: topOf(anchor) - before, behavior: "instant" });
  }

  async function fetchAgain() {
    const options = { headers: { "Loadline-Live": "1" }, signal: AbortSignal.timeout(SILENCE_MS) };
    const response = await fetch(location.href, options);
    if (response.redirected) return location.reload(); // to the sign-in page
    if (response.status >= 500) throw new Error(response.statusText);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    keepingPlace(() => {
      for (const part of page.querySelectorAll("[data-live]")) morph(document.getElementById(part.id), part);
    });
  }

  async function refresh() {
    stale = true;
    if (fetching) return;
    fetching = true;
    while (stale && !document.hidden) {
      stale = false;
      failing = await fetchAgain().then(() => false, () => true);
      showStatus();
      await new Promise((resolve) => setTimeout(resolve, REST_MS));
    }
    fetching = false;
  }

  // A page watches types ("job"), single subjects ("job:ID") or everything ("*").
  function concernsUs(changed) {
    return "*" in changed || document.getElementById("sections").dataset.watches.split(" ").some((watch) => {
      const [type, subject] = watch.split(":");
      if (type === "*") return Object.keys(changed).length > 0;
      return type in changed && (!subject || changed[type] === null || changed[type].includes(subject));
    });
  }

  function heard() {
    clearTimeout(silence);
    silence = setTimeout(reconnect, SILENCE_MS);
  }

  function reconnect() {
    clearTimeout(silence);
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    showStatus();
    refresh(); // finds out whether access has ended
    setTimeout(connect, retryMs);
    retryMs = Math.min(retryMs * 2, 5000);
  }

  function connect() {
    socket = new WebSocket(`${location.origin.replace("http", "ws")}/admin/live`);
    socket.onclose = reconnect;
    socket.onopen = () => {
      retryMs = 500;
      showStatus();
      refresh(); // whatever changed before now was not announced to this page
    };
    socket.onmessage = ({ data }) => {
      heard();
      if (failing || concernsUs(JSON.parse(data))) refresh();
    };
    heard();
  }

  document.addEventListener("visibilitychange", () => stale && refresh());
  setInterval(refresh, REFRESH_MS);
  connect();
})();

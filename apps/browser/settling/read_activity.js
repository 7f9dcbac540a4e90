// Runs in a document's isolated world, or in a worker. Returns what the tracker has recorded and how the DOM has changed.
async (queryEvent, answerEvent, query, afterFrame, mayOmitPaint) => {
  const {document} = globalThis, canWait = document && !matchMedia("(scripting: none)").matches;
  if (afterFrame && canWait) {
    const runFrameCallbacks = new CustomEvent(queryEvent, {cancelable: true, detail: "frame"});
    const isScrolled = scrollX !== 0 || scrollY !== 0;  // a scroll event needs a real frame
    if (!mayOmitPaint || isScrolled || performance.dispatchEvent(runFrameCallbacks)) await new Promise(requestAnimationFrame);
    await new Promise(done => setTimeout(done));
  }
  let answer = "{}";
  performance.addEventListener(answerEvent, event => answer = event.detail, {once: true});
  performance.dispatchEvent(new CustomEvent(queryEvent, {detail: query}));
  const scripts = JSON.parse(answer);
  for (const name of ["polled_urls", "beacon_urls"]) scripts[name] = Object.values(scripts[name] ?? {});
  if (!document) return scripts;

  // A change is new if no element at the same place in the tree has had that kind of change.
  const getPlace = node =>
    node ? `${getPlace(node.parentElement)} ${node.nodeName}${node.getAttribute?.("id")?.replace(/\d/g, "") ?? ""}` : "";
  const getSize = node => (node.textContent?.length ?? 0) + (node.nodeType === Node.ELEMENT_NODE);
  const getValue = (node, attribute) => {
    if (attribute === "style") return `${node.style?.width} ${node.style?.height}`;
    if (attribute) return attribute === "value" ? node.getAttribute(attribute) : undefined;
    return node.firstElementChild ? undefined : /^\D{0,20}(\d[\d.,\s]{0,9})\D{0,20}$/.exec(node.textContent)?.[1];
  };
  const dom = globalThis.domChanges ??=
    {count: 0, valueChanges: 0, size: 0, nodes: 0, places: new Set(), seen: new WeakMap(), values: new WeakMap()};
  dom.record ??= records => {
    for (const {target, attributeName, addedNodes, removedNodes, oldValue, type} of records) {
      dom.count++;
      const value = getValue(target, attributeName);
      if (value !== undefined && value !== dom.values.get(target)) dom.values.set(target, value), dom.valueChanges++;
      for (const node of addedNodes) dom.size += getSize(node);
      for (const node of removedNodes) dom.size -= getSize(node);
      if (type === "characterData") dom.size += target.length - oldValue.length;
      if (!target.isConnected || dom.seen.get(target) === attributeName) continue;
      dom.nodes += !dom.seen.has(target);
      dom.seen.set(target, attributeName);
      dom.places.add(`${getPlace(target)} ${attributeName}`);
    }
  };
  if (!dom.observer) {
    dom.observer = new MutationObserver(dom.record);
    dom.observer.observe(document, {subtree: true, childList: true, attributes: true, characterDataOldValue: true});
  }
  dom.record(dom.observer.takeRecords());
  const root = document.scrollingElement ?? document.documentElement;
  return {
    ...scripts,
    mutations: dom.count,
    value_changes: dom.valueChanges,
    mutated_nodes: dom.nodes,
    mutated_places: dom.places.size,
    content_size: dom.size,
    page_size: root ? root.scrollWidth + root.scrollHeight : 0,
  };
}

// Reads what a document shows as the blocks that blocks.py describes. Returns null if it is over `maxSize`.
(maxSize, submittedOrigin, typedAttribute, secretPlaceholder) => {
  const MAX_NESTING = 20;  // lists and quotations that are nested deeper become paragraphs
  const NODE_SIZE = 10;  // what a span or a cell counts towards `maxSize`, besides its text
  const MARKS = new Map(Object.entries({
    b: "b", strong: "b", i: "i", em: "i", s: "s", del: "s", strike: "s", code: "c", kbd: "c", samp: "c", tt: "c",
    sup: "^", sub: "_",
  }));
  const SKIPPED = new Set(`script style template audio video canvas progress meter defs symbol marker mask pattern
    clipPath`.split(/\s+/));
  const TABLE_ROLES = /^(table|grid|treegrid)$/, CELL_ROLES = /^(cell|gridcell|columnheader|rowheader)$/;
  const frameIds = globalThis.contentFrameIds ?? new WeakMap();
  let size = 0, hasTypedSecret = false;

  const getChildren = element => {
    if (element.localName === "details" && !element.open) return [...element.querySelectorAll(":scope > summary")];
    const children = element.localName === "slot" && element.assignedNodes?.() || [];
    if (children.length) return children;
    // Iterating over `childNodes` is several times slower.
    for (let child = (element.shadowRoot ?? element).firstChild; child; child = child.nextSibling) children.push(child);
    return children;
  };
  const isRendered = (element, style) => style.display === "contents" || element.checkVisibility();
  const submittedHost = new URL(submittedOrigin).hostname;
  const resolve = reference => {
    const url = reference == null || /^\s*data:/i.test(reference) ? null : URL.parse(reference, document.baseURI);
    if (!url || /^(javascript|data|blob|about):$/.test(url.protocol)) return "";
    if (url.hostname !== submittedHost) return url.href;
    return /^[a-z]+:|^\/\//i.test(reference) ? url.pathname.slice(1) + url.search + url.hash : reference.trim();
  };

  // A flow is a list of blocks. Text goes into its open block, and an element that starts a line closes that.
  const newFlow = (isCell = false) => ({blocks: [], open: null, isCell});
  const closeBlock = flow => {
    const {open} = flow;
    flow.open = null;
    while (open?.spans.length && !open.spans.at(-1)[3] && !(open.spans.at(-1)[0] = open.spans.at(-1)[0].trimEnd()))
      open.spans.pop();
    if (open?.spans.length) flow.blocks.push(open);
  };
  const addBlock = (flow, block) => (closeBlock(flow), flow.blocks.push(block), block);
  const addSpan = ({flow, type, language, marks, href}, text, source = "") => {
    const {spans} = flow.open ??= {type, spans: [], ...language && {language}}, last = spans.at(-1);
    if (!last && type !== "pre") text = text.trimStart();
    if (!text && !source) return;
    size += text.length;
    if (last && !source && !last[3] && last[1] === marks && last[2] === href) last[0] += text;
    else spans.push([text, marks, href, source]), size += NODE_SIZE + href.length + source.length;
    flow.ending = source ? "image" : text.at(-1);
  };
  const addText = (context, text, whiteSpace = "collapse") => {
    // Soft hyphens are not shown, and the noncharacters are reserved by markdown.py.
    text = text.replace(/[\0\xad\ufdd0-\ufdef]/g, "").replace(/\r\n?/g, "\n").toWellFormed();
    if (whiteSpace === "collapse") text = text.replace(/[ \t\n\f]+/g, " ");
    if (whiteSpace === "preserve-breaks") text = text.replace(/[ \t\f]+/g, " ");
    const isAfterSpace = !context.flow.open || /[ \n]/.test(context.flow.ending);
    addSpan(context, /collapse|breaks/.test(whiteSpace) && isAfterSpace ? text.replace(/^ /, "") : text);
  };
  // Inside a heading or a code block, a block element starts a new line of the same block.
  const breakLine = context => {
    if (context.type === "p") closeBlock(context.flow);
    else if (context.flow.open && context.flow.ending !== "\n") addText(context, context.type === "pre" ? "\n" : " ",
      context.type === "pre" ? "preserve" : "collapse");
  };

  const readField = (field, style) => {
    if (field.type === "password" || style.webkitTextSecurity !== "none") return "";
    if (/^(checkbox|radio)$/.test(field.type)) return field.checked ? "☑" : "☐";
    if (field.localName === "select") return [...field.selectedOptions].map(option => option.label).join(", ");
    if (field.type === "file") return [...field.files].map(file => file.name).join(", ");
    return field.type === "image" ? field.alt : field.value;
  };

  const findDescendants = (parent, isWanted) => getChildren(parent).flatMap(child => {
    if (child.nodeType !== Node.ELEMENT_NODE) return [];
    const style = getComputedStyle(child);
    if (!isRendered(child, style) || style.visibility === "collapse") return [];
    return isWanted(child) ? [child] : findDescendants(child, isWanted);
  });
  const isCell = cell => /^t[dh]$/.test(cell.localName) || CELL_ROLES.test(cell.role);
  const isHeaderCell = cell => cell.localName === "th" || cell.role === "columnheader";
  const findRows = table => findDescendants(table, row => row.localName === "tr" || row.role === "row")
    .map(row => ({row, cells: findDescendants(row, isCell)}))
    .filter(({cells}) => cells.length)
    .map(entry => ({...entry, order: {thead: 0, tfoot: 2}[entry.row.parentNode.localName] ?? 1}))
    .sort((one, other) => one.order - other.order);
  const isForLayout = (table, rows) => /^(presentation|none)$/.test(table.role) || table.querySelector("iframe")
    || !rows.some(({cells, order}) => order === 0 || cells.some(isHeaderCell))
      && (rows.every(({cells}) => cells.length < 2) || table.querySelector("table, h1, h2, h3, pre"));
  // A cell that spans several rows or columns is put in the first of them. Returns the cells that are yet to be read.
  const addTable = (context, rows) => {
    const placed = [], usedColumns = new Set();
    let spanning = [];
    rows.forEach(({row, cells}, number) => {
      spanning = spanning.filter(span => span.endRow > number && span.group === row.parentNode);
      const above = spanning.toSorted((one, other) => other.column - one.column);
      let column = 0;
      for (const cell of cells) {
        while (above.length && above.at(-1).column <= column) column = Math.max(column, above.pop().endColumn);
        const endColumn = column + (cell.colSpan ?? (Number(cell.ariaColSpan) || 1));
        const endRow = cell.rowSpan === 0 ? Infinity : number + (cell.rowSpan ?? (Number(cell.ariaRowSpan) || 1));
        if (endRow > number + 1) spanning.push({column, endColumn, endRow, group: row.parentNode});
        placed.push({cell, number, column}), usedColumns.add(column);
        column = endColumn;
      }
    });
    if ((size += rows.length * usedColumns.size * NODE_SIZE) > maxSize) return [];
    const indexes = new Map([...usedColumns].sort((one, other) => one - other).map((column, index) => [column, index]));
    const [{cells: first, order}] = rows, grid = rows.map(() => Array(indexes.size).fill([]));
    const hasHeader = order === 0 || first.some(isHeaderCell) && first.every(cell => isHeaderCell(cell)
      || !cell.textContent.trim());
    addBlock(context.flow, {type: "table", hasHeader, rows: grid});
    return placed.flatMap(({cell, number, column}) => {
      const flow = newFlow(true);
      return [[cell, {...context, flow}], () => {
        closeBlock(flow);
        grid[number][indexes.get(column)] = flow.blocks
          .flatMap(({spans}, index) => index ? [["\n", "", "", ""], ...spans] : spans);
      }];
    });
  };

  // Items join the list before them while their numbers follow on from it.
  const addListItem = (item, {flow, list}) => {
    const given = Number.parseInt(item.getAttribute("value")), inner = newFlow();
    const number = list.step ? Math.max(0, list.number = Number.isNaN(given) ? list.number + list.step : given) : null;
    closeBlock(flow);
    const {block} = list, isNext = block && flow.blocks.at(-1) === block
      && (number === null || number === block.start + block.items.length);
    if (!isNext) list.block = addBlock(flow, {type: "list", start: number, items: []});
    list.block.items.push(inner.blocks);
    size += NODE_SIZE;
    return inner;
  };
  const startList = element => {
    if (element.localName !== "ol") return {step: 0};
    const step = element.reversed ? -1 : 1;
    const isCounted = element.reversed && !element.hasAttribute("start");
    return {step, number: (isCounted ? element.querySelectorAll(":scope > li").length : element.start) - step};
  };

  // Returns what is to be done next, in order: nodes with their contexts, and functions.
  const visit = (element, outer) => {
    const name = element.localName, style = getComputedStyle(element), {flow} = outer;
    if (SKIPPED.has(name) || !isRendered(element, style)) return [];
    const isVisible = style.visibility === "visible", isInFormula = element.parentNode instanceof MathMLElement;
    const isBlock = !/^(inline|contents|ruby|math)/.test(style.display) && !isInFormula;
    const context = {...outer, isVisible, whiteSpace: style.whiteSpaceCollapse};
    const mark = MARKS.get(name), canNest = !flow.isCell && outer.type === "p" && outer.depth < MAX_NESTING;
    if (mark && !context.marks.includes(mark) && outer.type !== "pre") context.marks += mark;
    if (name === "a") context.href = resolve(element.getAttribute("href") ?? element.getAttribute("xlink:href"));
    if (name === "br") return addText(outer, /^h/.test(outer.type) ? " " : "\n", "preserve-breaks"), [];
    const needsSpace = style.display === "table-cell" && !/^t[dh]$/.test(name) || name === "button" && !isBlock;
    const separate = () => needsSpace ? addText(outer, " ") : isBlock && breakLine(outer);
    separate();
    const children = (inner = context) => style.contentVisibility === "hidden" ? []
      : getChildren(element).map(child => [child, inner]);

    if (element.hasAttribute(typedAttribute)) {
      if (isVisible) addText(outer, " "), addText(context, `${secretPlaceholder} `), hasTypedSecret = true;
      return [separate];
    }
    if (name === "rt" && isVisible) return addText(outer, "("), [...children(), () => addText(outer, ")")];
    if (name === "input" || name === "select" || name === "textarea") {
      const value = isVisible && readField(element, style);
      if (value) addText(outer, " "), addText(context, value, "preserve-breaks"), addText(outer, " ");
      return [separate];
    }
    if (name === "img") {
      const source = resolve(element.currentSrc || element.getAttribute("src") || null);
      const alt = element.alt.replace(/[\s\0\ufdd0-\ufdef]+/g, " ").trim().toWellFormed();
      if (!isVisible || !alt && element.width <= 1 && element.height <= 1) return [];
      source && outer.type !== "pre" ? addSpan(context, alt, source) : addText(context, alt);
      return [separate];
    }
    if (frameIds.has(element) || name === "iframe") {
      const isShown = isVisible && element.clientWidth > 1 && element.clientHeight > 1;
      if (isShown && frameIds.has(element) && !flow.isCell) addBlock(flow, {type: "frame", id: frameIds.get(element)});
      return [];
    }
    if (name === "object" && element.data) return [];
    if (name === "hr" && canNest && isVisible) return addBlock(flow, {type: "hr"}), [];

    const level = /^h([1-6])$/.exec(name)?.[1] ?? (element.role === "heading" && (Number(element.ariaLevel) || 2));
    const isCode = name === "pre" || mark === "c" && isBlock && style.whiteSpaceCollapse === "preserve";
    if ((level || isCode) && outer.type === "p" && !flow.isCell) {
      closeBlock(flow);
      const classes = `${element.querySelector("code")?.className} ${element.className}`;
      const language = isCode && /\blang(?:uage)?-([\w+#-]+)/.exec(classes)?.[1];
      const type = isCode ? "pre" : `h${Math.max(1, Math.min(6, Math.trunc(level)))}`;
      return [...children({...context, type, language, marks: ""}), () => closeBlock(flow)];
    }
    if (name === "pre" && !context.marks.includes("c") && flow.isCell) context.marks += "c";
    if (/^(ul|ol|menu)$/.test(name) || element.role === "list") {
      // A list that is put directly in another belongs to the item before it.
      closeBlock(flow);
      const around = outer.list?.block;
      const item = canNest && around && flow.blocks.at(-1) === around && around.items.at(-1);
      if (item) Object.assign(context, {flow: {...newFlow(), blocks: item}, depth: outer.depth + 1});
      context.list = startList(element);
      return [...children(), () => closeBlock(context.flow)];
    }
    if (canNest && outer.list && isVisible && (name === "li" || element.role === "listitem")) {
      const inner = addListItem(element, outer);
      return [...children({...context, flow: inner, list: null, depth: outer.depth + 1}), () => closeBlock(inner)];
    }
    if (canNest && name === "blockquote") {
      const inner = newFlow();
      addBlock(flow, {type: "quote", blocks: inner.blocks});
      return [...children({...context, flow: inner, list: null, depth: outer.depth + 1}), () => closeBlock(inner)];
    }
    if (canNest && (name === "table" || TABLE_ROLES.test(element.role)) && style.contentVisibility !== "hidden") {
      const rows = findRows(element);
      if (rows.length && !isForLayout(element, rows))
        return [...element.caption ? [[element.caption, context]] : [], () => schedule(addTable(context, rows))];
    }
    return [...children(), separate];
  };

  // A stack of its own, since a document can be nested more deeply than calls can.
  const pending = [], root = newFlow();
  const schedule = steps => steps.reverse().forEach(step => pending.push(step));
  if (document.documentElement)
    pending.push([document.documentElement, {flow: root, type: "p", marks: "", href: "", depth: 0}]);
  while (pending.length && size <= maxSize) {
    const step = pending.pop();
    if (typeof step === "function") { step(); continue; }
    const [node, context] = step;
    if (node.nodeType === Node.ELEMENT_NODE) schedule(visit(node, context));
    else if (node instanceof Text && context.isVisible) addText(context, node.data, context.whiteSpace);
  }
  closeBlock(root);
  return size > maxSize ? null : {size, hasTypedSecret, json: JSON.stringify(root.blocks)};
}

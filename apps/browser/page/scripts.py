"""JavaScript that reads the state of a page, and helpers that other scripts share."""

NO_SCRIPTS_POLICY = "script-src 'unsafe-eval'"
"""The Content Security Policy that `javascript: false` adds. Steps are run with `eval`."""

HAS_SCRIPT_ELEMENTS = "() => document.scripts.length + window.length > 0"
"""An iframe counts as one, since it may have scripts of its own."""
ELEMENTS = """
  const elements = (root = document, selector = "*") => {
    const found = [], roots = [root];
    for (const scope of roots) for (const element of scope.querySelectorAll(selector)) {
      found.push(element);
      if (element.shadowRoot) roots.push(element.shadowRoot);
    }
    return found;
  };
"""
# `ending` returns the animations that end by themselves. A scroll-driven one has no duration in milliseconds.
ANIMATIONS = """
  const running = all => [document, ...all.map(element => element.shadowRoot).filter(Boolean)]
    .flatMap(root => root.getAnimations())
    .filter(animation => animation.playState === "running" && animation.playbackRate);
  const ending = all => running(all).filter(({effect}) => Number.isFinite(effect?.getComputedTiming().endTime));
"""
IS_BROKEN = """
  const isBroken = image => image.complete && image.currentSrc && !image.naturalWidth && !image.naturalHeight
    && image.checkVisibility() && image.width > 1;
"""
GET_RENDER_STATE = f"""() => {{
  {ELEMENTS}{ANIMATIONS}{IS_BROKEN}
  document.documentElement?.getBoundingClientRect();  // backgrounds and fonts are asked for as the page is laid out
  // Reading an element is slow, so skip the most numerous of those that are no image and cannot have a shadow root.
  const all = elements(document, ":not(tr, td, th, li, a, option, br, g, path, rect, circle, text)");
  const images = all.filter(element => element.localName === "img");
  return {{
    rendering: document.fonts.status === "loading" || images.some(image => !image.complete || isBroken(image))
      || all.some(({{localName}}) => localName === "embed" || localName === "object"),  // it may hold a PDF
    animating: ending(all).length > 0,
  }};
}}"""
GET_PAGE_STATE = """() => {
  const [entry] = performance.getEntriesByType("navigation");
  return {
    status: entry?.responseStatus ?? 0,
    type: document.contentType,
    cut: document.readyState === "complete" && entry?.domContentLoadedEventStart === 0,
  };
}"""
# Timers fire in order, so this one fires after any of the page's that were due, however busy the host is.
WAIT_AFTER_LOAD = """async ms => {
  const loaded = performance.getEntriesByType("navigation")[0]?.loadEventEnd;
  if (loaded && !matchMedia("(scripting: none)").matches)
    await new Promise(done => setTimeout(done, Math.max(1, loaded + ms - performance.now())));
}"""

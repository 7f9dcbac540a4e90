"""Keeps the sections visible that a page shows only while they are scrolled into view.

After the page has been scrolled through, each element that is still hidden or displaced is brought into view again. If
the page then shows it, it keeps that style for the capture. The same is then done in iframes.
"""

import time

from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides, in_frames
from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort
from apps.browser.page.scripts import ELEMENTS

MAX_REVEAL_S = 12

_LAST_WAIT_S = 5
"""How much longer an iframe may take, to finish with the section that it has begun."""

_WATCH = f"""() => {{
  {ELEMENTS}{OVERRIDES}
  const changed = overrides.changedByScrolling = new Set();
  const observer = new MutationObserver(records => records.forEach(({{target}}) => changed.add(target)));
  for (const root of [document, ...elements().map(element => element.shadowRoot).filter(Boolean)])
    observer.observe(root, {{attributes: true, subtree: true}});
  overrides.undo.push(overrides.stopWatching = () => observer.disconnect());
}}"""
# An element is a candidate if it or an ancestor has the tag and classes of one whose attributes scrolling changed. A
# throttled handler may have missed the fast scroll, and Web Animations change no attribute, so invisible content in the
# normal flow is a candidate too.
_FIND_CANDIDATES = """
  const MOVES = ["transform", "translate", "scale", "rotate", "clip-path", "filter"];
  const read = element => {
    const style = getComputedStyle(element);
    return Object.fromEntries(["opacity", "visibility", "display", ...MOVES].map(name => [name, style[name]]));
  };
  const getOpacity = style => style.display === "none" || style.visibility !== "visible" ? 0 : Number(style.opacity);
  const isSlide = (element, box) => [element.previousElementSibling, element.nextElementSibling].some(other => {
    const edge = other?.localName === element.localName && other.getBoundingClientRect();
    return edge && box.height && ["x", "y", "width", "height"].every(side => Math.abs(edge[side] - box[side]) < 2);
  });
  const hasContent = element => element.textContent.trim() || element.matches("img, :has(img, svg, canvas)")
    || element.offsetHeight > 50;
  const getKind = element => `${element.localName}.${element.classList}`;
  const findCandidates = changed => {
    const candidates = [], page = [document.documentElement, document.body];
    const changedKinds = new Set([...changed].filter(element => !page.includes(element)).map(getKind));
    const isLikeChanged = element => Boolean(element) && changedKinds.has(getKind(element));
    const walk = (element, parent, isInSuspect, isInInvisible) => {
      const style = getComputedStyle(element), isSuspect = isLikeChanged(element);
      if (/fixed|sticky/.test(style.position)) return;  // a header must look as it does at the top
      const isAbsent = style.display === "none", isInvisible = style.visibility !== "visible";
      const opacity = isAbsent || isInvisible && !isInInvisible ? 0 : Number(style.opacity);
      const isCandidate = isAbsent ? isSuspect || isLikeChanged(parent)
        : isSuspect || isInSuspect ? opacity < 1 || MOVES.some(name => style[name] !== "none")
        : opacity < 0.1 && style.position !== "absolute" && hasContent(element);
      if (isCandidate && parent) {
        const box = (isAbsent ? parent : element).getBoundingClientRect();
        const isOut = opacity < 0.5 || style.clipPath !== "none" || style.filter.includes("blur")
          || !box.width || !box.height || box.right <= 0 || box.left >= innerWidth;
        const isInView = box.bottom > 0 && box.top < innerHeight;
        if ((isOut || !isInView) && (isAbsent || !isSlide(element, box))) candidates.push({
          element, isInView, isOut, isChanged: changed.has(element), before: read(element),
          kind: `${getKind(parent)} > ${getKind(element)}`,
          y: scrollY + box.top + Math.min(box.height, innerHeight) / 2,
        });
      }
      if (isAbsent) return;
      for (const child of [...element.shadowRoot?.children ?? [], ...element.children])
        walk(child, element, isInSuspect || isSuspect, isInvisible);
    };
    walk(document.documentElement, null, false, false);
    return candidates.sort((a, b) => a.y - b.y);
  };
  // What is behind an iframe's own scroll bar is not captured.
  const isHiddenInFrame = ({isInView, isOut}) => isInView && isOut;
"""
# Advertisements and players have invisible parts too. Scrolling to each of them would slow ordinary pages.
_HAS_HIDDEN_SECTIONS = f"""viewportHeight => {{
  {OVERRIDES}{_FIND_CANDIDATES}
  overrides.stopWatching?.();
  const changed = overrides.changedByScrolling ?? new Set(), isTall = innerHeight > viewportHeight;
  return document.scripts.length > 0 && innerHeight > 100 && (isTall || changed.size > 0)
    && findCandidates(changed).filter(isHiddenInFrame).some(({{element, isChanged, before}}) =>
      before.display !== "none" && getComputedStyle(element).position !== "absolute" && hasContent(element)
      && (isTall || isChanged || changed.has(element.parentElement)));
}}"""
_SAVE_SCROLL_POSITIONS = f"""() => {{
  {ELEMENTS}{OVERRIDES}
  overrides.scrollPositions = elements().map(element => [element, element.scrollLeft, element.scrollTop]);
}}"""
_RESTORE_SCROLL_POSITIONS = """async () => {
  for (const [element, left, top] of globalThis.overrides?.scrollPositions ?? [])
    if (element.scrollLeft !== left || element.scrollTop !== top) element.scrollTo({left, top, behavior: "instant"});
  if (window === top) await new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)));
}"""
# Each change brings an element that is being revealed closer to its plain style, unlike one that rotates or pulses.
_TRACK_PROGRESS = """
  const getDistance = style => {
    const {a, b, c, d, e, f} = new DOMMatrix(style.transform);
    const [x, y = 0] = style.translate.split(" ").map(length => parseFloat(length) || 0);
    const scale = Math.sqrt(Math.abs(a * d - b * c)) * (parseFloat(style.scale) || 1);
    return 1 - getOpacity(style) + Math.abs(1 - scale) + Math.hypot(e + x, f + y) / 100;
  };
  const trackProgress = candidate => {
    const {last, now, isOut} = candidate;
    candidate.last = now;
    if (!last || JSON.stringify(last) === JSON.stringify(now)) return;
    candidate.hasFadedIn ||= getOpacity(now) > getOpacity(last);
    const isSetback = isOut ? candidate.hasFadedIn && getOpacity(now) < getOpacity(last)
      : getDistance(now) > getDistance(last) - 1e-4;
    if (isSetback) candidate.setbacks = (candidate.setbacks ?? 0) + 1;
  };
  const isEndless = ({setbacks}) => setbacks >= 3;
  // Find the elements that rotate, or go back and forth, with no scrolling. Stop watching each one that stands still.
  const findLooping = async (candidates, nextFrame, maxMs) => {
    const looping = new Set(), until = performance.now() + maxMs;
    let watched = candidates.map(candidate => ({candidate, last: candidate.before, steps: [], stillFrames: 0}));
    while (watched.length && performance.now() < until) {
      await nextFrame();
      watched = watched.filter(entry => {
        const {candidate, last, steps} = entry, now = entry.last = read(candidate.element);
        if (JSON.stringify(now) === JSON.stringify(last)) return ++entry.stillFrames < 3;
        entry.stillFrames = 0;
        const step = getDistance(now) - getDistance(last);
        const hasTurned = now.rotate !== last.rotate
          || new DOMMatrix(now.transform).b !== new DOMMatrix(last.transform).b;
        steps.push(Math.abs(step) > 1e-4 ? Math.sign(step) : hasTurned && !candidate.isOut ? 0 : null);
        const count = direction => steps.filter(one => one === direction).length;
        if (count(0) >= 5 || count(1) >= 3 && count(-1) >= 3) looping.add(candidate);
        return !looping.has(candidate);
      });
    }
    return looping;
  };
"""
_REVEAL = f"""async maxMs => {{
  {OVERRIDES}{_FIND_CANDIDATES}{_TRACK_PROGRESS}
  const REACTION_MS = 250, REACTION_FRAMES = 6, STABLE_MS = 100, MAX_STOP_MS = 2500, MAX_LOOP_MS = 1200;
  const MIN_STOP_FRAMES = 30, MAX_FAILED_STOPS = 4, MAX_FAILURES_OF_KIND = 2;
  overrides.stopWatching?.();
  const isFrame = window !== parent;
  const candidates = findCandidates(overrides.changedByScrolling ?? new Set())
    .filter(candidate => !isFrame || isHiddenInFrame(candidate));
  const [left, top, deadline] = [scrollX, scrollY, performance.now() + maxMs];
  const nextFrame = () => new Promise(done => {{
    requestAnimationFrame(() => setTimeout(done));
    if (isFrame) setTimeout(done, 100);  // an iframe out of view gets no animation frames
  }});
  const reactingKinds = new Set(), failures = new Map();
  let failedStops = 0, hasScrolled = false;
  const isExpected = ({{isChanged, kind}}) => isChanged || reactingKinds.has(kind)
    || failedStops < MAX_FAILED_STOPS && (failures.get(kind) ?? 0) < MAX_FAILURES_OF_KIND;
  const isShown = ({{element, before, now}}) => now && getOpacity(now) > 0 && getOpacity(now) >= getOpacity(before)
    && JSON.stringify(now) !== JSON.stringify(before) && getComputedStyle(element).position !== "fixed";
  const isFinal = candidate => isShown(candidate) && candidate.now.opacity === "1"
    && MOVES.every(name => /^(none|matrix\\(1, 0, 0, 1, 0, 0\\))$/.test(candidate.now[name]));
  const update = group => {{
    for (const animation of group.flatMap(({{element}}) => element.getAnimations()))
      if (animation.playState === "running" && animation.playbackRate
        && Number.isFinite(animation.effect.getComputedTiming().endTime)) animation.finish();
    for (const candidate of group) candidate.now = read(candidate.element);
  }};
  const waitUntilShown = async group => {{
    const began = performance.now();
    // On a busy host the time can run out in a few frames, and a section would stay half faded in.
    let framesLeft = MIN_STOP_FRAMES;
    const mayGoOn = () => performance.now() < (framesLeft-- > 0 ? Math.max(began, deadline) : began) + MAX_STOP_MS;
    for (let last, changedAt, frames = 0; mayGoOn(); frames++) {{
      await nextFrame();
      update(group);
      const now = performance.now();
      if (now - began > REACTION_MS) group.forEach(trackProgress);
      group = group.filter(candidate => !isEndless(candidate));
      const state = JSON.stringify(group.map(candidate => candidate.now));
      if (state !== last) last = state, changedAt = now, frames = 0;
      if (group.every(isFinal)) return;
      if (frames >= REACTION_FRAMES && now - changedAt > (group.every(isShown) ? STABLE_MS : REACTION_MS)) return;
    }}
  }};
  const range = (first, untilY) => {{
    let end = first;
    while (candidates[end]?.y <= untilY) end++;
    return candidates.slice(first, end).filter(({{isDone}}) => !isDone);
  }};
  const looping = await findLooping(candidates.filter(({{isChanged}}) => isChanged), nextFrame, MAX_LOOP_MS);
  for (const candidate of looping) candidate.isDone = true;
  let index = 0;
  for (; index < candidates.length && performance.now() < deadline; index++) {{
    const first = candidates[index];
    if (first.isDone || !isExpected(first)) continue;
    // The middle of the viewport satisfies any threshold or margin.
    const group = range(index, first.y + (isFrame ? 50 : innerHeight / 5)).filter(isExpected);
    const target = first.before.display === "none" ? first.element.parentElement : first.element;
    if (isFrame) target?.scrollIntoView({{block: "center", behavior: "instant"}});  // this scrolls the page too
    else scrollTo({{left, top: (first.y + group.at(-1).y - innerHeight) / 2, behavior: "instant"}});
    hasScrolled = true;
    await waitUntilShown(group);
    const inView = range(index, scrollY + innerHeight);
    update(inView);
    const shown = new Set([...group.filter(isShown), ...inView.filter(isFinal)]);
    failedStops = shown.size ? 0 : failedStops + 1;
    for (const candidate of [...group, ...shown]) candidate.isDone = true;
    for (const {{kind}} of shown) reactingKinds.add(kind);
    for (const kind of new Set(group.filter(one => !shown.has(one) && !one.isInView).map(({{kind}}) => kind)))
      failures.set(kind, (failures.get(kind) ?? 0) + 1);
    for (const {{element, before, now}} of shown)
      override(element, Object.fromEntries(Object.entries(now).filter(([name, value]) => value !== before[name])));
  }}
  if (hasScrolled) {{
    scrollTo({{left, top, behavior: "instant"}});
    await nextFrame().then(nextFrame);  // observers are notified in a task after the first frame
  }}
  const missed = candidates.slice(index).filter(({{isDone, isChanged, kind, before}}) =>
    !isDone && (isChanged || reactingKinds.has(kind)) && getOpacity(before) < 0.5);
  return {{hasScrolled, missed: missed.length}};
}}"""


async def watch(overrides: StyleOverrides) -> None:
    """Begin to record which elements the page changes. Call this before scrolling through it."""
    await in_frames(overrides.tab, lambda frame: overrides.call(_WATCH, frame=frame))


async def reveal(overrides: StyleOverrides) -> bool:
    """Show the sections that are hidden at the current scroll position. Return true if that scrolled the page."""
    deadline = time.monotonic() + MAX_REVEAL_S
    result = await overrides.call(_REVEAL, MAX_REVEAL_S * 1000)
    frames = await _find_frames_with_hidden_sections(overrides)
    if missed := result["missed"] + await _reveal_in_frames(overrides, frames, deadline):
        message = f"{missed} elements that appear on scrolling were not shown within {MAX_REVEAL_S} s."
        overrides.tab.monitor.warn("content_clipped", message)
    return bool(result["hasScrolled"] or frames)


async def _find_frames_with_hidden_sections(overrides: StyleOverrides) -> list[Frame]:
    page = overrides.tab.page
    results = await in_frames(
        overrides.tab,
        lambda frame: overrides.call(_HAS_HIDDEN_SECTIONS, page.metrics["height"], frame=frame),
        lambda frame: frame is not page.main_frame,
    )
    return [frame for frame, has_sections in results.items() if has_sections]


async def _reveal_in_frames(overrides: StyleOverrides, frames: list[Frame], deadline: float) -> int:
    """Show the sections of one iframe after another. Return the number of those for which there was no time."""
    if not frames:
        return 0
    missed = 0
    await in_frames(overrides.tab, lambda frame: overrides.call(_SAVE_SCROLL_POSITIONS, frame=frame))
    for frame in frames:
        remaining_s = max(0, deadline - time.monotonic())
        async with best_effort(remaining_s + _LAST_WAIT_S):
            missed += (await overrides.call(_REVEAL, remaining_s * 1000, frame=frame))["missed"]
    await in_frames(overrides.tab, lambda frame: frame.call(_RESTORE_SCROLL_POSITIONS))
    return missed

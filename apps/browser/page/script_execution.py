"""Turns the scripts of a job's pages off, for `javascript: false`.

`Emulation.setScriptExecutionDisabled` does that, and shows `<noscript>`. Chromium still evaluates what CDP sends. In an
isolated world it runs every callback except a timer's, and in the page's own world it runs none.

Out-of-process frames need more. The setting reaches a new one only after its parser has been created. And when one
goes, it clears the setting for the page's other documents in its process, including one that is just committing.
"""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator

from apps.browser.cdp.connection import CdpSession, Message, Params
from apps.browser.cdp.context import BrowserContext
from apps.browser.cdp.javascript import PING
from apps.browser.cdp.target import Target
from apps.browser.page.scripts import NO_SCRIPTS_POLICY
from apps.browser.page.tab import Tab

_SET_DISABLED = "Emulation.setScriptExecutionDisabled"
# A Content Security Policy blocks scripts until the setting has been applied again, and stays in force once its
# element is removed. The parser may have read `<noscript>` as text, so its content is parsed again.
_PREPARE_DOCUMENT = """policy => {
  const create = name => document.createElementNS("http://www.w3.org/1999/xhtml", name);
  const html = create("html"), meta = html.appendChild(create("head")).appendChild(create("meta"));
  meta.httpEquiv = "Content-Security-Policy";
  meta.content = policy;
  (document.documentElement ? document.head?.appendChild(meta) : document.appendChild(html))?.remove();

  const parseAgain = () => document.querySelectorAll("noscript").forEach(noscript => {
    if (noscript.firstElementChild || !/<[a-z]|&#?\\w+;/i.test(noscript.textContent)) return;
    const template = create("template"), copy = noscript.cloneNode();
    template.innerHTML = noscript.textContent;
    copy.append(template.content);
    noscript.replaceWith(copy);
  });
  const parseOnceDisabled = () =>
    matchMedia("(scripting: none)").matches ? parseAgain() : scheduler.postTask(parseOnceDisabled, {delay: 5});
  if (document.readyState === "loading") document.addEventListener("DOMContentLoaded", parseOnceDisabled);
  else parseOnceDisabled();
}"""
# Steps run in the page's own world. They get timers and animation frames that are made of promises.
_TIMERS = """{
  const pending = new Set();
  let lastId = 0, cell;
  const sleep = ms => {
    cell ??= new Int32Array(new WebAssembly.Memory({initial: 1, maximum: 1, shared: true}).buffer);
    return Atomics.waitAsync(cell, 0, 0, Math.max(1, Number(ms) || 0)).value;
  };
  const nextFrame = () => {
    const animation = new Animation(new KeyframeEffect(null, null, 1));
    animation.play();
    return animation.finished;
  };
  const schedule = (wait, callback, repeats) => {
    const id = ++lastId;
    const run = () => wait().then(() => {
      if (!pending.has(id)) return;
      repeats ? run() : pending.delete(id);
      callback();
    });
    pending.add(id), run();
    return id;
  };
  globalThis.setTimeout = (callback, ms, ...values) => schedule(() => sleep(ms), () => callback(...values), false);
  globalThis.setInterval = (callback, ms, ...values) => schedule(() => sleep(ms), () => callback(...values), true);
  globalThis.requestAnimationFrame = callback => schedule(nextFrame, () => callback(performance.now()), false);
  globalThis.clearTimeout = globalThis.clearInterval = globalThis.cancelAnimationFrame = id => void pending.delete(id);
}"""
_INIT_SCRIPTS = (
    {"source": f"({_PREPARE_DOCUMENT})({NO_SCRIPTS_POLICY!r})", "worldName": "loadline"},
    {"source": _TIMERS},
)


class ScriptExecution:
    def __init__(self, context: BrowserContext) -> None:
        self._context = context
        self._is_disabled = False
        self._init_script_ids: defaultdict[CdpSession, list[str]] = defaultdict(list)
        self._leaving: dict[str, set[CdpSession]] = {}
        """For each frame that is navigating, the sessions of the out-of-process frames inside it."""

    def disable(self) -> None:
        """Turn scripts off in every page and frame of the context, and in each new one before it loads."""
        self._context.on("target", self._disable_in)
        self._context.on("targetclosed", self._reapply)
        self._context.on("Page.frameStartedNavigating", self._on_navigation_started)
        self._context.on(
            "Page.frameNavigated", lambda target, event: self._on_navigation_ended(target, event["frame"]["id"])
        )
        self._context.on(
            "Page.frameStoppedLoading", lambda target, event: self._on_navigation_ended(target, event["frameId"])
        )
        self._set_disabled(True)

    @contextlib.asynccontextmanager
    async def enabled(self, tab: Tab) -> AsyncIterator[None]:
        """Let the documents that are opened inside the block run scripts. After an error, the job is over anyway."""
        if not self._is_disabled:
            yield
            return
        await self._switch(tab, is_disabled=False)
        yield
        await self._switch(tab, is_disabled=True)

    async def _switch(self, tab: Tab, is_disabled: bool) -> None:
        # The next URL may differ only in its fragment, and would then keep the current document.
        await tab.goto("about:blank")
        await tab.wait_for_load()
        self._set_disabled(is_disabled)
        await tab.session.send(*PING)

    def _set_disabled(self, is_disabled: bool) -> None:
        self._is_disabled = is_disabled
        while self._init_script_ids:
            session, identifiers = self._init_script_ids.popitem()
            session.post(_SET_DISABLED, {"value": False})
            for identifier in identifiers:
                session.post("Page.removeScriptToEvaluateOnNewDocument", {"identifier": identifier})
        for target in self._context.targets.values():
            self._disable_in(target)

    def _disable_in(self, target: Target) -> None:
        def keep_id(response: Message) -> None:
            if "result" in response:
                self._init_script_ids[target.session].append(response["result"]["identifier"])

        if self._is_disabled and target.has_documents:
            target.session.post(_SET_DISABLED, {"value": True})
            target.session.post("Runtime.enable")  # or a document without scripts does not run init scripts
            for script in _INIT_SCRIPTS:
                target.session.post("Page.addScriptToEvaluateOnNewDocument", script, keep_id)

    def _on_navigation_started(self, target: Target, event: Params) -> None:
        """Have the frames that are about to go clear the setting now, and not just as the next document commits."""
        frame = target.page.get_frame(event["frameId"]) if target.page else None
        if not frame or event["navigationType"].lower().endswith("samedocument"):
            return
        if leaving := {inner.session for inner in frame.walk()} - {frame.session}:
            self._leaving[frame.id] = leaving
            self._reapply(target)

    def _on_navigation_ended(self, target: Target, frame_id: str) -> None:
        """An out-of-process frame may have moved to another process, and so have gone from the one that it was in."""
        if self._leaving.pop(frame_id, None) or (target.type == "iframe" and target.id == frame_id):
            self._reapply(target)

    def _reapply(self, changed: Target) -> None:
        """Turn the settings of a target's page off and on again, since a session ignores the value that it has."""
        if not self._is_disabled:
            return
        leaving = set[CdpSession]().union(*self._leaving.values())
        targets = self._context.targets.values()
        sessions = {target.session for target in targets if target.has_documents and target.page is changed.page}
        for session in sessions & leaving:
            session.post(_SET_DISABLED, {"value": False})
        for session in sessions - leaving:
            # This runs any init script that a new document has missed, so that it has its policy for the next step.
            session.post("Runtime.disable")
            session.post("Runtime.enable")
            session.post(_SET_DISABLED, {"value": False})
            session.post(_SET_DISABLED, {"value": True})

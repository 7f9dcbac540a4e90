"""The script that tracks a page's pending work must not change what the page sees."""

import json

from apps.browser.execution import job_context
from tests.apps.browser.support import output

PAGE = """<body><pre id=out></pre><iframe></iframe><script>(async () => {
  const seen = {}, errors = [], attempt = async call => { try { return await call() } catch (e) { return `${e}` } };
  onerror = message => errors.push(message);
  onunhandledrejection = event => errors.push(`unhandled ${event.reason.name}`);
  const functions = [setTimeout, setInterval, clearTimeout, requestAnimationFrame, performance.now, Date, Date.now,
    Response.prototype.json, IntersectionObserver.prototype.observe, Function.prototype.toString];
  seen.functions = functions.map(f => [`${f}`, f.name, f.length, typeof f, Object.getOwnPropertyNames(f)]);
  seen.globals = Object.entries(Object.getOwnPropertyDescriptors(window))
    .map(([name, {enumerable, writable}]) => [name, enumerable, writable]).sort();
  class Day extends Date {}
  seen.dates = [new Date().constructor === Date, new Day() instanceof Day, new Date() instanceof Date, typeof Date(),
    +new Date(5), +new Day(2020, 1, 2), `${new Date(undefined)}`, Object.prototype.toString.call(new Date())];
  seen.timer = await new Promise(done => setTimeout(function (...args) { done([this === window, args]) }, 1, "a", 2));
  seen.order = [];
  setTimeout(() => seen.order.push("late"), 9), setTimeout("order.push('text')", "1"), window.order = seen.order;
  clearInterval(`${setTimeout(() => order.push("cleared"))}`);
  cancelAnimationFrame(requestAnimationFrame(() => order.push("cancelled")));
  setTimeout(() => { throw new Error("in a timer") });
  new Response("{").json(), WebAssembly.compile(new Uint8Array(9)), scheduler.postTask(() => missing);
  seen.refusals = await Promise.all([
    () => setTimeout(), () => requestAnimationFrame(1), () => setTimeout.call({}, () => 0),
    () => performance.now.call(1),
    () => new Response("[").json(), () => new setTimeout(), () => indexedDB.open(), () => scheduler.postTask(() => 7),
  ].map(attempt));
  seen.source = await new Promise(done => {
    onmessage = event => done(event.source === frames[0]);
    frames[0].eval("parent.postMessage(1)");
  });
  for (let n = 0; n < 20 || order.length < 2; n++) await new Promise(done => setTimeout(done, 20));
  out.textContent = JSON.stringify({...seen, errors: errors.sort()});
})()</script>"""


async def test_a_page_sees_the_same_with_and_without_the_tracker(job, monkeypatch):
    async def run():
        html = output(await job(PAGE, wait_for={"script": "out.textContent"}, output="content")).decode()
        return json.loads(html.partition('id="out">')[2].partition("</pre>")[0])

    tracked = await run()
    monkeypatch.setattr(job_context, "TRACKER_SCRIPT", "")
    assert tracked == await run()
    assert (tracked["order"], len(tracked["errors"])) == (["text", "late"], 3)

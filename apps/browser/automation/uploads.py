"""Puts a job's assets into a file input. The files are built in the page's memory, and no path reaches the browser.

Playwright's `set_input_files` sends all files in one message. It refuses 50 MB, and well below that it blocks its
driver for seconds.
"""

import base64
import contextlib
import json
from collections.abc import AsyncIterator, Mapping, Sequence

from playwright.async_api import ElementHandle, Frame, Locator
from playwright.async_api import Error as PlaywrightError

from apps.browser.automation import pointer
from apps.browser.failures import job_failed
from apps.browser.page.asset_server import guess_content_type
from apps.jobspec.assets import get_file_name

_PART_BYTES = 768 * 1024

IS_FILE_INPUT = "element => (element.localName === 'label' ? element.control : element)?.matches('input[type=file]')"
"""True for a file input, and for its label."""

_GET_INPUT = "const input = element.localName === 'label' ? element.control : element;"
_ACCEPTS_SEVERAL = f"element => {{ {_GET_INPUT} return input.multiple || input.webkitdirectory; }}"
_ADD_PART = """(parts, base64) => {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  parts.push(new Blob([bytes]));
}"""
# FormData turns a Blob into a File. Some pages have a global of their own named `File`.
_SET_FILES = f"""(element, [parts, files]) => {{
  {_GET_INPUT}
  const content = new Blob(parts), chosen = new DataTransfer(), form = new FormData();
  for (const [name, type, start, end] of JSON.parse(files)) {{
    form.set("file", content.slice(start, end, type), name);
    chosen.items.add(form.get("file"));
  }}
  input.files = chosen.files;
  input.dispatchEvent(new Event("input", {{bubbles: true, composed: true}}));
  input.dispatchEvent(new Event("change", {{bubbles: true}}));
}}"""
# CDP cannot answer the chooser of `showOpenFilePicker`, so a file input opens one in its place.
_REPLACE_FILE_PICKER = """() => {
  const original = window.showOpenFilePicker;
  if (!original) return () => {};
  window.showOpenFilePicker = options => new Promise(resolve => {
    const input = Object.assign(document.createElement("input"), {type: "file", multiple: Boolean(options?.multiple)});
    const toHandle = file => ({kind: "file", name: file.name, getFile: async () => file});
    input.onchange = () => resolve([...input.files].map(toHandle));
    input.click();
  });
  return () => { window.showOpenFilePicker = original; };
}"""


@contextlib.asynccontextmanager
async def replace_file_picker(frame: Frame) -> AsyncIterator[None]:
    """Let `set_files` answer the File System Access API's chooser, if the frame opens one inside the block."""
    restore = await frame.evaluate_handle(_REPLACE_FILE_PICKER)
    yield
    with contextlib.suppress(PlaywrightError):  # it has gone with its document
        await restore.evaluate("restore => restore()")


async def set_files(
    element: Locator | ElementHandle, frame: Frame, names: Sequence[str], assets: Mapping[str, bytes]
) -> None:
    """Choose the named assets in a file input of `frame`, which may be hidden. `element` is the input or its label."""
    if len(names) > 1 and not await element.evaluate(_ACCEPTS_SEVERAL):
        raise job_failed("step_failed", f"The file input takes one file, and the step has {len(names)}.")
    content, ranges = bytearray(), {}
    for name in dict.fromkeys(names):
        ranges[name] = len(content), len(content) + len(assets[name])
        content += assets[name]
    parts = await element.evaluate_handle("() => []")
    for start in range(0, len(content), _PART_BYTES):
        await parts.evaluate(_ADD_PART, base64.b64encode(content[start : start + _PART_BYTES]).decode())
    files = [(get_file_name(name), guess_content_type(name), *ranges[name]) for name in names]
    await element.evaluate(_SET_FILES, [parts, json.dumps(files)])
    await pointer.wait_until_handled(frame)

"""Puts a job's assets into a file input. The files are built in the page's memory, and no path reaches the browser.

Playwright's `set_input_files` sends all files in one message. It refuses 50 MB, and well below that it blocks its
driver for seconds.
"""

import base64
from collections.abc import Mapping, Sequence

from playwright.async_api import ElementHandle, Frame, Locator

from apps.browser.automation import pointer
from apps.browser.failures import job_failed
from apps.browser.page.asset_server import guess_content_type
from apps.jobspec.assets import get_file_name

_PART_BYTES = 384 * 1024

IS_FILE_INPUT = "element => (element.localName === 'label' ? element.control : element)?.matches('input[type=file]')"
"""True for a file input, and for its label."""

_GET_INPUT = "const input = element.localName === 'label' ? element.control : element;"
_ACCEPTS_SEVERAL = f"element => {{ {_GET_INPUT} return input.multiple || input.webkitdirectory; }}"
_ADD_PART = """(parts, [index, base64]) => {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  (parts[index] ??= []).push(new Blob([bytes]));
}"""
# FormData turns a Blob into a File. Some pages have a global of their own named `File`.
_SET_FILES = f"""(element, [parts, files]) => {{
  {_GET_INPUT}
  const chosen = new DataTransfer(), form = new FormData();
  files.forEach(([name, type], index) => {{
    form.set("file", new Blob(parts[index] ?? [], {{type}}), name);
    chosen.items.add(form.get("file"));
  }});
  input.files = chosen.files;
  input.dispatchEvent(new Event("input", {{bubbles: true, composed: true}}));
  input.dispatchEvent(new Event("change", {{bubbles: true}}));
}}"""


async def set_files(
    element: Locator | ElementHandle, frame: Frame, names: Sequence[str], assets: Mapping[str, bytes]
) -> None:
    """Choose the named assets in a file input of `frame`, which may be hidden. `element` is the input or its label."""
    if len(names) > 1 and not await element.evaluate(_ACCEPTS_SEVERAL):
        raise job_failed("step_failed", f"The file input takes one file, and the step has {len(names)}.")
    parts = await element.evaluate_handle("() => []")
    for index, name in enumerate(names):
        data = assets[name]
        for start in range(0, len(data), _PART_BYTES):
            await parts.evaluate(_ADD_PART, [index, base64.b64encode(data[start : start + _PART_BYTES]).decode()])
    files = [[file_name, guess_content_type(file_name)] for file_name in map(get_file_name, names)]
    await element.evaluate(_SET_FILES, [parts, files])
    await pointer.wait_until_handled(frame)

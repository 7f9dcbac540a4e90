"""`release add` probes every CDP method that the source sends."""

import ast
import re
from pathlib import Path

import playwright

from apps.browser.chromium import required_methods
from tests.repository.test_layout import SOURCE, list_modules
from tests.support.system import CHECKOUT

PROTOCOL = Path(playwright.__file__).parent / "driver/package/types/protocol.d.ts"
NOT_REQUIRED = {
    "Browser.close",  # a browser that ignores it is killed
    # The relay names these only to check or to answer a client's command.
    "Browser.getWindowForTarget",
    "Emulation.clearDeviceMetricsOverride",
    "Network.loadNetworkResource",
    "Target.attach",  # a prefix
    "Target.getTargets",
}


def list_string_literals():
    for module in list_modules(*SOURCE):
        for node in ast.walk(ast.parse((CHECKOUT / module).read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


def test_each_method_in_the_source_is_required():
    protocol = PROTOCOL.read_text()
    domains = "|".join(set(re.findall(r'"(\w+)\.\w+": [\w.]+Parameters;', protocol)))
    events = set(re.findall(r'"(\w+\.\w+)": [\w.]+Payload;', protocol))
    methods = {text for text in list_string_literals() if re.fullmatch(rf"({domains})\.[a-z]\w+", text)} - events
    assert methods - required_methods.BROWSER_METHODS - required_methods.PAGE_METHODS == NOT_REQUIRED

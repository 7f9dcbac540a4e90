"""The last step of `make setup`: install a browser and fonts if this machine has none."""

import sys

from apps.core.errors import Refusal
from apps.machine import fonts
from apps.machine.browser_builds import find_or_install_browser

if __name__ == "__main__":
    try:
        find_or_install_browser()
    except Refusal as refusal:
        sys.exit(f"loadline: {refusal}")
    if advice := fonts.install_missing():
        print(f"loadline: {advice}", file=sys.stderr)

"""Serve the corpus, print its URLs, and wait for Ctrl-C."""

import argparse
import json
import signal
from contextlib import suppress

from benchmarks.corpus import servers


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("--pages", nargs="+", choices=servers.PAGES, default=servers.PAGES, help="(all)")
    pages = parser.parse_args().pages
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), servers.serving(pages) as corpus:
        for page, url in corpus.urls.items():
            print(f"{page:<16} {url}{'  (full_page)' if page in servers.LONG_PAGES else ''}")
        policy = {"routes": [{"name": "default", "allow_private": corpus.addresses}]}
        print(f"\nThis policy lets Loadline reach them:\n{json.dumps(policy)}\nCtrl-C stops.", flush=True)
        signal.pause()


main()

#!/usr/bin/env python
"""The same as `loadline`."""

from controlplane.cli import main

if __name__ == "__main__":
    main()

#!/bin/sh
# Playwright puts its own arguments first, so it cannot start Python directly.
exec "$SHIM_PYTHON" -I -S "${0%.sh}.py" "$@"

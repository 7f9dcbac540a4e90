"""Everything that touches Chromium or the network on its behalf. Nothing here knows Django."""

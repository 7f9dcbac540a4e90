"""The gate, a SOCKS5 proxy that applies a route's rules to a job's connections. No Django or Playwright."""

"""The host's agent, which registers the host, opens and drains its groups, and cleans up after dead workers."""

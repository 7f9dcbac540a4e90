"""Pages for hosts, groups and leases, and the fleet map."""

"""Starting, finishing, retrying and cancelling jobs, and the leases of their attempts."""

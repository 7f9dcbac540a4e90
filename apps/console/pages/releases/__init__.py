"""Pages for releases, comparisons, canaries and promotions."""

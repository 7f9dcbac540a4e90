"""Whether the system is fit for production. docs/readiness.md has the items."""
